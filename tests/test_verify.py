"""`verify` agrees with RLlib's runner where we are right, and says so where we are not."""

import json
import pickle
import shutil
from dataclasses import replace
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import recipes
import torch
import toy_envs
from commands import command
from gymnasium.spaces import Box
from ray import cloudpickle
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
from rllib_oracle import record, shared_files

from rl_preproc import InputError, Policy, UnsupportedError, UntrustedCodeError, verify
from rl_preproc.policy.loading import LoadOptions

SECRET = "hunter2"


def check(source, env=None, **options):
    return verify(source, env, trust_code=True, **{"episodes": 2} | options)


def wrong_outputs(report):
    return {name for name, one in report.differences.items() if one.wrong_rows}


def edited(case, tmp_path, file, change):
    """A copy of the checkpoint in which `change` has edited one pickle in place."""
    folder = shutil.copytree(case.path, tmp_path / "edited")
    content = pickle.loads((folder / file).read_bytes())
    change(content)
    (folder / file).write_bytes(cloudpickle.dumps(content))
    return folder


def configured(case, tmp_path, **settings):
    if (Path(case.path) / "policies").exists():
        return edited(case, tmp_path, "algorithm_state.pkl", lambda saved: saved["config"].update(settings))
    return edited(
        case, tmp_path, "class_and_ctor_args.pkl", lambda saved: saved["ctor_args_and_kwargs"][0][0].update(settings)
    )


@pytest.fixture
def misread(monkeypatch):
    """Puts a fault in what our reader returns, which RLlib's side must not share."""
    read = LoadOptions.read_policy
    return lambda fault: monkeypatch.setattr(LoadOptions, "read_policy", lambda *args: fault(read(*args)))


@pytest.mark.parametrize(
    ("name", "outputs"),
    [
        ("nested", "dist_inputs value"),
        ("lstm_previous", "dist_inputs value"),
        ("dqn", "q_values"),
        ("bc", "dist_inputs"),
        ("team", "dist_inputs value"),
        ("team_lstm", "dist_inputs value"),
        ("user_masking", "dist_inputs value"),
        ("old_ppo", "dist_inputs value"),
        ("old_lstm", "dist_inputs value"),
    ],
)
def test_every_step_that_the_env_saw_is_compared_and_matches(case, name, outputs):
    path = case(name).path
    toy_envs.LOG.clear()
    report = check(path)
    assert report and report.ok, str(report)
    assert list(report.differences) == ["action", *outputs.split()] and not report.not_compared
    seen = sorted({row["episode_id"] for row in toy_envs.LOG})[:2]
    assert report.rows == sum(row["episode_id"] in seen for row in toy_envs.LOG)


def test_the_old_stack_plays_with_several_agents(tmp_path):
    config = recipes.old(observation_filter="MeanStdFilter")().environment(toy_envs.TeamEnv)
    env = toy_envs.TeamEnv()
    policies = {a.split("_")[0]: (None, env.observation_spaces[a], env.action_spaces[a], {}) for a in env.agents}
    config.multi_agent(policies=policies, policy_mapping_fn=lambda agent, *_, **__: agent.split("_")[0])
    report = check(record(config, tmp_path).path, max_steps=4)
    assert report and report.rows == 2 * (4 + 4 + 3), str(report)


class TakingTurns(toy_envs.TeamEnv):
    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._observe(self.agents[:1]), {}

    def step(self, actions):
        self.t += 1
        obs = self._observe([self.agents[self.t % 3]])
        return obs, dict.fromkeys(obs, 1.0), {"__all__": False}, {"__all__": False}, {}


def test_agents_that_take_turns_keep_their_own_memory_and_can_be_cut(case):
    report = check(case("team_lstm").path, TakingTurns, max_steps=10)
    assert report and report.rows == 20, str(report)


def nudge_a_weight(policy):
    name = next(name for name in policy.weights if name.startswith(("pi.", "_logits.")) and name.endswith("bias"))
    return replace(policy, weights={**policy.weights, name: policy.weights[name] + np.float32(0.002)})


@pytest.mark.parametrize("name", ["filtered", "old_ppo"])
@pytest.mark.parametrize(
    ("fault", "wrong"),
    [
        (nudge_a_weight, {"action", "dist_inputs"}),
        (lambda policy: replace(policy, observation_steps=[]), {"action", "dist_inputs", "value"}),
        (lambda policy: replace(policy, unsquash=False), {"action"}),
    ],
    ids=["weight", "filter", "scaling"],
)
def test_a_fault_on_our_side_is_caught(case, misread, name, fault, wrong):
    misread(fault)
    report = check(case(name).path)
    assert not report and not report.ok
    assert wrong_outputs(report) == wrong


def test_the_command_says_where_a_mismatch_is_and_exits_1(case, misread):
    path = case("team").path
    assert json.loads(command("verify", path, "--trust-code", "--episodes", 1, "--json").stdout)["ok"] is True
    misread(lambda policy: nudge_a_weight(policy) if policy.agent_id == "scout_1" else policy)
    printed = command("verify", path, "--trust-code", "--episodes", 1, code=1).stdout
    assert "MISMATCH" in printed and "0.002 at episode 0, step" in printed and "agent 'scout_1'" in printed
    assert check(path, agent_id="scout_0") and not check(path, module_id="scout")


