import functools
import json
import sys
import threading

import gymnasium as gym
import numpy as np
import pytest
import ray
import recipes
import spies
from click.testing import CliRunner
from commands import command_process, run
from PIL import Image
from rllib_oracle import LOGGED, assert_matches
from toy_envs import SpaceEnv, TeamEnv

from rl_preproc import InputError, Policy, PolicyPreprocessor, evaluate, plot_returns, record_gif, rollouts
from rl_preproc.cli import main


def env_of(name):
    config = recipes.RECIPES[name]()
    return functools.partial(config.env, config.env_config)


@pytest.mark.parametrize("name", ["filtered", "nested", "lstm", "lstm_previous", "frames", "team", "team_lstm"])
def test_returns_equal_those_of_rllibs_runner_on_the_same_seeds(live_case, name):
    found = live_case(name)
    runner, expected = found.runner, []
    for seed in range(40, 46):
        runner._seed, runner._needs_initial_reset = seed, True
        (episode,) = runner.sample(num_episodes=1, explore=False)
        expected.append((episode.get_return(), len(episode)))
    report = evaluate(found.path, env_of(name), episodes=6, seed=40, workers=0)
    np.testing.assert_allclose(np.c_[report.returns, report.lengths], expected, atol=1e-4)


@pytest.mark.parametrize("name", ["old_lstm", "team", "user_history"])
def test_the_result_is_the_same_on_any_number_of_workers_even_killed_ones(case, ray2, tmp_path, name):
    driver = ray.get_runtime_context().get_worker_id()

    def steps(episode):
        if ray.get_runtime_context().get_worker_id() != driver:
            spies.die(tmp_path, 1)
        return len(episode.actions) or len(episode.agents["scout_0"].actions)

    here, there = (evaluate(case(name).path, env_of(name), 70, 5, n, [steps], trust_code=True) for n in (0, 2))
    assert (tmp_path / "killed-0").exists()
    assert here.returns.tolist() == there.returns.tolist() and len(set(here.returns)) > 60
    assert here.metrics["steps"].tolist() == there.metrics["steps"].tolist() == here.lengths.tolist()


def test_episode_i_has_seed_plus_i_and_the_report_sums_up(case):
    policy, env = Policy.from_checkpoint(case("ppo").path), env_of("ppo")
    report = evaluate(
        policy, env, 300, workers=0, metrics={"last": lambda one: one.infos[-1]["t"], "no": lambda _: None}
    )
    np.testing.assert_array_equal(evaluate(policy, env, 3, seed=200, workers=0).returns, report.returns[200:203])
    summary = json.loads(report.to_json())["summary"]
    assert summary["last"] == summary["length"] and summary["no"]["mean"] is None
    assert summary["return"]["iqm"] == pytest.approx(np.sort(report.returns)[75:225].mean())
    low, high = summary["return"]["mean_interval"]
    assert high - low == pytest.approx(2 * 1.96 * report.returns.std() / 300**0.5, rel=0.1)
    assert f"{report.returns.mean():.5g}" in str(report)
    assert "1 episodes" in str(evaluate(policy, env, 1, workers=0))


def test_no_mean_hides_the_episodes_that_it_lacks(case):
    class Faulty(SpaceEnv):
        def step(self, action):
            obs, reward, *rest = super().step(action)
            return obs, np.nan if self.t == 10 else reward, *rest

    metrics = {"short": lambda one: one.length if one.length < 10 else None}
    report = evaluate(case("ppo").path, lambda: Faulty(env_of("ppo").args[0]), 20, workers=0, metrics=metrics)
    long = (report.lengths >= 10).sum()
    assert 0 < long < 20 and report.summary["return"]["mean"] is None
    assert report.summary["short"]["mean"] == report.lengths[report.lengths < 10].mean()
    assert f"short has no value in {long} episodes" in str(report) and "return is NaN" in str(report)


def test_an_env_that_never_ends_is_cut(case):
    class Endless(SpaceEnv):
        def step(self, action):
            return self.obs, 1.0, False, False, {}

    report = evaluate(case("ppo").path, lambda: Endless(env_of("ppo").args[0]), 2, workers=0, max_steps=50)
    assert report.lengths.tolist() == [50, 50] and "2 episodes were cut at max_steps=50" in str(report)


