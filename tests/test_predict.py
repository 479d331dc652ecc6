import dataclasses
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
import tree
from ray.rllib.utils.spaces.space_utils import normalize_action
from rllib_oracle import LOGGED, assert_matches
from scipy import stats

from rl_preproc import InputError, Policy, PolicyPreprocessor, UnsupportedError
from rl_preproc.runtime.onnx_runner import OnnxRunner
from rl_preproc.spaces import examples, nest


def rows_of(space, rows, seed=0):
    return nest(space, "x", examples(space, "x", rows, np.random.default_rng(seed)))


@pytest.mark.parametrize("name", ["ppo", "box", "nested", "discrete_obs", "sac", "free_log_std"])
def test_logp_and_entropy_are_those_of_rllibs_distribution(case, name):
    policy = Policy.from_checkpoint(case(name).path)
    action = rows_of(policy.action_space, 50)
    found = policy.predict(rows_of(policy.observation_space, 50), policy.available_outputs, action=action)
    theirs = policy.module.get_inference_action_dist_cls().from_logits(torch.tensor(found["dist_inputs"]))
    spaces = tree.map_structure_with_path(lambda path, _: _at(policy.action_space, path), action)
    raw = tree.map_structure(torch.tensor, normalize_action(action, spaces))
    np.testing.assert_allclose(found["logp"], theirs.logp(raw), rtol=1e-3, atol=1e-4)
    if name != "sac":
        np.testing.assert_allclose(found["entropy"], theirs.entropy(), atol=1e-4)


def _at(space, path):
    return _at(space[path[0]], path[1:]) if path else space


def test_embedding_and_processed_obs_are_what_the_module_sees(case):
    policy = Policy.from_checkpoint(case("filtered").path)
    found = policy.predict(rows_of(policy.observation_space, 9), ["processed_obs", "embedding", "dist_inputs"])
    seen = {"obs": torch.tensor(found["processed_obs"])}
    np.testing.assert_allclose(found["embedding"], policy.module.encoder(seen)["encoder_out"]["actor"], atol=1e-5)
    np.testing.assert_allclose(
        found["dist_inputs"], policy.module.forward_inference(seen)["action_dist_inputs"], atol=1e-5
    )


def test_samples_follow_the_distribution(case):
    table = {"obs": np.ones((20_000, 4)), "id": np.arange(20_000)}
    found = PolicyPreprocessor(case("ppo").path, outputs=["sampled_action", "probs"]).transform_batch(table)
    shares = np.bincount(found["policy_sampled_action"]) / 20_000
    np.testing.assert_allclose(shares, found["policy_probs"][0], atol=0.015)
    policy = Policy.from_checkpoint(case("box").path)
    policy = Policy(type(policy.description)(**{**vars(policy.description), "unsquash": False}))
    found = PolicyPreprocessor(policy, outputs=["sampled_action", "dist_inputs"]).transform_batch(table)
    mean, log_std = np.split(found["policy_dist_inputs"], 2, 1)
    normal = (found["policy_sampled_action"] - mean) / np.exp(log_std)
    assert stats.kstest(normal.ravel(), "norm").pvalue > 0.01
    assert abs(np.corrcoef(normal.T)[0, 1]) < 0.03


def test_a_list_is_rows_and_a_tuple_is_parts(case):
    policy = Policy.from_checkpoint(case("old_complex").path)
    parts = rows_of(policy.observation_space, 2)
    rows = [list(row) for row in zip(*parts)]
    assert policy.predict(rows, "value")["value"].tolist() == policy.predict(parts, "value")["value"].tolist()


def test_only_what_was_asked_for_is_compiled(case):
    policy = Policy.from_checkpoint(case("options").path)
    assert b"critic_encoder" not in policy.program("action").runner.model
    assert b"actor_encoder" not in policy.program("value").runner.model


def test_code_is_compiled_only_where_a_trace_is_faithful(case):
    runners = {
        name: Policy.from_checkpoint(case(name).path, trust_code=True).program("action").runner
        for name in ("user_module", "user_branching")
    }
    assert isinstance(runners["user_module"], OnnxRunner)
    assert not isinstance(runners["user_branching"], OnnxRunner)


