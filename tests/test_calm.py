"""`fit` and `read` show a line for each phase, what the user prints, and the warnings that matter."""

import io
import logging
import os
import re
import sys

import pyarrow.parquet as pq
import pytest
import ray.data
from commands import ROOT, run
from spies import random_table

from rl_preproc import PolicyPreprocessor
from rl_preproc.cluster.calm import calm, calm_actors


@pytest.fixture
def console():
    """Ray's own handler keeps the stderr that it found on import."""
    handler, logger = logging.StreamHandler(io.StringIO()), logging.getLogger(ray.data.__name__)
    handler.setLevel(logging.INFO)
    logger.addHandler(handler)
    yield handler.stream
    logger.removeHandler(handler)


def logging_state():
    loggers = [logging.root, *map(logging.getLogger, ("ray", "ray.data", "ray.train"))]
    handlers = [(one, one.level, list(one.filters)) for logger in loggers for one in logger.handlers]
    return [logger.level for logger in loggers], handlers, logging.root.manager.disable, sys.stderr, dict(os.environ)


@pytest.mark.slow
def test_the_readmes_program_is_calm_and_ends_with_a_result(case, tmp_path):
    (tmp_path / "runs").mkdir()
    (tmp_path / "runs/ppo").symlink_to(case("ppo").path)
    pq.write_to_dataset(random_table(600), tmp_path / "logs")
    program = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.DOTALL)[1]
    done = run(sys.executable, "-c", program, cwd=tmp_path)
    lines = (done.stdout + done.stderr).splitlines()
    assert sum("torch.Size([256, 4])" in line for line in lines) == 2 and len(lines) <= 8
    assert "applied the policy to 600 rows" in done.stderr and lines[-1].startswith("rl_preproc: trained in")


def test_read_shows_one_line_unless_asked_and_leaves_logging_as_it_was(case, ray2, tmp_path, capfd, console):
    pq.write_table(random_table(9), tmp_path / "a.parquet")
    pre = PolicyPreprocessor(case("ppo").path)
    before = logging_state()
    capfd.readouterr()
    pre.read(tmp_path).materialize()
    (line,) = capfd.readouterr().err.splitlines()
    assert "applied the policy in" in line and not console.getvalue() and logging_state() == before
    pre.read(tmp_path, verbose=True).materialize()
    assert "Execution plan" in console.getvalue()


def test_warnings_that_matter_still_show(capsys, console):
    before = logging_state()
    with calm(), calm_actors():
        logging.getLogger("ray.data.anything").info("commentary")
        logging.getLogger("ray.data.anything").warning("the disk is full")
        print("(PlacementGroupCleaner pid=1) Failed to query Ray Train Controller actor state.", file=sys.stderr)
        print("(RayTrainWorker pid=2) loss 0.5", file=sys.stderr)
    assert (console.getvalue(), capsys.readouterr().err) == ("the disk is full\n", "(RayTrainWorker pid=2) loss 0.5\n")
    assert logging_state() == before
