import atexit
import functools
import gc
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
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Or each of several hundred processes compiles the package again.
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
    RAY_TRAIN_ENABLE_PREEMPTION_WATCHER="0",  # It is one more process for each fit, and no node is preempted.
    RAY_idle_worker_killing_time_threshold_ms="60000",  # A new worker takes a second to import Ray Data.
    OMP_WAIT_POLICY="PASSIVE",  # Or torch's idle threads spin on the other pytest worker's core.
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
import torch
from hypothesis import settings
from recipe_cache import copy_case
from rllib_oracle import record

torch.set_num_threads(1)  # The networks are tiny.
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


def _turn(test):
    """Tests that start their own Ray go first, then those that share one, and the quick rest fill the end."""
    slow = bool(test.get_closest_marker("slow"))
    if "ray2" in test.fixturenames:
        return 1, not slow
    if slow or "start_ray" in test.fixturenames:
        return 0, not slow
    return 2, True


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    items.sort(key=_turn)
    gc.freeze()  # Or each full collection walks all of torch and RLlib.


def pytest_sessionfinish():
    ray.shutdown()


@pytest.fixture(autouse=True)
def _no_ray_unless_asked(request):
    """The product uses a Ray that happens to run, so a test would otherwise depend on the one before it."""
    if "start_ray" in request.fixturenames:
        yield
        return
    if ray.is_initialized():
        ray.shutdown()
    yield
    if ray.is_initialized():
        ray.shutdown()
        pytest.fail("This test left a Ray running. Ask for the fixture ray2 or start_ray.")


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
def case(tmp_path_factory):
    """Gives the checkpoint that a recipe makes, with what RLlib's own runner did with it."""
    return functools.cache(lambda name: copy_case(name, tmp_path_factory.mktemp(name)))


@pytest.fixture
def live_case(tmp_path_factory):
    """Like `case`, but recorded now, so that RLlib's runner is there to ask."""
    return lambda name: record(recipes.RECIPES[name](), tmp_path_factory.mktemp(name))
