"""`logp` and `q_logged`: what the policy makes of an action that is given to it."""

from pathlib import Path

import numpy as np
import pytest
import torch
from recipes import BUILT_IN
from torch.distributions import Normal
from torch.special import log_ndtr

from rl_preproc import InputError, Policy, PolicyPreprocessor
from rl_preproc.graph.distributions import log_normal_cdf
from rl_preproc.runtime.onnx_runner import OnnxRunner

DATA = Path(__file__).parent / "data"
OBS = np.random.default_rng(0).uniform(-3, 3, (40, 4)).astype(np.float32)


def normal_of(policy):
    mean, log_std = torch.tensor(policy.predict(OBS, "dist_inputs")["dist_inputs"]).double().chunk(2, 1)
    return Normal(mean, log_std.exp())


def each_row(action):
    return np.tile(action, (len(OBS), 1))


def test_the_log_of_a_tails_mass_is_accurate_however_far_out():
    z = torch.cat([torch.linspace(-10, 10, 4001), -torch.logspace(1, 15, 50), torch.logspace(1, 15, 50)])
    np.testing.assert_allclose(log_normal_cdf(z), log_ndtr(z.double()), rtol=1e-6, atol=3e-6)


@pytest.mark.parametrize("name", ["box", "clipped", "float16_clipped", "old_ppo"])
def test_an_action_on_a_bound_scores_the_mass_beyond_it(case, name):
    policy = Policy.from_checkpoint(case(name).path)
    normal, low, high = normal_of(policy), policy.action_space.low, policy.action_space.high
    raw_low, raw_high = (torch.tensor(x).double() for x in ((low, high) if "clipped" in name else ([-1, -1], [1, 1])))
    below, above = log_ndtr((raw_low - normal.mean) / normal.stddev), log_ndtr((normal.mean - raw_high) / normal.stddev)
    middle = normal.log_prob((raw_low + raw_high) / 2)
    for action, expected in [
        ([low[0], high[1]], below[:, 0] + above[:, 1]),
        ([high[0], (low[1] + high[1]) / 2], above[:, 0] + middle[:, 1]),
    ]:
        found = policy.predict(OBS, "logp", action=each_row(action))["logp"]
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)
    assert isinstance(policy.program("logp").runner, OnnxRunner)


@pytest.mark.parametrize("name", ["box", "clipped"])
def test_a_raw_action_beyond_a_bound_keeps_its_density(case, name):
    policy, raw = Policy.from_checkpoint(case(name).path), each_row(np.float32([3.5, -1.25]))
    pre = PolicyPreprocessor(policy, outputs="logp", action_column="a", raw_actions=True)
    found = pre.transform_batch({"obs": OBS, "a": raw})["policy_logp"]
    np.testing.assert_allclose(found, normal_of(policy).log_prob(torch.tensor(raw)).sum(1), rtol=1e-4)


def test_tanh_has_mass_on_a_bound_only_where_clipping_cuts_into_it(case):
    policy = Policy.from_checkpoint(case("sac").path)
    found = policy.predict(OBS, ["logp", "dist_inputs"], action=each_row(policy.action_space.high))
    theirs = policy.module.get_inference_action_dist_cls().from_logits(torch.tensor(found["dist_inputs"]))
    np.testing.assert_allclose(found["logp"], theirs.logp(torch.ones(len(OBS), 2)), rtol=1e-2, atol=1e-2)

    policy = Policy.from_checkpoint(case("sac_clipped").path)
    normal = normal_of(policy)
    expected = log_ndtr((normal.mean - np.arctanh(0.25)) / normal.stddev.clamp(np.exp(-5), np.exp(2)))
    np.testing.assert_allclose(policy.predict(OBS, "logp", action=each_row(0.25))["logp"], expected[:, 0], 1e-4, 1e-4)


@pytest.mark.parametrize("name", ["dqn", "dqn_atoms", "dqn_lstm", "sac_discrete", "old_dqn", "old_soft_q"])
def test_a_discrete_actions_q_is_its_entry_of_q_values(case, name):
    policy, action = Policy.from_checkpoint(case(name).path), np.arange(len(OBS)) % 3
    memory = {"state": None} if policy.has_memory else {}
    q_values = policy.predict(OBS, "q_values", **memory)["q_values"]
    found = policy.predict(OBS, "q_logged", action=action, **memory)["q_logged"]
    np.testing.assert_allclose(found, q_values[np.arange(len(OBS)), action], atol=1e-5)


@pytest.mark.parametrize("name", [name for name in ("sac", "cql", "iql", "tqc") if name in BUILT_IN])
def test_a_box_actions_q_is_that_of_rllibs_critic(case, name):
    policy, raw = Policy.from_checkpoint(case(name).path), OBS[:, :2] / 3
    low, high = policy.action_space.low, policy.action_space.high
    expected = policy.module.compute_q_values({"obs": torch.tensor(OBS), "actions": torch.tensor(raw)})
    pre = PolicyPreprocessor(policy, outputs="q_logged", action_column="a")
    found = pre.transform_batch({"obs": OBS, "a": low + (raw + 1) / 2 * (high - low)})["policy_q_logged"]
    np.testing.assert_allclose(found, expected, atol=1e-4)
    assert isinstance(policy.program("q_logged").runner, OnnxRunner)


def test_ddpgs_q_for_its_own_action_is_its_q_value():
    policy = Policy.from_checkpoint(DATA / "ray28_ddpg_mountaincar/checkpoint")
    own = policy.predict(OBS[:, :2] / 10, ["action", "q_values"])
    same, other = (policy.predict(OBS[:, :2] / 10, "q_logged", action=x) for x in (own["action"], each_row(0.9)))
    np.testing.assert_allclose(same["q_logged"], own["q_values"][:, 0], atol=1e-5)
    assert not np.allclose(other["q_logged"], same["q_logged"])


def test_q_logged_asks_for_the_action(case):
    with pytest.raises(InputError, match=r"'q_logged'.*pass action"):
        Policy.from_checkpoint(case("dqn").path).predict(OBS, "q_logged")
    with pytest.raises(InputError, match=r"'q_logged'.*action_column"):
        PolicyPreprocessor(case("dqn").path, outputs="q_logged").transform_batch({"obs": OBS})


@pytest.mark.parametrize("name", ["user_action", "shifted_choice"])
def test_an_env_action_that_does_not_tell_the_networks_is_not_scored(case, name):
    assert not {"logp", "q_logged"} & set(Policy.from_checkpoint(case(name).path, trust_code=True).available_outputs)