@pytest.mark.parametrize(
    ("name", "env", "message"),
    [
        ("ppo", "CartPole-v1", r"action space Discrete\(2\)"),
        ("ppo", "Pendulum-v1", "observation space"),
        ("box", lambda: SpaceEnv({"obs": recipes.VECTOR, "action": gym.spaces.Box(-1, 1, (2,))}), "action space"),
        ("ppo", "Nope-v0", "cannot make the env"),
        ("ppo", None, "pass env"),
        ("ppo", SpaceEnv, r"lambda: MyEnv\(config\)"),
        ("ppo", TeamEnv, "agent 'carrier'"),
    ],
)
def test_an_env_that_does_not_fit_is_refused(case, name, env, message):
    with pytest.raises(InputError, match=message):
        evaluate(case(name).path, env, 1, workers=0)


@pytest.mark.parametrize("name", ["lstm_previous", "nested", "team"])
def test_rollouts_go_straight_into_the_preprocessor(case, ray2, name):
    table = rollouts(case(name).path, env_of(name), 6, seed=2).take_batch(9999, batch_format="pyarrow")
    agents = {"agent_column": "agent_id"} if name == "team" else {}
    assert_matches(PolicyPreprocessor(case(name).path, **LOGGED, **agents).transform_batch(table))
    returns = np.bincount(table["episode_id"], table["reward"])
    np.testing.assert_allclose(returns, evaluate(case(name).path, env_of(name), 6, seed=2, workers=0).returns)


def test_pictures_show_the_report_and_the_episode(case, tmp_path):
    report = evaluate(case("cartpole").path, episodes=30, workers=0)
    (axes,) = plot_returns(report, tmp_path / "returns.png").axes
    assert sum(bar.get_height() for bar in axes.containers[0]) == 30
    assert Image.open(tmp_path / "returns.png").size == (960, 600)
    record_gif(case("cartpole").path, None, tmp_path / "episode.gif")
    assert report.lengths[0] / 2 < Image.open(tmp_path / "episode.gif").n_frames <= report.lengths[0] + 1


@pytest.mark.slow
def test_the_commands_evaluate_inspect_and_export(case, tmp_path):
    def invoke(*arguments):
        return CliRunner().invoke(main, list(map(str, arguments)))

    path = case("cartpole").path
    printed = json.loads(
        command_process("evaluate", path, "--episodes", 5, "--seed", 3, "--workers", 2, "--json").stdout
    )
    assert printed["returns"] == evaluate(path, "CartPole-v1", 5, 3, workers=0).returns.tolist()
    found = json.loads(invoke("inspect", case("lstm_previous").path, "--json").stdout)
    assert (found["algorithm"], found["ray_version"], found["needs_trust"]) == ("PPO", ray.__version__, False)
    assert found["modules"][0]["observation_steps"] == ["PrevActionsPrevRewards", "FlattenObservations"]
    assert found["modules"][0]["columns"] == ["obs_column", *LOGGED]
    assert "scout_0, scout_1" in invoke("inspect", case("team").path).stdout
    assert "Inputs:  obs\nOutputs: action" in invoke("export", path, tmp_path / "policy.onnx").stdout
    failed = invoke("export", tmp_path / "nowhere", tmp_path / "policy.onnx")
    assert failed.exit_code == 1 and "does not exist" in failed.stderr


def test_help_loads_nothing_heavy():
    program = "import sys, rl_preproc.cli; print({'numpy', 'ray', 'pyarrow'} & set(sys.modules))"
    assert run(sys.executable, "-c", program).stdout == "set()\n"
    assert "--episode-column" in command_process("features", "--help").stdout


def test_an_episode_keeps_what_the_env_later_overwrites(case):
    class Thrifty(SpaceEnv):
        def __init__(self):
            super().__init__(env_of("box").args[0])
            self.info = {"nested": {"t": np.zeros(1)}, "lock": threading.Lock()}

        def step(self, action):
            result = super().step(action)
            action[:] = 99
            self.info["nested"]["t"][:] = self.t
            return *result[:-1], self.info

    metrics = {"first": lambda one: one.infos[0]["nested"]["t"][0], "action": lambda one: np.max(one.actions)}
    report = evaluate(case("box").path, Thrifty, 3, workers=0, metrics=metrics)
    assert report.metrics["first"].tolist() == [1] * 3 and report.metrics["action"].max() <= 3
