"""The plans for a policy on "cuda", on declared GPUs. A CPU runner stands in for the device."""

import functools

import pyarrow.parquet as pq
import pytest
import ray
from ray.data.preprocessors import Chain
from spies import STEPS, episode_table, spied
from toy_envs import SpaceEnv

from rl_preproc import Policy, PolicyPreprocessor, evaluate, generate_features, rollouts

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("gpus")]


@pytest.fixture
def four_gpus(start_ray):
    start_ray(4, num_gpus=4)


def as_if_on_a_gpu(path, folder, **options):
    policy = Policy.from_checkpoint(path)
    pre = spied(PolicyPreprocessor(policy, **options), folder, pause=0.05)
    policy.device = "cuda"
    return pre


def gpus_by_worker(folder):
    files = list(folder.glob("gpu-*"))
    found = [set(file.read_text().split()) for file in files]
    for file in files:
        file.unlink()
    return found


def test_every_job_spreads_over_the_gpus_and_each_worker_keeps_its_own(case, four_gpus, tmp_path, monkeypatch):
    monkeypatch.setattr("rl_preproc.tables.stage.Stage.task_rows", 10)
    table, pre = episode_table([2] * 400), as_if_on_a_gpu(case("ppo").path, tmp_path)
    pq.write_table(table, tmp_path / "in.parquet", row_group_size=10)
    monkeypatch.setattr("rl_preproc.tables.stage.Stage.task_rows", 13)
    recurrent = as_if_on_a_gpu(case("lstm").path, tmp_path, **STEPS)
    object.__setattr__(recurrent.stage.programs[None], "episode_runner", None)
    for job in (
        lambda: pre.read(tmp_path / "in.parquet").count(),
        lambda: recurrent.transform(ray.data.from_arrow(table)).count(),
        lambda: generate_features(pre.policy, tmp_path / "in.parquet", tmp_path / "out").rows,
    ):
        assert job() == len(table)
        workers = gpus_by_worker(tmp_path)
        assert all(len(gpus) == 1 for gpus in workers) and len(set.union(*workers)) > 1


def test_two_policies_in_a_chain_and_episodes_get_their_gpus(case, four_gpus, tmp_path):
    first, second = (as_if_on_a_gpu(case("ppo").path, tmp_path, prefix=prefix) for prefix in "ab")
    assert Chain(first, second).transform(ray.data.from_arrow(episode_table([9]))).count() == 9
    env = functools.partial(SpaceEnv, {"obs": first.policy.observation_space, "action": first.policy.action_space})
    assert rollouts(first.policy, env, 1).count() == evaluate(first.policy, env, 1, workers=1).lengths.sum()
    assert all(len(gpus) == 1 for gpus in gpus_by_worker(tmp_path))