@pytest.mark.parametrize("rows", [0, 1, 10_001])
def test_any_number_of_rows_works(case, rows):
    policy = Policy.from_checkpoint(case("nested").path)
    obs = rows_of(policy.observation_space, rows)
    found = policy.predict(obs, ["action", "value"])
    assert found["action"]["move"].shape == (rows, 2) and found["action"]["pick"][1].shape == (rows, 2)
    last = policy.predict(tree.map_structure(lambda x: x[-1:], obs), "value")
    np.testing.assert_allclose(found["value"][-1:], last["value"], atol=1e-5)


@pytest.mark.parametrize(
    ("name", "obs", "options", "message"),
    [
        ("ppo", np.ones((2, 5)), {}, r"5 values a row, but this policy takes Box\(4,\)"),
        ("ppo", np.ones(4), {}, r"obs\[None\]"),
        ("ppo", [[0, 0, 0, 0], [0, np.nan, 0, 0]], {}, "row 1, but needs finite"),
        ("ppo", [[0, 0, 0, None]], {}, "row 0"),
        ("filtered", [[0, 1e300, 0, 0]], {}, "row 0"),
        ("ppo", [["a"] * 4], {}, "needs numbers"),
        ("cnn", np.ones((1, 1, 20, 5)), {}, "shape"),
        ("discrete_obs", [5], {}, "from 0 to 4"),
        ("discrete_obs", [1.5], {}, "whole numbers"),
        ("nested", {"a": [[0, 0]]}, {}, "obs.b"),
        ("ppo", np.ones((1, 4)), {"outputs": ["actoin"]}, "unknown output 'actoin'. Choose from: action"),
        ("dqn", np.ones((1, 4)), {"outputs": ["value"]}, "no output 'value'"),
        ("ppo", np.ones((1, 4)), {"outputs": ["logp"]}, "pass action"),
        ("lstm", np.ones((1, 4)), {}, "state=None"),
        ("lstm", np.ones((1, 4)), {"state": [np.ones((1, 8))] * 2}, "state must be a dict"),
        ("lstm_previous", np.ones((1, 4)), {"state": None, "prev_reward": 1.0}, r"single number.*\[1.0\]"),
        ("sac", np.ones((1, 4)), {"outputs": ["q_values"], "action": [[0, 0]]}, "Ask for 'q_logged'"),
        ("ppo", np.ones((1, 4)), {"seed": 3}, "only 'sampled_action' is random"),
        ("ppo", np.ones((1, 4)), {"prev_reward": [1]}, "has no memory"),
        ("ppo", np.ones((1, 4)), {"state": {"h": np.ones((1, 8))}}, "has no memory"),
        ("discrete_obs", np.eye(5), {}, "one-hot"),
        ("ppo", (np.ones(4), {}), {}, "env.reset"),
    ],
)
def test_bad_input_is_named(case, name, obs, options, message):
    with pytest.raises(InputError, match=message):
        Policy.from_checkpoint(case(name).path).predict(obs, **options)


def test_live_use_asks_for_the_reward_and_takes_another_action(case):
    policy, obs = Policy.from_checkpoint(case("lstm_previous").path), np.ones((1, 4))
    first = policy.predict(obs, ["action", "dist_inputs"], state=policy.initial_state(1))
    with pytest.raises(InputError, match="prev_reward"):
        policy.predict(obs, state=first["state"])
    other = (first["action"] + 1) % 3
    second = policy.predict(obs, "dist_inputs", state=first["state"], prev_action=other, prev_reward=[2.0])
    table = {"obs": np.ones((2, 4)), "episode_id": [0, 0], "t": [0, 1], "action": [other[0], 0], "reward": [2.0, 0]}
    logged = PolicyPreprocessor(policy, outputs="dist_inputs", **LOGGED).transform_batch(table)
    np.testing.assert_allclose(second["dist_inputs"][0], logged["policy_dist_inputs"][1], atol=1e-6)
    own = policy.predict(obs, "dist_inputs", state=first["state"], prev_reward=[2.0])
    assert not np.allclose(own["dist_inputs"], second["dist_inputs"])


