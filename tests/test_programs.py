"""The programs in trainers/ and examples/."""

import contextlib
import io
import json
import re
import runpy
import shutil
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import click
import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import ray
import torch
from commands import ROOT, example, script
from spies import random_table

import rl_preproc
from rl_preproc import Policy, PolicyPreprocessor, rank_checkpoints

FIRST_FORMAT = ROOT / "tests/data/saved_v1"


@pytest.fixture(autouse=True)
def _programs_share_this_process(monkeypatch):
    """They use the test's Ray as it is, and import each other afresh."""
    monkeypatch.setattr(rl_preproc, "start_ray", lambda: None)
    monkeypatch.syspath_prepend(ROOT / "trainers")
    yield
    for name in ("ddp", "launch"):
        sys.modules.pop(name, None)


def trainer(name, *arguments):
    """What a program prints. It runs in this process, which saves seconds of imports."""
    main = runpy.run_path(str(ROOT / "trainers" / name))["main"]
    with mock.patch.object(ray, "shutdown"), contextlib.redirect_stdout(io.StringIO()) as out:
        main(list(map(str, arguments)), standalone_mode=False)
    return "".join(line for line in out.getvalue().splitlines(True) if not line.startswith(("\x1b", "(")))


def train_policy(folder, iterations, *options):
    printed = trainer("train_policy.py", "--output", folder, "--iterations", iterations, "--hidden", 16, *options)
    return printed.splitlines()[-1]


def printed_metrics(output):
    return {name: float(value) for name, value in re.findall(r"(\w+) ([-\d.e]+)", output.splitlines()[-2])}


@pytest.mark.slow
def test_the_quickstart(tmp_path):
    done = script("examples/quickstart.py", cwd=tmp_path)
    assert float(re.search(r"Agreement with the policy: ([\d.]+)%", done.stdout)[1]) > 85
    assert len((done.stdout + done.stderr).splitlines()) <= 12, done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "env", "steps"), [("PPO", "FrozenLake-v1", 200), ("SAC", "short_pendulum:ShortPendulum-v0", 20)]
)
def test_training_resumes_from_the_saved_weights_and_iteration(ray2, tmp_path, algorithm, env, steps):
    options = ["--algorithm", algorithm, "--env", env, "--steps", steps]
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
        with pytest.raises(click.UsageError, match="hidden is 16, not 64"):
            trainer("train_policy.py", "--output", tmp_path, *options)
        assert f"from {best}" in example("best_checkpoint.py", tmp_path)


@pytest.mark.slow
def test_supervised_training_survives_a_killed_worker_and_its_model_scores_and_serves(
    case, ray2, tmp_path, monkeypatch
):
    monkeypatch.setenv("RAY_ADDRESS", ray.get_runtime_context().gcs_address)
    monkeypatch.chdir(tmp_path)
    logs = PolicyPreprocessor(case("ppo").path, prefix="true_").transform_batch(random_table(4501)).to_pandas()
    logs[list("abcd")] = np.stack(logs.pop("obs"))
    logs["id"] = "row-" + logs["id"].astype(str)
    logs[:4000].to_csv("train.csv", index=False)
    logs[4000:].to_json("valid.jsonl", orient="records", lines=True)
    arguments = [case("ppo").path, "--train", "train.csv", "--valid", "valid.jsonl", "--obs", "a,b,c,d"]
    arguments += ["--label", "true_action", "--classes", "3", "--output", "run", "--epochs", "4", "--batch-size", "20"]
    command = [sys.executable, ROOT / "trainers/supervised.py", *arguments]
    with Path("log").open("w") as log, subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True) as job:
        while len(list(tmp_path.glob("run/checkpoint_*/model.pt"))) < 2:
            assert job.poll() is None, Path("log").read_text()[-3000:]
            time.sleep(0.02)
        Path("train.csv").unlink()  # So the policy cannot be applied again.
        own = psutil.Process().children(recursive=True)
        next(process for process in own if "RayTrainWorker" in "".join(process.cmdline()[:1])).kill()
        lines = [line for line in job.communicate()[0].splitlines() if not line.startswith(("\x1b", "("))]
    metrics, checkpoint = printed_metrics("\n".join(lines)), lines[-1]
    assert (metrics["epoch"], metrics["valid_rows"]) == (4, 501) and metrics["valid_accuracy"] > 0.9
    assert torch.load(Path(checkpoint, "model.pt"))["optimizer"]["state"][0]["step"] == 4 * 100
    assert len(list(tmp_path.glob("run/checkpoint_*/model.pt"))) <= 5
    with pytest.raises(click.UsageError, match="holds a run whose lr"):
        trainer("supervised.py", *arguments, "--lr", 0.1)

    assert trainer("score.py", checkpoint, "valid.jsonl", "scores") == "Wrote 501 rows to scores.\n"
    scores = pq.read_table("scores").to_pandas()
    assert list(scores) == [*logs, "prediction", "prediction_probs"]
    assert (scores.prediction == scores.true_action).mean() == pytest.approx(metrics["valid_accuracy"], abs=1e-4)
    for row in scores.groupby("prediction").head(1).to_dict("records"):
        served = example("serve_one_row.py", checkpoint, json.dumps({name: row[name] for name in ["id", *"abcd"]}))
        assert json.loads(served) == {"prediction": row["prediction"]}


