"""Single-file and TensorFlow checkpoints, and those that are whole but cannot be run."""

import json
import pickle
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from click.testing import CliRunner
from damage import count_refusals
from gymnasium.spaces import Box, Discrete
from rllib_oracle import LOGGED, assert_matches, golden_outputs, shared_files

from rl_preproc import (
    CheckpointError,
    InputError,
    Policy,
    PolicyPreprocessor,
    UnsupportedError,
    rank_checkpoints,
)
from rl_preproc.checkpoints import limits
from rl_preproc.checkpoints.formats import open_source
from rl_preproc.cli.checkpoints import export
from rl_preproc.cli.space_flags import parse_space

DATA = Path(__file__).parent / "data"
EARLY = DATA / "early"
SPACES = {"observation_space": Box(-3, 5, (3,)), "action_space": Discrete(3)}


def notes(name):
    return json.loads((EARLY / name / "case.json").read_text())


def load(name, source=None):
    spaces = {key: parse_space(text) for key, text in notes(name).get("spaces", {}).items()}
    source = source or EARLY / name / notes(name)["best_checkpoint"]
    return Policy.from_checkpoint(source, notes(name)["module_ids"][0], **spaces)


@pytest.fixture
def trial_of(tmp_path):
    return lambda name: Path(shutil.copytree(EARLY / name / "checkpoint", tmp_path / "run" / name))


def single_file(trial):
    return next(trial.glob("*/checkpoint-0"))


def change_params(trial, **settings):
    params = json.loads((trial / "params.json").read_text())
    (trial / "params.pkl").write_bytes(pickle.dumps(params | settings))


@pytest.mark.parametrize("name", sorted(path.name for path in EARLY.iterdir()))
def test_a_saved_early_policy_acts_as_in_the_ray_that_wrote_it(name, tmp_path):
    load(name).save(tmp_path)
    golden = pq.read_table(EARLY / name / "golden.parquet")
    assert_matches(PolicyPreprocessor(tmp_path, outputs=list(golden_outputs(golden)), **LOGGED).transform_batch(golden))


def test_a_single_file_is_named_by_file_folder_or_trial(trial_of):
    trial = trial_of("ray087_tf_dqn")
    file = single_file(trial)
    sources = [file, f"{file}.tune_metadata", file.parent, trial]
    assert len({load("ray087_tf_dqn", source).fingerprint for source in sources}) == 1


def test_a_run_of_single_files_is_ranked_without_those_half_written(trial_of):
    trial = trial_of("ray087_tf_dqn")
    content = single_file(trial).read_bytes()
    shutil.rmtree(single_file(trial).parent)
    for i in (1, 2, 10):
        (trial / f"checkpoint_{i}").mkdir()
        (trial / f"checkpoint_{i}/checkpoint-{i}").write_bytes(content[:100] if i == 10 else content)
    with pytest.raises(CheckpointError, match=r"Pass one of them: checkpoint_1"):
        Policy.from_checkpoint(trial)
    results = [{"training_iteration": i, "episode_reward_mean": score} for i, score in ((1, 5), (2, 3), (10, 9))]
    (trial / "result.json").write_text("\n".join(map(json.dumps, results)))
    assert [one.iteration for one in rank_checkpoints(trial.parent)] == [1, 2]
    assert Policy.from_checkpoint(trial.parent, **SPACES).description.algorithm == "DQN"


def test_what_the_files_lack_is_asked_for_and_checked(trial_of):
    trial = trial_of("ray087_tf_dqn")
    whole = load("ray087_tf_dqn")
    with pytest.raises(CheckpointError, match="Pass observation_space and action_space"):
        Policy.from_checkpoint(trial)
    assert open_source(trial, None).facts().items() >= {"algorithm": "DQN", "ray_version": "0.8.7"}.items()
    with pytest.raises(CheckpointError, match="takes 3 values, and the observation has 4"):
        Policy.from_checkpoint(trial, observation_space=Box(0, 1, (4,)), action_space=Discrete(3))
    for file in trial.glob("params.*"):
        file.unlink()
    with pytest.raises(CheckpointError, match=r"no config.*config=\{\.\.\.\}"):
        Policy.from_checkpoint(trial, **SPACES)
    with pytest.raises(CheckpointError, match="do not fit the config"):
        Policy.from_checkpoint(trial, config={}, **SPACES)
    config = {"hiddens": [4, 3], "model": {"fcnet_hiddens": [6, 5]}}
    given = Policy.from_checkpoint(trial, config=config, **SPACES)
    obs = np.ones((1, 3))
    np.testing.assert_array_equal(*(one.predict(obs, "q_values")["q_values"] for one in (given, whole)))
    flags = ["--config", json.dumps(config), "--observation-space", "Box(-inf, inf, (3,))", "--action-space"]
    done = CliRunner().invoke(export, [str(trial), str(trial / "policy.onnx"), *flags, "Discrete(3)"])
    assert done.exit_code == 0, done.output