def test_a_sample_is_not_fed_back_as_the_greedy_action(case):
    policy, obs = Policy.from_checkpoint(case("lstm_previous").path), np.ones((1, 4))
    first = policy.predict(obs, "sampled_action", state=None)
    later = {"state": first["state"], "prev_reward": [1.0]}
    with pytest.raises(InputError, match="pass prev_action"):
        policy.predict(obs, "sampled_action", **later)
    assert "sampled_action" in policy.predict(obs, "sampled_action", prev_action=first["sampled_action"], **later)


def test_an_unpickled_policy_predicts_without_torch_or_ray(case, tmp_path):
    policy = Policy.from_checkpoint(case("filtered").path)
    expected = policy.predict(np.ones((1, 4)))["action"].tolist()
    program = "import pickle, sys; p = pickle.load(sys.stdin.buffer); print(p.predict([[1] * 4])['action'].tolist(), "
    program += "{'torch', 'ray'} & set(sys.modules))"
    done = subprocess.run([sys.executable, "-c", program], input=pickle.dumps(policy), capture_output=True)
    assert done.stdout.decode().strip() == f"{expected} set()"
    assert pickle.loads(pickle.dumps(policy)).predict(np.ones((1, 4)), "value")["value"].shape == (1,)


def test_loading_starts_no_ray_and_leaves_the_random_state(case):
    program = "import ray, sys, torch, rl_preproc; state = torch.get_rng_state(); "
    program += "rl_preproc.Policy.from_checkpoint(sys.argv[1]).predict([[0] * 4]); "
    program += "print(ray.is_initialized(), torch.equal(state, torch.get_rng_state()))"
    done = subprocess.run([sys.executable, "-c", program, case("ppo").path], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("False True\n", "")


def test_user_code_is_neither_saved_nor_exported_as_something_else(case, tmp_path):
    policy = Policy.from_checkpoint(case("user_connector").path, trust_code=True)
    for store in (policy.save, policy.export):
        with pytest.raises(UnsupportedError, match="Squares"):
            store(tmp_path / "x")
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", ["nested", "frames", "lstm_previous", "old_lstm"])
def test_a_gpu_matches_rllib_and_leaves_torchs_settings(case, name):
    before = torch.backends.cudnn.allow_tf32
    pre = PolicyPreprocessor(case(name).path, outputs=["action", "dist_inputs", "value"], device="cuda", **LOGGED)
    assert_matches(pre.transform_batch(case(name).golden))
    assert torch.backends.cudnn.allow_tf32 == before


@pytest.mark.parametrize("name", ["box", "options", "dqn", "sac", "sac_discrete", "old_dqn"])
def test_values_near_the_limit_of_float32_never_give_an_action_from_nan(case, name):
    description = Policy.from_checkpoint(case(name).path).description
    policy = Policy(dataclasses.replace(description, weights={k: 4 * w for k, w in description.weights.items()}))
    scores = "q_values" if name == "dqn" else "dist_inputs"
    obs = np.random.default_rng(0).choice([-3.4e38, 0, 3.4e38], (200, 4))
    found = PolicyPreprocessor(policy, outputs=["action", scores], on_bad_rows="null").transform_batch({"obs": obs})
    bad = np.isnan(found["policy_action"].reshape(200, -1)).any(1)
    assert not np.isnan(found[f"policy_{scores}"][~bad]).any() and not bad[~obs.any(1)].any()
    assert np.isfinite(policy.predict(obs[~bad])["action"]).all()
    assert bad.any() or name != "options"
    for row in obs[bad][:5]:
        with pytest.raises(InputError, match="near float32's limit"):
            policy.predict([row])
        with pytest.raises(InputError, match="near float32's limit"):
            PolicyPreprocessor(policy).transform_batch({"obs": [row]})
