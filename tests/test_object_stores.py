"""Object stores, on this test's own S3 server."""

import json
import threading
from dataclasses import dataclass, field

import numpy as np
import pyarrow.fs
import pyarrow.parquet as pq
import pytest
from commands import command
from fsspec.implementations.memory import MemoryFileSystem
from moto.server import DomainDispatcherApplication, create_backend_app
from spies import random_table
from werkzeug import Request, Response
from werkzeug.serving import make_server

from rl_preproc import Policy, generate_features, rank_checkpoints
from rl_preproc.checkpoints.trials import Trial
from rl_preproc.logs.files import find_files
from rl_preproc.storage import Location


@dataclass
class Store:
    bucket: str
    scope: str = ""  # Requests for keys that start otherwise are refused.
    query: str = ""
    requests: list[str] = field(default_factory=list)

    def uri(self, key):
        return f"s3://{self.bucket}/{key}?{self.query}"


@pytest.fixture
def s3(monkeypatch, tmp_path):
    store, moto = Store(tmp_path.name.replace("_", "-").lower()), DomainDispatcherApplication(create_backend_app)

    def serve(environ, respond):
        request = Request(environ, shallow=True)
        key = request.path.removeprefix(f"/{store.bucket}").lstrip("/") or request.args.get("prefix", "")
        store.requests.append(f"{request.method} {key}")
        is_allowed = key.startswith(store.scope) or "delete" in request.args  # Its keys are in the body.
        return (moto if is_allowed else Response(status=403))(environ, respond)

    server = make_server("127.0.0.1", 0, serve, threaded=True)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, "test")
    store.query = f"endpoint_override=127.0.0.1:{server.port}&scheme=http&region=us-east-1"
    store.fs = Location.of(store.uri("") + "&allow_bucket_creation=true").fs
    store.fs.create_dir(store.bucket)
    yield store
    server.shutdown()


@pytest.fixture
def job(case, tmp_path, monkeypatch):
    """A job in this process, with a part for each 20 rows."""
    monkeypatch.setattr("rl_preproc.tables.stage.Stage.task_rows", 20)

    def run(output, rows, **options):
        pq.write_table(random_table(rows), tmp_path / "in.parquet")
        return generate_features(case("ppo").path, tmp_path / "in.parquet", output, **options)

    return run


def test_checkpoint_input_and_output_may_lie_on_s3(case, s3):
    pyarrow.fs.copy_files(case("filtered").path, f"{s3.bucket}/policy", destination_filesystem=s3.fs)
    table = random_table(600_000)
    pq.write_table(table, f"{s3.bucket}/in/a.parquet", filesystem=s3.fs)
    assert "Wrote 600,000 rows" in command("features", *map(s3.uri, ("policy", "in/?.parquet", "out"))).stdout
    again = generate_features(*map(s3.uri, ("policy", "in", "out")))
    assert (again.new_rows, again.path) == (0, s3.uri("out"))
    manifest = json.loads((Location.of(again.path) / "_manifest.json").read())
    assert manifest["inputs"][0]["path"] == f"s3://{s3.bucket}/in/a.parquet"
    found = pq.read_table(f"{s3.bucket}/out", filesystem=s3.fs).sort_by("id")["policy_action"].combine_chunks()
    obs = table["obs"].combine_chunks().flatten().to_numpy().reshape(-1, 4)
    expected = Policy.from_checkpoint(case("filtered").path).predict(obs)
    np.testing.assert_allclose(found.to_numpy_ndarray(), expected["action"], atol=1e-5)


def test_a_part_takes_few_requests_and_only_rights_below_the_output(job, s3):
    counts = []
    for name, rows in (("one", 20), ("six", 120)):
        s3.scope, s3.requests = f"team/{name}/", []
        job(s3.uri(f"team/{name}"), rows)
        counts.append(len(s3.requests))
    assert counts[0] <= 70 and counts[1] - counts[0] <= 5 * 8
    done = job(s3.uri("team/six"), 40, overwrite=True)
    assert len(Location.of(done.path).entries()) == 3


def test_a_failed_write_leaves_the_old_object(s3):
    file = Location.of(s3.uri("file"))
    file.replace(b"old")
    with pytest.raises(KeyError), file.replacing() as stream:
        stream.write(b"half")
        raise KeyError
    assert file.read() == b"old"


def test_a_glob_lists_only_the_folders_that_may_match(s3):
    for key in ("day=1/a.csv", "day=1/ab.csv", "day=2/b.csv", "other/a.csv"):
        Location.of(s3.uri(f"logs/{key}")).replace(b"obs\n1\n")
    s3.requests.clear()
    assert [file.partition for file in find_files(s3.uri("logs/day=?/?.csv"), None)] == [{"day": "1"}, {"day": "2"}]
    assert not any("other" in request for request in s3.requests)


@pytest.mark.parametrize("name", ["abfs", "other"])
def test_a_filesystem_needs_no_move(job, tmp_path, name):
    class NoMove(pyarrow.fs.FSSpecHandler):
        def get_type_name(self):
            return name

        def move(self, source, target):
            raise NotImplementedError

    output = Location(pyarrow.fs.PyFileSystem(NoMove(MemoryFileSystem())), f"/{tmp_path.name}")
    job(output, 60)
    assert pq.read_table(output.path, filesystem=output.fs)["id"].to_pylist() == list(range(60))


@pytest.mark.parametrize(
    ("uri", "shown"),
    [
        (
            "s3://HUSH:HUSH@b/a%20b?region=r&endpoint_override=127.0.0.1:1",
            "s3://b/a%20b/x?region=r&endpoint_override=127.0.0.1:1",
        ),
        ("gs://anonymous@b?endpoint_override=127.0.0.1:1", "gs://anonymous@b/x?endpoint_override=127.0.0.1:1"),
        ("abfss://me@127.0.0.1:1/c/a?enable_tls=false&sig=HUSH", "abfss://me@127.0.0.1:1/c/a/x?enable_tls=false"),
        ("abfs://me@c/a/?blob_storage_authority=127.0.0.1:1", "abfs://me@c/a/x?blob_storage_authority=127.0.0.1:1"),
    ],
)
def test_a_shown_uri_leads_to_the_same_place_and_has_no_secret(uri, shown):
    file = Location.of(uri) / "x"
    assert str(file) == shown and Location.of(shown).key == file.key


def test_a_ranked_checkpoint_keeps_its_endpoint_and_its_credentials(s3, monkeypatch):
    folder = Location.on(s3.fs, f"{s3.bucket}/run/checkpoint_0")  # As from a ResultGrid.
    trial = Trial("run", {}, [(folder, 1, {"score": 1.0})])
    monkeypatch.setattr("rl_preproc.checkpoints.ranking.read_trials", lambda _: [trial])
    (best,) = rank_checkpoints("run", "score")
    assert best.path == s3.uri("run/checkpoint_0") and Location.of(best).fs is s3.fs