@pytest.mark.parametrize(
    ("name", "given"),
    [
        ("ray28_pg", {"config": {"model": {"fcnet_activation": "elu"}}}),
        ("ray28_pg", {"action_space": Discrete(9)}),
        ("ray240_bc", {"config": {"gamma": 0.1}}),
    ],
)
def test_what_the_files_hold_cannot_be_overruled(name, given):
    with pytest.raises(InputError, match=r"leave (it|config) out"):
        Policy.from_checkpoint(DATA / name / "checkpoint", **given)


def test_a_flag_names_spaces_and_nothing_else():
    with pytest.raises(ValueError, match="only Box"):
        parse_space("Discrete(len('ab'))")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"model": {"custom_model": "mine"}}, "'mine' is a custom Keras model"),
        ({"model": {"fcnet_activation": "leaky_relu"}}, "activation leaky_relu"),
        ({"noisy": True}, "noisy=True"),
        ({"burn_in": 2}, "R2D2"),
    ],
)
def test_a_tensorflow_model_that_is_not_reproduced_is_named(trial_of, settings, cause):
    change_params(trial := trial_of("ray087_tf_dqn"), **settings)
    with pytest.raises(UnsupportedError, match=cause):
        Policy.from_checkpoint(trial, **SPACES)


def test_other_whole_checkpoints_are_named_as_what_they_are(tmp_path):
    with zipfile.ZipFile(tmp_path / "ppo.zip", "w") as archive:
        archive.writestr("_stable_baselines3_version", "2.0.0")
    (tmp_path / "es").mkdir()
    (tmp_path / "es/checkpoint-1").write_bytes(pickle.dumps({"weights": np.ones(3), "filter": None}))
    (tmp_path / "early/learner").mkdir(parents=True)
    (tmp_path / "early/algorithm_state.pkl").write_bytes(pickle.dumps({"config": {"gamma": 0.9}}))
    (tmp_path / "early/rllib_checkpoint.json").write_text('{"ray_version": "2.20.0"}')
    for source, cause in [("ppo.zip", "Stable-Baselines3"), ("es", "ES or ARS"), ("early", "RLModule from Ray 2.20")]:
        with pytest.raises(UnsupportedError, match=cause):
            Policy.from_checkpoint(tmp_path / source)
    assert open_source(tmp_path / "early", None).facts()["gamma"] == 0.9


def test_a_stored_preprocessor_opens_as_its_policy_unless_a_saved_one_lies_beside_it(tmp_path):
    from ray.data.preprocessors import Concatenator

    from rl_preproc.data.chains import StorableChain

    teacher, student = load("ray087_tf_dqn"), load("ray087_torch_sac")
    PolicyPreprocessor(teacher).save(tmp_path / "alone")
    StorableChain(Concatenator(["x"], "obs"), PolicyPreprocessor(teacher)).save(tmp_path / "chain")
    for name in ("alone", "chain"):
        assert Policy.from_checkpoint(tmp_path / name).fingerprint == teacher.fingerprint
    student.save(tmp_path / "chain")
    assert Policy.from_checkpoint(tmp_path / "chain").fingerprint == student.fingerprint


@pytest.mark.parametrize("name", ["ray087_torch_ppo_filter", "ray113_tf_lstm", "ray23_tf2_vision"])
def test_damaged_files_give_only_the_packages_errors(trial_of, name):
    trial = trial_of(name)
    files = sorted(file for file in trial.rglob("*") if file.is_file() and file.stat().st_size)
    assert count_refusals(files, lambda: load(name, trial), 60) > 4


def test_the_limits_hold_inside_a_single_file(trial_of, monkeypatch):
    trial, nested = trial_of("ray087_tf_dqn"), []
    for _ in range(60):
        nested = [nested]
    change_params(trial, model={"fcnet_hiddens": nested})
    with pytest.raises(CheckpointError, match=r"nesting.*over the limit"):
        Policy.from_checkpoint(trial, **SPACES)
    monkeypatch.setattr(limits, "PICKLE_INSTRUCTIONS", 1000)
    single_file(trial).write_bytes(pickle.dumps({"worker": b"]" * 2000}))
    with pytest.raises(CheckpointError, match=r"instructions is over the limit"):
        Policy.from_checkpoint(trial, **SPACES)


@pytest.mark.parametrize("folder", shared_files("public/early/*"))
def test_public_early_checkpoints_act_within_their_spaces(folder):
    policy = Policy.from_checkpoint(folder)
    assert policy.action_space.contains(policy.predict([policy.observation_space.sample()])["action"][0])
