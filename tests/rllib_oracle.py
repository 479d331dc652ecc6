"""Save a checkpoint with RLlib, and note what RLlib's own runner does with it."""

import contextlib
import copy
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pytest
import torch
import toy_envs
import tree

from rl_preproc.spaces import categories, leaves

SHARED = (Path(__file__).parents[2] / "shared").resolve()
LOGGED = {"episode_column": "episode_id", "step_column": "t", "action_column": "action", "reward_column": "reward"}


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
        columns = (_new_stack if new else _old_stack)(algo, runner, folder / "checkpoint")
    finally:
        algo.stop()
    rows = [{key: _cell(value) for key, value in row.items()} for row in toy_envs.LOG]
    for row in rows if config.is_multi_agent else ():
        row["action"] = np.ravel(row["action"]).astype(float).tolist()
    golden = pa.Table.from_pylist(rows)
    for name, values in columns.items() if rows else ():
        golden = golden.append_column(name, pa.array(values))
    return Case(str(folder / "checkpoint"), golden, runner)


def _new_stack(algo, runner, path):
    learner = algo.learner_group._learner.module
    for key in learner.keys():  # noqa: SIM118
        learner[key].set_state(_shaken(learner[key].get_state()))
        acting = runner.module[key] if algo.config.is_multi_agent else runner.module
        acting.set_state(learner[key].get_state())
    runner.sample(num_episodes=6, explore=False)
    for connector in runner._env_to_module.connectors:
        connector._update_stats = False
    algo.save_to_path(path)

    columns = {}
    if not algo.config.is_multi_agent:
        module, forward = learner["default_policy"], runner.module.forward_inference

        def noted(batch):
            result = forward(copy.deepcopy(batch))
            found = {key: result[key] for key in ("action_dist_inputs",) if key in result}
            if hasattr(module, "compute_values") and type(algo).__name__ != "BC":
                found["value"] = module.compute_values(batch)
            if type(algo).__name__ == "DQN":
                found["q_values"] = module.compute_q_values(batch)["qf_preds"]
            for key, x in found.items():
                columns.setdefault(key, []).append(x.item() if key == "value" else x.flatten().tolist())
            return result

        runner.module.forward_inference = noted
    toy_envs.LOG.clear()
    with torch.no_grad():
        for _ in range(8):
            runner.sample(num_episodes=1, explore=False)
    vars(runner.module).pop("forward_inference", None)
    return columns


def _old_stack(algo, runner, path):
    policy = algo.get_policy()
    policy.set_weights(_shaken(policy.get_weights()))
    for _ in range(3):
        runner.sample()
    policy.agent_connectors.in_eval()
    runner.sample()  # The runner has already filtered this episode's first observation.
    algo.save(str(path))
    # It has also sent that episode's first action, and will have begun another when it stops.
    del toy_envs.LOG[:-1]
    batches = []
    while len(toy_envs.LOG) < 60:
        batches.append(runner.sample()["default_policy"])
    toy_envs.LOG.pop()
    names = {"action_dist_inputs": "action_dist_inputs", "vf_preds": "value"}
    batch = tree.map_structure(lambda *x: np.concatenate(x), *({k: b[k] for k in names if k in b} for b in batches))
    return {names[key]: values.tolist() for key, values in batch.items()}


def numbers(column):
    """All numbers of each row, in one list a row, however the column nests them."""
    rows = column.to_pylist() if hasattr(column, "to_pylist") else column
    return [np.concatenate([np.ravel(part) for part in tree.flatten(row)]).astype(float) for row in rows]


def golden_outputs(golden):
    """The outputs that a golden table can check, with the column that holds each."""
    names = {"action": "action", "dist_inputs": "action_dist_inputs", "value": "value", "q_values": "q_values"}
    return {output: column for output, column in names.items() if column in golden.column_names}


def is_tie(found, expected, logits, action_space):
    """Whether two actions differ only in discrete parts, where one took the best logit and the other its equal."""
    at = logit_at = 0
    for leaf in leaves(action_space, "action"):
        choices = categories(leaf.space)
        if choices is None:
            size = int(np.prod(leaf.space.shape))
            if not np.allclose(found[at : at + size], expected[at : at + size], 1e-5, 1e-4):
                return False
            at, logit_at = at + size, logit_at + 2 * size
            continue
        for count in choices:
            part = logits[logit_at : logit_at + count]
            taken = {found[at], expected[at]}
            top_two = np.argsort(part)[-2:]
            if len(taken) > 1 and not (taken == set(top_two) and np.ptp(part[top_two]) < 1e-4):
                return False
            at, logit_at = at + 1, logit_at + count
    return True


def assert_matches(table, action_space=None):
    """Every policy_ column equals the golden column beside it. Given the space, rounding may break a tie either way."""
    for output, column in golden_outputs(table).items():
        found, expected = numbers(table[f"policy_{output}"]), numbers(table[column])
        assert [x.shape for x in found] == [x.shape for x in expected]
        wrong = [i for i, (a, b) in enumerate(zip(found, expected)) if not np.allclose(a, b, 1e-5, 1e-4)]
        if output == "action" and action_space is not None and "action_dist_inputs" in table.column_names:
            logits = numbers(table["action_dist_inputs"])
            wrong = [i for i in wrong if not is_tie(found[i], expected[i], logits[i], action_space)]
        assert not wrong, f"{output} differs in {len(wrong)} rows: {found[wrong[0]]} against {expected[wrong[0]]}"
