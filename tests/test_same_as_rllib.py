"""One contract for every policy: each interface gives what RLlib's own runner gave."""

import functools
import json
import pkgutil
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import ray
import recipes
import tree
from gymnasium.spaces import Dict, Tuple
from rllib_oracle import LOGGED, SHARED, Case, assert_matches, golden_outputs, numbers, shared_files

from rl_preproc import CheckpointError, Policy, PolicyPreprocessor
from rl_preproc.runtime.onnx_runner import OnnxRunner
from rl_preproc.spaces import unnest

DATA = Path(__file__).parent / "data"
STORED = {path.parent.name: path.parent for root in (SHARED / "checkpoints", SHARED / "cases", DATA)
          for path in sorted(root.glob("*/case.json")) if (path.parent / "golden.parquet").exists()}  # fmt: skip
UNMERGED = STORED.pop("ppo_meanstd_unmerged", None)
# Named here so that they show as skips where they are absent.
REFERENCE = [
    "appo_cartpole", "dqn_cartpole", "oldstack_ppo_lstm", "oldstack_ppo_lstm_prev", "oldstack_ppo_meanstd",
    "ppo_cartpole", "ppo_clip_actions", "ppo_custom_main", "ppo_custom_module", "ppo_dict_action", "ppo_dict_obs",
    "ppo_discrete_obs", "ppo_env_class", "ppo_framestack_cnn", "ppo_framestack_float", "ppo_lstm", "ppo_lstm_prev",
    "ppo_meanstd", "ppo_meanstd_no_local", "ppo_meanstd_remote", "ppo_multi_agent", "ppo_multidiscrete",
    "ppo_pendulum", "ppo_tuple_obs", "ray240_ppo_cartpole", "ray240_ppo_meanstd", "ray249_ppo_cartpole",
    "ray28_ddpg_mountaincar", "ray28_ppo_cartpole", "sac_pendulum", "tune_experiment",
    "custom_container", "float16_action", "oldstack_reward_sign", "ray113_tf_dqn_dueling", "ray113_tf_lstm_prev",
    "ray113_tf_ppo_cartpole", "ray113_tf_ppo_free_std", "ray113_torch_ppo_meanstd", "ray23_tf_vision",
    "ray28_attention", "ray28_custom_mask",
]  # fmt: skip
FROM_MAIN = ("ppo_custom_main", "custom_container")
KEPT = sorted({*STORED, *REFERENCE})
NAMES = [*recipes.BUILT_IN, *recipes.TEAMS, *recipes.USER_CODE, *KEPT]


def each_policy(names):
    """A policy's tests run one after the other on one pytest worker, so that it is loaded and compiled once."""
    return pytest.mark.parametrize("name", [pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in names])


@functools.lru_cache(maxsize=16)
def load_policy(name, path, agent):
    return Policy.from_checkpoint(path, agent_id=agent, **load_options(name))


def notes(name):
    return json.loads((STORED[name] / "case.json").read_text()) if name in STORED else {}


def load_options(name):
    classes = {saved: pkgutil.resolve_name(path) for saved, path in notes(name).get("classes", {}).items()}
    return {"trust_code": needs_trust(name), "classes": classes}


def needs_trust(name):
    return name in (*recipes.USER_CODE, *FROM_MAIN) or bool(notes(name).get("needs_code") or notes(name).get("classes"))


@pytest.fixture
def found(name, case, monkeypatch):
    if name in recipes.RECIPES:
        return case(name)
    if name not in STORED:
        pytest.skip("needs the reference checkpoints")
    if name in FROM_MAIN and sys.version_info[:2] != (3, 11):
        pytest.skip("holds the bytecode of Python 3.11")
    monkeypatch.syspath_prepend(STORED[name])
    folder = notes(name).get("experiment_dir") or notes(name).get("best_checkpoint", "checkpoint")
    return Case(str(STORED[name] / folder), pq.read_table(STORED[name] / "golden.parquet"))


def preprocessor(name, found):
    options = {"outputs": list(golden_outputs(found.golden)), **LOGGED}
    if "agent_id" in found.golden.column_names:
        return PolicyPreprocessor(found.path, agent_column="agent_id", **load_options(name), **options)
    return PolicyPreprocessor(load_policy(name, found.path, None), **options)


def shuffled(table):
    return table.take(np.random.default_rng(0).permutation(len(table)))


def as_batch(cell, space):
    """A table's cell as a batch of one."""
    if isinstance(space, Dict):
        return {key: as_batch(cell[key], part) for key, part in space.items()}
    if isinstance(space, Tuple):
        return tuple(as_batch(cell[str(i)], part) for i, part in enumerate(space))
    return np.array([cell], space.dtype).reshape(1, *space.shape)


