"""Save a checkpoint with RLlib, and note what RLlib's own runner does with it, as `verify` would."""

import contextlib
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pytest
import torch
import toy_envs

from rl_preproc.verification import recording
from rl_preproc.verification.comparison import numbers, tied_rows, wrong_rows

SHARED = (Path(__file__).parents[2] / "shared").resolve()
LOGGED = {"episode_column": "episode_id", "step_column": "t", "action_column": "action", "reward_column": "reward"}
COLUMNS = {"action": "action", "dist_inputs": "action_dist_inputs", "value": "value", "q_values": "q_values"}


@dataclass
class Case:
    path: str
    golden: pa.Table
    runner: object = None  # Only from the fixture `live_case`.


def shared_files(pattern):
    """Parameters for the reference files that match, or one that is skipped where there are none."""
    absent = pytest.param(None, id="absent", marks=pytest.mark.skip(reason=f"needs {SHARED / pattern}"))
    return [pytest.param(path, id=path.name) for path in sorted(SHARED.glob(pattern))] or [absent]


def _shaken(weights):
    """Random weights that are large enough for every output to depend on its input."""
    rng = np.random.default_rng(0)
    fixed = ("log_std_clip", "target_entropy")
    return {
        name: x
        if any(part in name for part in fixed)
        else rng.normal(0, 1.5 / np.sqrt(max(x[:1].size, 9)), x.shape).astype("f")
        for name, x in weights.items()
    }


def _cell(value):
    if isinstance(value, dict | tuple):
        return {str(key): _cell(part) for key, part in (value.items() if isinstance(value, dict) else enumerate(value))}
    return np.asarray(value).tolist()


@contextlib.contextmanager
def _in_this_process():
    """RLlib starts Ray only to share its config with remote runners and to open offline data. Neither is used."""
    deterministic = torch.are_deterministic_algorithms_enabled(), torch.backends.cudnn.deterministic
    try:
        with mock.patch("ray.put"), mock.patch("ray.data.read_parquet"):
            yield
    finally:  # RLlib's seeding turns these on for the whole process.
        torch.use_deterministic_algorithms(deterministic[0])
        torch.backends.cudnn.deterministic = deterministic[1]


@_in_this_process()
def record(config, folder):
    toy_envs.restart()
    config.debugging(log_sys_usage=False)  # Stopping its thread takes longer than all the rest.
    offline = type(config).__name__ in ("BCConfig", "MARWILConfig", "CQLConfig", "IQLConfig")
    if offline:
        env = config.env(config.env_config)
        config.environment(observation_space=env.observation_space, action_space=env.action_space)
        config.offline_data(input_=str(folder / "unused.parquet"), dataset_num_iters_per_learner=1)
        config.evaluation(evaluation_interval=1)
    algo = config.build_algo()
    runner = algo.eval_env_runner if offline else algo.env_runner
    try:
        new = config.enable_rl_module_and_learner
        steps = (_new_stack if new else _old_stack)(algo, runner, folder / "checkpoint")
    finally:
        algo.stop()
    golden = pa.Table.from_pylist([_row(step) for step in steps])
    return Case(str(folder / "checkpoint"), golden, runner)


def _row(step):
    row = {"obs": _cell(step.obs), "action": _cell(step.action), "reward": step.reward}
    if step.agent is not None:  # One column holds actions of several spaces.
        row = {"agent_id": step.agent, **row, "action": np.ravel(step.action).astype(float).tolist()}
    else:
        row |= {COLUMNS[name]: x.item() if name == "value" else x.tolist() for name, x in step.outputs.items()}
    return {"episode_id": step.episode, "t": step.t, **row}


def _new_stack(algo, runner, path):
    learner = algo.learner_group._learner.module
    for key in learner.keys():  # noqa: SIM118
        learner[key].set_state(_shaken(learner[key].get_state()))
        acting = runner.module[key] if algo.config.is_multi_agent else runner.module
        acting.set_state(learner[key].get_state())
    runner.sample(num_episodes=6, explore=False)
    recording.freeze_filters(runner)
    algo.save_to_path(path)
    return recording.record(runner, learner, episodes=8, seed=1)  # Left alone, it repeats one episode.


def _old_stack(algo, runner, path):
    for policy in runner.policy_map.values():
        policy.set_weights(_shaken(policy.get_weights()))
    for _ in range(3):
        runner.sample()
    recording.freeze_filters(runner)
    algo.save(str(path))
    return recording.record(runner, None, episodes=8)


def golden_outputs(golden):
    """The outputs that a golden table can check, with the column that holds each."""
    return {output: column for output, column in COLUMNS.items() if column in golden.column_names}


def assert_matches(table, action_space=None):
    """Every policy_ column equals the golden column beside it. Given the space, rounding may break a tie either way."""
    for output, column in golden_outputs(table).items():
        found, expected = numbers(table[f"policy_{output}"]), numbers(table[column])
        wrong = wrong_rows(found, expected)
        if output == "action" and action_space is not None and "action_dist_inputs" in table.column_names:
            tied = tied_rows(found, expected, numbers(table["action_dist_inputs"]), action_space)
            wrong = [row for row in wrong if row not in tied]
        assert not wrong, f"{output} differs in {len(wrong)} rows: {found[wrong[0]]} against {expected[wrong[0]]}"
