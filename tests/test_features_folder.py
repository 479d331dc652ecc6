"""The feature folder: who can read it, and that nothing in it is lost or doubled."""

import contextlib
import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import ray
from commands import COMMAND, command_process, run
from spies import random_table

from rl_preproc import InputError, OutputError, Policy, generate_features
from rl_preproc.features.folder import Folder
from rl_preproc.logs.readers.parquet import ParquetSource
from rl_preproc.storage import Location

posix = pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")


@pytest.fixture
def job(case, tmp_path, monkeypatch):
    """A job of five parts that runs in this process."""
    monkeypatch.setattr("rl_preproc.tables.stage.Stage.task_rows", 20)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # One part at a time, in order.
    pq.write_table(random_table(100), tmp_path / "in.parquet")
    policy = Policy.from_checkpoint(case("ppo").path)
    return lambda policy=policy, **options: generate_features(
        policy, tmp_path / "in.parquet", tmp_path / "out", **options
    )


def snapshot(folder):
    return {file: file.stat().st_mtime_ns for file in Path(folder).rglob("*")}


def assert_each_row_once(folder, rows, columns=("id", "obs", "policy_action")):
    table = pq.read_table(folder)
    assert table.column_names == list(columns)
    np.testing.assert_array_equal(np.sort(table["id"]), np.arange(rows))
    assert {file.suffix for file in Path(folder).iterdir()} == {".parquet", ".json"}


def test_other_programs_read_it_without_ray_and_ray_reads_tensors(job, case, ray2):
    folder = job(outputs=["action", "embedding"]).path
    program = """
import duckdb, numpy, pandas, polars, sys
files = sys.argv[1] + "/*.parquet"
frames = [pandas.read_parquet(sys.argv[1]), duckdb.read_parquet(files).df()]
frames.append(polars.read_parquet(files).to_dict(as_series=False))
print([numpy.stack(frame["policy_embedding"]).shape for frame in frames], "ray" in sys.modules)
"""
    assert run(sys.executable, "-c", program, folder).stdout == f"{[(100, 16)] * 3} False\n"
    (batch,) = ray.data.read_parquet(folder).iter_torch_batches()
    assert batch["policy_embedding"].shape == (100, 16) and batch["obs"].shape == (100, 4)
    manifest = json.loads(Path(folder, "_manifest.json").read_text())
    assert (manifest["format_version"], manifest["rows"], manifest["settings"]["outputs"][1]) == (1, 100, "embedding")
    assert manifest["policy_fingerprint"] == Policy.from_checkpoint(case("ppo").path).fingerprint
    assert manifest["inputs"][0]["path"].endswith("in.parquet")


def test_a_finished_job_stays_and_a_different_one_needs_overwrite(job, case, tmp_path):
    folder = Path(job().path)
    (folder / "notes.txt").write_text("mine")
    before = snapshot(folder)
    assert job().new_rows == job(overwrite=True).new_rows == 0
    with pytest.raises(OutputError, match=r"different settings.*--overwrite"):
        job(prefix="p_")
    with pytest.raises(OutputError, match="a different policy"):
        job(case("dqn").path)
    pq.write_table(random_table(60), tmp_path / "in.parquet")
    with pytest.raises(OutputError, match="different inputs"):
        job()
    assert snapshot(folder) == before
    job(overwrite=True)
    assert (folder / "notes.txt").read_text() == "mine"
    (folder / "notes.txt").unlink()
    assert_each_row_once(folder, 60)


def test_other_peoples_tables_are_never_mixed_in_or_deleted(job, tmp_path):
    (tmp_path / "out/day=1").mkdir(parents=True)
    pq.write_table(random_table(1), tmp_path / "out/day=1/part-00000.parquet")
    with pytest.raises(OutputError, match=r"part-00000\.parquet"):
        job(overwrite=True)
    assert os.listdir(tmp_path / "out") == ["day=1"]


def test_a_lost_part_is_made_again(job):
    folder = Path(job().path)
    min(folder.glob("part-*")).unlink()
    os.truncate(max(folder.glob("part-*")), 10)
    assert job().new_rows == 40
    assert_each_row_once(folder, 100)


class Stop(BaseException):
    pass


@pytest.mark.parametrize("earlier", [False, True], ids=["first", "overwrite"])
def test_stopping_at_any_write_leaves_the_old_result_or_none_and_resumes(job, tmp_path, monkeypatch, earlier):
    out, move, delete = tmp_path / "out", Location.move_to, Location.delete
    for limit in itertools.count(1):
        delete(Location.of(out))
        if earlier:
            job(prefix="old_")
        count = itertools.count(1)

        def stopping(action):
            def act(*args):
                if next(count) >= limit:  # noqa: B023
                    raise Stop
                action(*args)

            return act

        with monkeypatch.context() as patch:
            patch.setattr(Location, "move_to", stopping(move))
            patch.setattr(Location, "delete", stopping(delete))
            try:
                job(overwrite=earlier)
                break
            except Stop:
                pass
        try:
            table = pq.read_table(out)
            assert len(table) == 100 or not list(out.glob("*.parquet"))
        except pa.ArrowInvalid:
            assert (out / "UNFINISHED.parquet").exists()
            assert not earlier or len([*out.glob("_unfinished/*/*.part"), *out.glob("part-*")]) >= 5
        staged = len(list(out.glob("_unfinished/*/*.part")))
        assert job(overwrite=earlier).new_rows <= 100 - 20 * staged
        assert_each_row_once(out, 100)
    assert limit > 20