def step_by_step(found, load, step):
    """The golden rows with what `step(policy, row, previous row, state)` makes of each."""
    policies, carried, rows = {}, {}, found.golden.to_pylist()
    for row in rows:
        agent = row.get("agent_id")
        policy = policies[agent] = policies.get(agent) or load(agent)
        before, state = carried.get((row["episode_id"], agent), (None, None))
        result, state = step(policy, row, before, state)
        carried[row["episode_id"], agent] = row, state
        row.update({f"policy_{name}": numbers([value])[0] for name, value in result.items()})
    return pa.Table.from_pylist(rows)


@each_policy(NAMES)
def test_transform_batch_keeps_rows_and_matches(name, found):
    table = shuffled(found.golden)
    pre = preprocessor(name, found)
    result = pre.transform_batch(table)
    assert result.select(table.column_names) == table
    assert_matches(result, getattr(pre.policy, "action_space", None))
    compiled = [isinstance(program.runner, OnnxRunner) for program in pre.broadcast.value.programs.values()]
    assert all(compiled) or needs_trust(name)


@each_policy(NAMES)
def test_predict_matches_step_by_step(name, found):
    def step(policy, row, before, state):
        logged = {"prev_reward": [before["reward"]]} if before and policy.has_memory else {}
        result = policy.predict(as_batch(row["obs"], policy.observation_space), outputs, state=state, **logged)
        return result, result.pop("state", None)

    outputs = list(golden_outputs(found.golden))
    assert_matches(step_by_step(found, lambda agent: load_policy(name, found.path, agent), step))


@pytest.mark.parametrize("name", ["nested", "lstm_previous", "old_lstm", "team_lstm", "user_history", *KEPT])
def test_transform_matches_on_rows_shuffled_over_blocks(name, found, ray2):
    table = shuffled(found.golden)
    ds = ray.data.from_arrow([table.take(rows) for rows in np.array_split(np.arange(len(table)), 4)])
    result = preprocessor(name, found).transform(ds).take_batch(10_000, batch_format="pyarrow")
    assert len(result) == len(table)
    assert_matches(result)


@each_policy(name for name in NAMES if not needs_trust(name))
def test_a_saved_and_then_exported_policy_matches_in_onnxruntime(name, found, tmp_path):
    def load(agent):
        original = load_policy(name, found.path, agent)
        original.save(tmp_path / f"{agent}")
        policy = Policy.from_checkpoint(tmp_path / f"{agent}")
        assert policy.fingerprint == original.fingerprint
        policy.export(tmp_path / f"{agent}.onnx", outputs)
        return policy.observation_space, onnxruntime.InferenceSession(tmp_path / f"{agent}.onnx")

    def step(exported, row, before, state):
        space, session = exported
        types = {"tensor(float)": np.float32, "tensor(double)": np.float64, "tensor(int64)": np.int64}
        given = unnest(space, "obs", as_batch(row["obs"], space)) | (state or {})
        given["prev_reward"] = np.float32([before["reward"] if before else 0])
        feed = {
            x.name: given[x.name] if x.name in given else np.zeros([1, *x.shape[1:]], types[x.type])
            for x in session.get_inputs()
        }
        result = dict(zip([x.name for x in session.get_outputs()], session.run(None, feed)))
        state = {key.replace("state_out", "state_in"): x for key, x in result.items()}
        return {name: [x for key, x in result.items() if key.split(".")[0] == name] for name in outputs}, state

    outputs = list(golden_outputs(found.golden))
    assert_matches(step_by_step(found, load, step))


@each_policy(NAMES)
def test_every_offered_output_has_a_row_for_each_row(name, found):
    agent = found.golden["agent_id"][0].as_py() if "agent_id" in found.golden.column_names else None
    policy = load_policy(name, found.path, agent)
    row = found.golden.slice(0, 1).to_pylist()[0]
    obs, action = as_batch(row["obs"], policy.observation_space), as_batch(row["action"], policy.action_space)
    scored = {"action": action} if {"logp", "q_logged"} & set(policy.available_outputs) else {}
    result = policy.predict(obs, policy.available_outputs, state=None, **scored)
    result.pop("state", None)
    assert list(result) == policy.available_outputs
    assert all(len(x) == 1 and np.isfinite(x).all() for x in tree.flatten(result))


@pytest.mark.skipif(not UNMERGED, reason="needs the reference checkpoints")
def test_a_filter_with_no_samples_is_refused_unless_accepted():
    with pytest.raises(CheckpointError, match="no samples"):
        Policy.from_checkpoint(UNMERGED / "checkpoint")
    golden = pq.read_table(UNMERGED / "golden.parquet")
    pre = PolicyPreprocessor(UNMERGED / "checkpoint", outputs=list(golden_outputs(golden)), accept_empty_filter=True)
    assert_matches(pre.transform_batch(golden))


@pytest.mark.parametrize("folder", shared_files("public/checkpoints/*"))
def test_public_checkpoints_act_within_their_spaces(folder):
    policy = Policy.from_checkpoint(folder)
    action = policy.predict(np.zeros((2, *policy.observation_space.shape)))["action"]
    assert policy.action_space.contains(action[0])