@pytest.mark.parametrize(
    ("labels", "message"),
    [({"y": [1.0, np.nan]}, "'y' has nan"), ({"y": ["a", "b"]}, "'y' has the type"), ({"z": [1, 2]}, "no column 'y'")],
)
def test_a_bad_label_is_named_before_training(case, ray2, tmp_path, labels, message):
    pq.write_table(pa.table({"obs": random_table(2)["obs"], **labels}), data := tmp_path / "data.parquet")
    arguments = "--train", data, "--valid", data, "--label", "y", "--output", tmp_path / "run", "--obs-column", "obs"
    with pytest.raises(click.ClickException, match=message) as caught:
        trainer("supervised.py", case("ppo").path, *arguments)
    assert "\n" not in caught.value.message
    # A run of the first release resumes only while each setting has the name and the form that it stored.
    settings = json.loads((tmp_path / "run/settings.json").read_text())
    assert {name for name, value in settings.items() if value is not None} == {
        *("policy", "train", "valid", "label", "features", "obs_column", "hidden", "batch_size", "lr", "seed")
    }
    assert settings["obs_column"] == "obs"


def test_the_first_format_of_a_training_checkpoint_still_opens():
    saved = torch.load(FIRST_FORMAT / "model.pt", weights_only=True)
    network = __import__("ddp").mlp(saved["widths"])
    network.load_state_dict(saved["model"])
    torch.optim.Adam(network.parameters()).load_state_dict(saved["optimizer"])
    assert (saved["format_version"], saved["epoch"]) == (1, 1)


def test_scoring_leaves_no_part_of_a_result_and_never_adds_to_one(ray2, tmp_path):
    checkpoint, obs = shutil.copytree(FIRST_FORMAT, tmp_path / "checkpoint"), [[0.0, 0.0, 0.0], None]
    pq.write_table(pa.table({"id": ["a", "b"], "obs": obs, "taken": [1, 2]}), tmp_path / "logs.parquet")
    job = "score.py", checkpoint, tmp_path / "logs.parquet", tmp_path / "scores"
    with pytest.raises(click.ClickException, match="the model takes 1 numbers"):
        trainer(*job)
    model = __import__("ddp").mlp([4, 2, 1])
    torch.save({"format_version": 1, "widths": [4, 2, 1], "model": model.state_dict()}, checkpoint / "model.pt")
    with pytest.raises(click.ClickException, match="--on-bad-rows null"):
        trainer(*job)
    with pytest.raises(click.ClickException, match="already have a column 'taken'"):
        trainer(*job, "--on-bad-rows", "null", "--column", "taken")
    trainer(*job, "--on-bad-rows", "null")
    with pytest.raises(click.UsageError, match="not an empty folder"):
        trainer(*job, "--on-bad-rows", "null")
    assert pq.read_table(tmp_path / "scores").sort_by("id")["prediction"].is_null().to_pylist() == [False, True]


@pytest.mark.slow
def test_logs_with_text_ids_and_nulls_lead_to_scores_and_a_served_row(case, ray2, tmp_path):
    obs = random_table(1001)["obs"].to_pylist()
    rewards = [row[0] - row[2] for row in obs]
    obs[3], obs[4][1] = None, None
    logs = pa.table({"id": [f"row-{i}" for i in range(1001)], "obs": obs, "reward": rewards})
    logs = logs.append_column("note", [[None, *["seen"] * 1000]])
    obs[5], rewards[5] = [0.0, 0.1, 0.0, -0.1], 0.0  # The row that the example serves.
    pq.write_table(logs.set_column(1, "obs", [obs]), tmp_path / "logs.parquet")
    printed = example("logs_to_serving.py", case("ppo").path, tmp_path / "logs.parquet", tmp_path / "out")
    scores = pq.read_table(tmp_path / "out/scores").to_pandas().set_index("id").score
    assert len(scores) == 1001 and np.corrcoef(scores[logs["id"].to_pylist()], rewards)[0, 1] > 0.8
    served = re.search(r"'score': array\(\[([-\d.e]+)", printed)[1]
    assert float(served) == pytest.approx(scores["row-5"], abs=1e-4)


def test_the_short_examples(case, ray2, tmp_path):
    pq.write_table(case("lstm_previous").golden, tmp_path / "logs.parquet")
    printed = example("lstm_on_logged_episodes.py", case("lstm_previous").path, tmp_path / "logs.parquet")
    assert "in 100% of the rows" in printed
    assert re.search(r"widest_angle +0\.2", example("evaluate_with_a_metric.py", case("cartpole").path))
    assert "'mean_value'" in example("policy_in_your_loop.py", case("cartpole").path)
