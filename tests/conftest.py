import atexit
import os
import shutil
import site
import tempfile
from pathlib import Path

# Ray listens on the host's address and asks cloud metadata addresses who it is, unless told otherwise
# before it is imported. It skips the questions when this file lies in the home folder.
_home = tempfile.mkdtemp(prefix="rlp")
atexit.register(shutil.rmtree, _home, ignore_errors=True)
Path(_home, "ray_bootstrap_config.yaml").write_text("{}")
os.environ.pop("RAY_ADDRESS", None)
os.environ.update(
    PYTHONUSERBASE=site.getuserbase(),
    PYTHONPATH=os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")])),
    HOME=_home,
    USERPROFILE=_home,
    RAY_TMPDIR=_home,
    RAY_USAGE_STATS_ENABLED="0",
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    RAY_DATA_DISABLE_PROGRESS_BARS="1",
    RAY_DATA_PARQUET_FOOTER_NUM_ACTORS="1",  # Eight take ten seconds to start for each read.
    RAY_TRAIN_HEALTH_CHECK_INTERVAL_S="0.2",
    ORT_DISABLE_TELEMETRY="1",
    AWS_EC2_METADATA_DISABLED="true",
    SDL_VIDEODRIVER="dummy",
    SDL_AUDIODRIVER="dummy",
)
if Path("/sys/class/net/lo").exists():
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"

import pytest
import ray
import recipes
from hypothesis import settings
from rllib_oracle import record

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


@pytest.fixture
def start_ray():
    """Gives a local Ray with so many CPUs. It stays up for the next test that wants the same."""

    def start(cpus=2, **options):
        if ray.is_initialized() and (options or ray.cluster_resources().get("test") != cpus):
            ray.shutdown()
        if not ray.is_initialized():
            mark = {} if options else {"test": cpus}
            ray.init("local", num_cpus=cpus, resources=mark, include_dashboard=False, log_to_driver=False, **options)

    return start


@pytest.fixture
def ray2(start_ray):
    start_ray(2)


@pytest.fixture(scope="session")
def _cases():
    yield {}
    ray.shutdown()


@pytest.fixture
def case(_cases, start_ray, tmp_path_factory):
    """Gives the checkpoint that a recipe makes, with what RLlib's own runner did with it."""

    def get(name):
        if name not in _cases:
            if not ray.is_initialized():
                start_ray()
            _cases[name] = record(recipes.RECIPES[name](), tmp_path_factory.mktemp(name))
        return _cases[name]

    return get