class Doubles(SingleAgentEnvRunner):
    def _try_env_step(self, actions):
        return super()._try_env_step(2 * actions)


def test_the_claim_that_a_runner_changes_nothing_is_checked(case, tmp_path):
    path = configured(case("box"), tmp_path, env_runner_cls=Doubles)
    assert wrong_outputs(check(path, classes={"Doubles": SingleAgentEnvRunner})) == {"action"}


@pytest.mark.parametrize("name", ["filtered", "old_ppo"])
def test_remote_runners_gpus_and_exploration_are_left_behind(case, tmp_path, name):
    cluster = {"num_env_runners": 64, "num_envs_per_env_runner": 8, "num_learners": 4, "num_gpus": 2}
    settings = {"num_gpus_per_env_runner": 1, "explore": True, "output": str(tmp_path / "written")}
    path = configured(case(name), tmp_path, **cluster, **settings)
    random_state = torch.get_rng_state()
    assert check(path)
    assert not (tmp_path / "written").exists() and torch.get_rng_state().equal(random_state)


def test_a_seed_repeats_and_an_endless_episode_is_cut(case):
    class Endless(gym.Wrapper):
        def step(self, action):
            return self.env.step(action)[0], 0.0, False, False, {}

    def endless():
        return Endless(toy_envs.SpaceEnv({"obs": recipes.VECTOR, "action": recipes.LEVERS}))

    first, again, other = (check(case("box").path, endless, max_steps=20, seed=seed) for seed in (3, 3, 9))
    assert first.rows == 40 and first == again != other
    assert check(case("old_ppo").path, endless, max_steps=20).rows == 40


def test_a_tune_run_and_a_modules_folder_lead_to_their_checkpoint(case, tmp_path):
    shutil.copytree(case("cartpole").path, tmp_path / "a/checkpoint_0")
    (tmp_path / "a/result.json").write_text('{"training_iteration": 0, "episode_reward_mean": 9}\n')
    assert check(tmp_path, "CartPole-v1")
    assert check(Path(case("team").path, "learner_group/learner/rl_module/carrier")).rows == 6


def test_it_needs_trust_and_an_algorithms_checkpoint(case, tmp_path):
    path = case("ppo").path
    with pytest.raises(UntrustedCodeError, match="trust_code=True"):
        verify(path)
    Policy.from_checkpoint(path).save(tmp_path / "saved")
    with pytest.raises(UnsupportedError, match="a policy that rl_preproc saved"):
        check(tmp_path / "saved")
    shutil.copytree(Path(path, "learner_group/learner/rl_module/default_policy"), tmp_path / "lone")
    with pytest.raises(UnsupportedError, match=r"installed Ray .* cannot load .* whole algorithm's folder"):
        check(tmp_path / "lone")
    with pytest.raises(InputError, match="episodes is 0"):
        check(path, episodes=0)


def test_weights_that_rllib_would_leave_random_are_no_mismatch(case, tmp_path):
    path = configured(case("ppo"), tmp_path, _model_config={"fcnet_hiddens": [16, 16, 16]})
    with pytest.raises(UnsupportedError, match=r"installed Ray .* cannot load this checkpoint .* no weights for"):
        check(path)


class Locked(toy_envs.SpaceEnv):
    def __init__(self, config):
        raise ConnectionError(f"refused {config['password']}")


class LockedLater(toy_envs.SpaceEnv):
    def step(self, action):
        raise ConnectionError(f"refused {SECRET}")


@pytest.mark.parametrize("env", [Locked, LockedLater, "CartPole-v1", "Nowhere-v0"])
def test_an_env_that_fails_is_named_without_its_configs_values(case, tmp_path, env, capfd, caplog):
    settings = {"obs": recipes.VECTOR, "action": recipes.CHOICE, "password": SECRET}
    with pytest.raises(InputError, match=r"(cannot make the env|the env failed).*--env") as caught:
        check(configured(case("ppo"), tmp_path, env=env, env_config=settings))
    assert SECRET not in str(caught.value) + "".join(capfd.readouterr()) + caplog.text
    assert caught.value.__cause__ is None and caught.value.__context__ is None


@pytest.mark.parametrize("spaces", [{"obs": Box(-1, 1, (5,))}, {"action": Box(-9, 9, (2,))}])
def test_another_env_is_not_taken_for_a_mismatch(case, spaces):
    with pytest.raises(InputError, match="but the policy was trained on"):
        check(case("box").path, lambda config: toy_envs.SpaceEnv({**config, **spaces}))


@pytest.mark.parametrize("folder", shared_files("checkpoints/ppo_meanstd_no_local") + shared_files("public/*/*ray248"))
def test_trained_checkpoints_match(folder):
    inner = folder / "checkpoint"
    assert check(inner if inner.exists() else folder, max_steps=30)


@pytest.mark.parametrize("folder", shared_files("checkpoints/ray28_*"))
def test_a_checkpoint_that_ray_has_outgrown_is_said_to_be_so(folder):
    printed = command("verify", folder / "checkpoint", "--trust-code", code=1).stderr
    assert "cannot load this checkpoint from Ray 2.8.1" in printed
