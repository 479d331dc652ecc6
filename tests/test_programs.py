"""The programs in trainers/ and examples/."""

import re
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pyarrow.parquet as pq
import pytest
import ray
import torch
from commands import ROOT, example, script
from spies import random_table

from rl_preproc import Policy, PolicyPreprocessor, rank_checkpoints


@pytest.fixture
def joined(ray2, monkeypatch):
    """Programs join the tests' Ray, which saves starting one each."""
    monkeypatch.setenv("RAY_ADDRESS", ray.get_runtime_context().gcs_address)


def train_policy(folder, iterations, *options):
    done = script("trainers/train_policy.py", "--output", folder, "--iterations", iterations, "--hidden", 16, *options)
    return done.stdout.splitlines()[-1]


def printed_metrics(output):
    return {name: float(value) for name, value in re.findall(r"(\w+) ([-\d.e]+)", output.splitlines()[-2])}


@pytest.mark.slow
def test_the_quickstart(tmp_path):
    done = script("examples/quickstart.py", cwd=tmp_path)
    assert float(re.search(r"Agreement with the policy: ([\d.]+)%", done.stdout)[1]) > 85
    assert len((done.stdout + done.stderr).splitlines()) <= 6


@pytest.mark.slow
@pytest.mark.parametrize(("algorithm", "env"), [("PPO", "FrozenLake-v1"), ("SAC", "Pendulum-v1")])
def test_training_resumes_from_the_saved_weights_and_iteration(joined, tmp_path, algorithm, env):
    options = ["--algorithm", algorithm, "--env", env, "--steps", 200]
    train_policy(tmp_path, 1, *options)
    # Another seed starts from other weights, so only a real restore ends up near the first run's.
    best = train_policy(tmp_path, 2, *options, "--seed", 1)
    ranked = rank_checkpoints(tmp_path, "training_iteration", "min")
    assert [one.iteration for one in ranked] == [1, 2] and best in [one.path for one in ranked]
    before, after = (
        np.concatenate([w.ravel() for w in Policy.from_checkpoint(one).description.weights.values() if w.ndim == 2])
        for one in ranked
    )
    assert 0.9 < np.corrcoef(before, after)[0, 1] < 1 - 1e-9
    if algorithm == "PPO":
        wider = script("trainers/train_policy.py", "--output", tmp_path, *options, code=2)
        assert "hidden is 16, not 64" in wider.stderr
        assert f"from {best}" in example("best_checkpoint.py", tmp_path)


@pytest.mark.slow
def test_distilling_needs_no_data_and_learns(case, joined, tmp_path):
    done = script("trainers/distill.py", case("cartpole").path, "--output", tmp_path, "--batch-size", 16, "--epochs", 3)
    assert printed_metrics(done.stdout)["valid_agreement"] > 0.9
    assert "policy_probs" in PolicyPreprocessor.load(done.stdout.splitlines()[-1]).get_output_columns()


@pytest.mark.slow
def test_supervised_training_survives_a_killed_worker_and_counts_every_row(case, joined, tmp_path):
    policy = Policy.from_checkpoint(case("ppo").path)
    for name, rows in (("train", 4000), ("valid", 501)):
        table = PolicyPreprocessor(policy, prefix="true_").transform_batch(random_table(rows))
        pq.write_table(table, tmp_path / f"{name}.parquet")
    arguments = [
        ROOT / "trainers/supervised.py",
        case("ppo").path,
        "--train",
        "train.parquet",
        "--valid",
        "valid.parquet",
    ]
    arguments += ["--label", "true_action", "--classes", "3", "--output", "run", "--epochs", "4", "--batch-size", "20"]
    with (
        (tmp_path / "log").open("w") as log,
        subprocess.Popen(
            [sys.executable, *arguments], cwd=tmp_path, stdout=subprocess.PIPE, stderr=log, text=True
        ) as job,
    ):
        while len(list(tmp_path.glob("run/checkpoint_*/model.pt"))) < 2:
            assert job.poll() is None, (tmp_path / "log").read_text()[-3000:]
            time.sleep(0.02)
        (tmp_path / "train.parquet").unlink()  # So the policy cannot be applied again.
        own = psutil.Process().children(recursive=True)
        next(process for process in own if "RayTrainWorker" in "".join(process.cmdline()[:1])).kill()
        lines = [line for line in job.communicate()[0].splitlines() if not line.startswith(("\x1b", "("))]
    metrics = printed_metrics("\n".join(lines))
    assert (metrics["epoch"], metrics["valid_rows"]) == (4, 501) and metrics["valid_accuracy"] > 0.9
    saved = torch.load(Path(lines[-1], "model.pt"))
    assert saved["optimizer"]["state"][0]["step"] == 4 * 100
    assert len(list(tmp_path.glob("run/checkpoint_*/model.pt"))) <= 5
    other = script(*arguments, "--lr", 0.1, "--train", "valid.parquet", cwd=tmp_path, code=2)
    assert "holds a run whose" in other.stderr


def test_a_bad_label_is_named_before_training(case, joined, tmp_path):
    pq.write_table(random_table(9).append_column("y", [[1.0] * 8 + [np.nan]]), data := tmp_path / "data.parquet")
    arguments = "--train", data, "--valid", data, "--label", "y", "--output", tmp_path / "run"
    done = script("trainers/supervised.py", case("ppo").path, *arguments, code=1)
    assert "column 'y' has nan" in done.stderr and "Traceback" not in done.stderr


def test_the_first_format_of_a_training_checkpoint_still_opens(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "trainers")
    saved = torch.load(ROOT / "tests/data/saved_v1/model.pt", weights_only=True)
    network = __import__("ddp").mlp(saved["widths"])
    network.load_state_dict(saved["model"])
    torch.optim.Adam(network.parameters()).load_state_dict(saved["optimizer"])
    assert (saved["format_version"], saved["epoch"]) == (1, 1)


def test_the_short_examples(case, ray2, tmp_path):
    pq.write_table(case("lstm_previous").golden, tmp_path / "logs.parquet")
    printed = example("lstm_on_logged_episodes.py", case("lstm_previous").path, tmp_path / "logs.parquet")
    assert "in 100% of the rows" in printed
    assert re.search(r"widest_angle +0\.2", example("evaluate_with_a_metric.py", case("cartpole").path))
    assert "'mean_value'" in example("policy_in_your_loop.py", case("cartpole").path)