def test_a_full_disk_is_an_error_and_the_job_resumes(job, tmp_path, monkeypatch):
    written, write = itertools.count(), pq.ParquetWriter.write_table

    def filling(writer, table):
        if next(written) == 3:
            raise OSError(28, "No space left on device")
        write(writer, table)

    monkeypatch.setattr(pq.ParquetWriter, "write_table", filling)
    with pytest.raises(OutputError, match="No space left"):
        job()
    with pytest.raises(OutputError, match="another job, running or unfinished"):
        job(prefix="other_")
    assert job().new_rows == 40
    assert_each_row_once(tmp_path / "out", 100)


@pytest.mark.parametrize(("unit", "redone"), [(20, 40), (25, 100)], ids=["same plan", "another release's plan"])
def test_a_failed_read_keeps_the_parts_that_still_fit(job, tmp_path, monkeypatch, unit, redone):
    reads, read = itertools.count(), ParquetSource.read

    def flaky(*args):
        if next(reads) == 3:
            raise TimeoutError
        return read(*args)

    monkeypatch.setattr(ParquetSource, "read", flaky)
    with pytest.raises(InputError, match="TimeoutError"):
        job()
    monkeypatch.setattr("rl_preproc.tables.stage.Stage.task_rows", unit)
    assert job().new_rows == redone
    assert_each_row_once(tmp_path / "out", 100)


@pytest.mark.parametrize("same_machine", [True, False])
def test_two_jobs_on_one_folder_cannot_mix(job, tmp_path, monkeypatch, same_machine):
    commit = Folder.commit

    def interrupted(*args):
        monkeypatch.setattr(Folder, "commit", commit)
        if not same_machine:
            monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
        job(prefix="second_", overwrite=True)
        commit(*args)

    monkeypatch.setattr(Folder, "commit", interrupted)
    with pytest.raises(OutputError, match="another job"):
        job()
    if same_machine:
        job()
    assert_each_row_once(tmp_path / "out", 100, ["id", "obs", "policy_action" if same_machine else "second_action"])


@pytest.mark.parametrize("stopped_at", ["task", "bad input", "commit"])
def test_a_later_run_of_the_same_job_takes_over_the_parts(job, tmp_path, monkeypatch, stopped_at):
    begin, read, reads, takeovers = Folder.begin, ParquetSource.read, itertools.count(1), []
    parts = 5 if stopped_at == "commit" else 3

    def noting(folder, plan):
        begin(folder, plan)
        takeovers.append(lambda: begin(Folder(folder.root, folder.job, overwrite=False), plan))

    def overtaken(*args):
        if next(reads) == parts:
            takeovers[0]()
            if stopped_at == "bad input":
                raise InputError("bad")
        return read(*args)

    monkeypatch.setattr(Folder, "begin", noting)
    monkeypatch.setattr(ParquetSource, "read", overtaken)
    with pytest.raises((OutputError, InputError), match=r"another job has taken|bad"):
        job()
    assert (tmp_path / "out/UNFINISHED.parquet").exists()
    assert job().new_rows == {"task": 40, "bad input": 60, "commit": 0}[stopped_at]
    assert_each_row_once(tmp_path / "out", 100)


def _interrupt(arguments, folder, how, parts):
    """Start the command, signal it once it has written so many parts, and give the processes that it had."""
    with subprocess.Popen([COMMAND, *map(str, arguments)], stderr=subprocess.PIPE, text=True) as process:
        while len(list(folder.glob("_unfinished/*/*.part"))) < parts:
            assert process.poll() is None
            time.sleep(0.01)
        family = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(how)
        return process.communicate()[1], process.returncode, family


@posix
@pytest.mark.slow
def test_the_command_survives_ctrl_c_and_sigkill(case, tmp_path):
    rows, rng = 2_200_000, np.random.default_rng(0)
    table = random_table(rows).append_column("e", [np.arange(rows) // 50]).append_column("t", [np.arange(rows) % 50])
    pq.write_table(table.take(rng.permutation(rows)), tmp_path / "in.parquet", row_group_size=500_000)
    policy, out = case("lstm").path, tmp_path / "out"
    arguments = ["features", policy, tmp_path / "in.parquet", out, "--episode", "e", "--step", "t", "--engine", "ray"]
    ray.shutdown()
    errors, code, family = _interrupt(arguments, out, signal.SIGINT, 1)
    assert (errors, code) == ("Interrupted.\n", 130)
    assert family and not _survivors(family)
    done = command_process(*arguments)
    # On a busy machine the last part may be written before the signal is handled.
    assert "An earlier run had done" in done.stdout or "already finished" in done.stdout
    assert not done.stderr
    assert_each_row_once(out, rows, ["id", "obs", "e", "t", "policy_action"])

    expected = pq.read_table(out).sort_by("id")
    Location.of(out).delete()
    *_, family = _interrupt(arguments, out, signal.SIGKILL, 1)
    for process in psutil.wait_procs(family, timeout=2)[1]:  # Ray's agents outlive a killed driver.
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    assert generate_features(policy, tmp_path / "in.parquet", out, episode_column="e", step_column="t").new_rows < rows
    assert pq.read_table(out).sort_by("id") == expected


def _survivors(family):
    _, alive = psutil.wait_procs(family, timeout=20)
    return [process for process in alive if process.status() != psutil.STATUS_ZOMBIE]


def test_a_folder_of_the_first_format_is_still_known_and_replaced(job, tmp_path):
    folder = shutil.copytree(Path(__file__).parent / "data/features_v1", tmp_path / "out")
    assert_each_row_once(folder, 3)
    with pytest.raises(OutputError, match="holds a result from a different policy"):
        job()
    assert_each_row_once(job(overwrite=True).path, 100)
