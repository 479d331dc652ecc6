"""trainers/distill.py leaves a student that is a policy."""

import importlib
import re
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest
import ray
import torch
from commands import ROOT, command, script
from ray.train import Checkpoint

from rl_preproc import Policy, PolicyPreprocessor
from rl_preproc.spaces import categories, examples, nest


@pytest.fixture
def distill(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "trainers")
    return importlib.import_module("distill")


@pytest.mark.slow
def test_a_student_learns_from_csv_columns_and_commands_open_it(case, ray2, monkeypatch, tmp_path):
    monkeypatch.setenv("RAY_ADDRESS", ray.get_runtime_context().gcs_address)
    values = np.random.default_rng(0).normal(0, [[0.1], [0.5], [0.1], [0.5]], (4, 4000))
    pyarrow.csv.write_csv(pa.table(dict(zip("abcd", values))), tmp_path / "logs.csv")
    options = "--train", "logs.csv", "--obs", "a,b,c,d", "--output", "run", "--batch-size", 16, "--epochs", 2
    done = script("trainers/distill.py", case("cartpole").path, *options, cwd=tmp_path)
    returns, metrics, path = done.stdout.splitlines()[-3:]
    assert re.fullmatch(r"Mean return of 20 episodes: student [\d.]+, teacher [\d.]+", returns)
    assert float(re.search(r"valid_agreement ([\d.]+)", metrics)[1]) > 0.9
    assert "2 episodes" in command("evaluate", path, "--episodes", 2, "--workers", 0).stdout
    assert "policy_probs" in PolicyPreprocessor.load(path).get_output_columns()


@pytest.mark.parametrize("name", ["filtered", "narrow", "nested", "cnn", "lstm", "old_complex", "old_lstm"])
def test_a_stored_student_takes_raw_observations(case, distill, tmp_path, name):
    if name == "nested":
        nested = Policy.from_checkpoint(case(name).path)
        teacher = _acting_in(nested, Policy.from_checkpoint(case("ppo").path).action_space)
    else:
        teacher = Policy.from_checkpoint(case(name).path)
    assert not distill.connectors_read_history(teacher)
    network = distill.ddp.mlp([distill.input_width(teacher), 8, distill.output_width(teacher)])
    distill.store(teacher, None, network, tmp_path)
    student, space = Policy.from_checkpoint(tmp_path), teacher.observation_space
    assert sum(weight.numel() for weight in student.module.parameters()) == sum(map(torch.numel, network.parameters()))

    obs = nest(space, "obs", examples(space, "obs", 50, np.random.default_rng(0)))
    seen = teacher.predict(obs, "processed_obs", state=None)["processed_obs"]
    expected = network(torch.tensor(seen).flatten(1)).detach().numpy()
    actions = teacher.action_space
    expected = expected.argmax(1) if categories(actions) else expected.clip(actions.low, actions.high)
    np.testing.assert_allclose(student.predict(obs)["action"], expected, atol=1e-5)


def _acting_in(teacher, space):
    """The student uses only the teacher's steps, so any action space can stand in for one that it cannot learn."""
    return mock.Mock(wraps=teacher, action_space=space, observation_space=teacher.observation_space, env_config=None)


@pytest.mark.parametrize("name", ["frames", "history"])
def test_connectors_with_memory_are_told_apart(case, distill, name):
    assert distill.connectors_read_history(Policy.from_checkpoint(case(name).path))


def test_a_finished_run_that_stored_only_model_pt_gets_its_student(case, distill, tmp_path):
    teacher, widths = Policy.from_checkpoint(case("ppo").path), [4, 8, 3]
    network = distill.ddp.mlp(widths)
    torch.save({"format_version": 1, "widths": widths, "model": network.state_dict()}, tmp_path / "model.pt")
    distill.stored_student(teacher, None, Checkpoint.from_directory(tmp_path))
    found = Policy.from_checkpoint(tmp_path).predict(np.eye(4), "dist_inputs")["dist_inputs"]
    np.testing.assert_allclose(found, network(torch.eye(4)).detach(), atol=1e-5)
