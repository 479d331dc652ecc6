"""Threads, cores, and the process-wide state that building and running a policy touches."""

import contextlib
import logging
import math
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from rl_preproc import CheckpointError, Policy
from rl_preproc.checkpoints import limits
from rl_preproc.graph import networks
from rl_preproc.graph.graph import Graph
from rl_preproc.graph.notices import without_rllib_notices
from rl_preproc.runtime import threads, torch_runner
from rl_preproc.runtime.threads import cgroup_quota, in_threads, usable_cores


def on_another_thread(function, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).result()


@pytest.fixture
def eight_cores(monkeypatch):
    monkeypatch.setattr(threads, "_visible_cores", lambda: 8)
    monkeypatch.setattr(threads, "cgroup_quota", lambda: math.inf)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "150000 100000"}, 1.5),
        ("0::/outside/the/container", {"cpu.max": "200000 100000"}, 2),
        ("0::/", {"cpu.max": "max 100000"}, math.inf),
        ("3:cpu,cpuacct:/a", {"cpu,cpuacct/cpu.cfs_quota_us": "300", "cpu,cpuacct/cpu.cfs_period_us": "100"}, 3),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, math.inf),
    ],
)
def test_the_lowest_quota_of_a_cgroup_and_its_parents_counts(tmp_path, membership, files, cores):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert cgroup_quota(tmp_path / "membership", tmp_path) == cores


@pytest.mark.parametrize(("quota", "omp", "cores"), [(math.inf, "", 8), (2.5, "", 3), (4, "2", 2), (4, "0", 1)])
def test_the_tightest_limit_gives_the_usable_cores(eight_cores, monkeypatch, quota, omp, cores):
    monkeypatch.setattr(threads, "cgroup_quota", lambda: quota)
    monkeypatch.setenv("OMP_NUM_THREADS", omp)
    assert usable_cores() == cores


def test_nested_threads_share_the_cores(eight_cores):
    def inner_shares(_):
        return list(in_threads(lambda _: usable_cores(), range(2), usable_cores()))

    assert list(in_threads(inner_shares, range(3), 2)) == [[2, 2]] * 3
    assert usable_cores() == 8


def test_one_thread_is_the_callers():
    assert set(in_threads(lambda _: threading.get_ident(), range(3), 1)) == {threading.get_ident()}


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_error_starts_no_further_item_and_waits_for_the_running_one(error):
    both_started, finished = threading.Barrier(2), []

    def work(item):
        both_started.wait(10)
        if item == 0:
            raise error
        time.sleep(0.3)
        finished.append(item)

    with pytest.raises(error):
        list(in_threads(work, range(100), 2))
    assert finished == [1]


def test_closing_leaves_the_remaining_items_alone():
    items = iter(range(100))
    with contextlib.closing(in_threads(str, items, 2)) as results:
        next(results)
    assert next(items) <= 4


def test_the_bound_on_a_network_counts_only_the_building_thread(monkeypatch):
    monkeypatch.setattr(limits, "SPARE_PARAMETERS", 0)
    with networks._bounded(10):
        on_another_thread(torch.nn.Linear, 10, 10)
        torch.nn.Linear(2, 2)
        with pytest.raises(CheckpointError, match="declared network"):
            torch.nn.Linear(10, 10)


def test_only_rllibs_notices_from_the_building_thread_are_dropped(caplog, monkeypatch):
    rllib = logging.getLogger("ray.rllib.some_module")
    monkeypatch.setattr(rllib, "handlers", [caplog.handler])
    monkeypatch.setattr(rllib, "propagate", False)
    with without_rllib_notices():
        rllib.warning("notice")
        rllib.error("error")
        logging.getLogger("mine").warning("mine")
        on_another_thread(rllib.warning, "other thread")
    rllib.warning("afterwards")
    assert caplog.messages == ["error", "mine", "other thread", "afterwards"]


def test_cuda_is_the_gpu_that_the_caller_selected(case, monkeypatch):
    """The CPU stands in for two GPUs."""
    policy, moved_to = Policy.from_checkpoint(case("ppo").path), []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda gpu: SimpleNamespace(synchronize=lambda: None))
    monkeypatch.setattr(torch_runner, "_upload", lambda values, gpu: torch.tensor(values))
    monkeypatch.setattr(Graph, "to", lambda graph, gpu: moved_to.append(str(gpu)) or graph)
    runner, feed = torch_runner.TorchRunner(policy.graph, ("value",), "cuda"), policy.graph.example(5, ())
    for index in (1, 0, 1):
        monkeypatch.setattr(torch.cuda, "current_device", lambda index=index: index)
        np.testing.assert_equal(runner(feed), policy.graph.compute(feed, ("value",)))
    assert moved_to == ["cuda:1", "cuda:0"]
    assert runner.lanes() == 1


# A process of its own, since torch has no way back to its first settings.
PRECISION_SCRIPT = """
import torch
from rl_preproc.graph.torch_state import default_torch_state

backends = torch.backends
operations = backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.matmul
older = "backends.cuda.matmul.allow_tf32", "backends.cudnn.allow_tf32"

def read(switch):
    try:
        return eval(switch)
    except RuntimeError:
        return "mixed"

def settings():
    return [x.fp32_precision for x in operations], [*map(read, older)], read("torch.get_float32_matmul_precision()")

for choice in {choices}:
    exec(choice)
    before = settings()
    with default_torch_state(cuda=True):
        inside = settings()
    assert set(inside[0]) <= {{"ieee", "none"}} and True not in inside[1], (choice, inside)
    assert "mixed" in before[1] or inside[1] == [False, False], (choice, inside)
    assert settings() == before, (choice, before, settings())
"""


@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="needs torch 2.9")
@pytest.mark.parametrize(
    "choices",
    [
        ["", "backends.cuda.matmul.allow_tf32 = True", "torch.set_float32_matmul_precision('medium')"],
        ["backends.fp32_precision = 'tf32'", "backends.cudnn.conv.fp32_precision = 'ieee'"],
    ],
    ids=["older API", "newer API"],
)
def test_tf32_is_off_before_cuda_starts_and_the_callers_choice_comes_back(choices):
    subprocess.run([sys.executable, "-c", PRECISION_SCRIPT.format(choices=choices)], check=True)
