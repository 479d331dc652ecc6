"""Old-stack custom models and attention, users' containers and spaces, and random modules."""

import pickle
import shutil
from pathlib import Path

import numpy as np
import onnx
import pyarrow as pa
import pytest
import ray
import recipes
import torch
import user_classes
import user_models
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary
from ray import cloudpickle
from ray.rllib.models import ModelCatalog
from ray.rllib.policy.policy import Policy as RLlibPolicy
from rllib_oracle import LOGGED, assert_matches, golden_outputs

from rl_preproc import CheckpointError, Policy, PolicyPreprocessor, UnsupportedError, UntrustedCodeError, evaluate
from rl_preproc.checkpoints.formats import open_source
from rl_preproc.graph.networks.random_module import _SpaceSample
from rl_preproc.runtime.onnx_runner import OnnxRunner

POLICY_STATE = "policies/default_policy/policy_state.pkl"
MODULES = "learner_group/learner/rl_module"


def edited(case, tmp_path, file, change):
    folder = Path(shutil.copytree(case.path, tmp_path / "edited"))
    content = pickle.loads((folder / file).read_bytes())
    change(content)
    (folder / file).write_bytes(cloudpickle.dumps(content))
    return folder


def with_model(case, tmp_path, **model):
    return edited(case, tmp_path, POLICY_STATE, lambda state: state["policy_spec"]["config"]["model"].update(model))


def check(source, golden, **options):
    pre = PolicyPreprocessor(source, outputs=list(golden_outputs(golden)), **LOGGED, **options)
    assert_matches(pre.transform_batch(golden))


@pytest.mark.parametrize("name", ["old_curiosity", "old_masked_dqn", "old_custom_sac"])
def test_more_old_stack_kinds_match(case, name):
    check(case(name).path, case(name).golden, trust_code=name != "old_curiosity")


def test_a_registered_name_needs_trust_and_then_its_class(case, tmp_path):
    recorded = case("user_old_gru")
    folder = with_model(recorded, tmp_path, custom_model="my_gru")
    with pytest.raises(UntrustedCodeError, match="my_gru"):
        Policy.from_checkpoint(folder, classes={"my_gru": user_models.Gru})
    with pytest.raises(CheckpointError, match=r"classes=\{'my_gru': YourModel\}"):
        Policy.from_checkpoint(folder, trust_code=True)
    with pytest.raises(UnsupportedError, match="TorchModelV2"):
        Policy.from_checkpoint(folder, trust_code=True, classes={"my_gru": torch.nn.Linear})
    check(folder, recorded.golden, trust_code=True, classes={"my_gru": user_models.Gru})
    ModelCatalog.register_custom_model("my_gru", user_models.Gru)
    check(folder, recorded.golden, trust_code=True)


def test_a_model_named_by_its_path_is_imported(case, tmp_path):
    recorded = case("user_old_windows")
    check(with_model(recorded, tmp_path, custom_model="user_models.Windows"), recorded.golden, trust_code=True)


class ReadsStep(user_models.Windows):
    def forward(self, input_dict, state, seq_lens):
        return super().forward(input_dict, state, seq_lens)[0] + input_dict["t"][:, None], state


class CentresBatch(user_models.Windows):
    def forward(self, input_dict, state, seq_lens):
        logits, _ = super().forward(input_dict, state, seq_lens)
        return logits - logits.mean(0), state


@pytest.mark.parametrize(("cls", "cause"), [(ReadsStep, r"input_dict\['t'\]"), (CentresBatch, "beside other rows")])
def test_a_model_that_needs_more_than_its_episode_is_refused(case, cls, cause):
    with pytest.raises(UnsupportedError, match=cause):
        Policy.from_checkpoint(case("user_old_windows").path, trust_code=True, classes={"Windows": cls})


def test_attention_without_connectors_sees_the_latest_steps(case, tmp_path):
    recorded = case("old_attention")

    def turn_off(state):
        state["connector_configs"] = {}
        state["policy_spec"]["config"]["enable_connectors"] = False

    folder = edited(recorded, tmp_path, POLICY_STATE, turn_off)
    theirs = RLlibPolicy.from_state(pickle.loads((folder / POLICY_STATE).read_bytes()))
    rows = recorded.golden[:20].to_pylist()
    for row in rows:
        if row["t"] == 0:
            actions, rewards, memory = [0] * 2, [0.0] * 4, [np.zeros((4, 8), "f")] * 2
        _, state, found = theirs.compute_single_action(
            np.float32(row["obs"]),
            memory,
            prev_action=np.array(actions),
            prev_reward=np.float32(rewards),
            explore=False,
        )
        row["action_dist_inputs"] = found["action_dist_inputs"].tolist()
        actions, rewards = [*actions[1:], row["action"]], [*rewards[1:], row["reward"]]
        memory = [np.vstack([old[1:], new]) for old, new in zip(memory, state)]
    pre = PolicyPreprocessor(folder, outputs=["dist_inputs"], **LOGGED)
    found = pre.transform_batch(recorded.golden[:20])["policy_dist_inputs"].to_pylist()
    np.testing.assert_allclose(found, [row["action_dist_inputs"] for row in rows], atol=1e-4)


def test_a_model_that_runs_in_torch_travels_to_workers(case, ray2):
    class Branches(user_models.Gru):
        def forward(self, input_dict, state, seq_lens):
            assert input_dict["obs"].abs().max() < 100
            return super().forward(input_dict, state, seq_lens)

    golden = case("user_old_gru").golden
    policy = Policy.from_checkpoint(case("user_old_gru").path, trust_code=True, classes={"Gru": Branches})
    assert not isinstance(policy.program("action").runner, OnnxRunner)
    pre = PolicyPreprocessor(policy, outputs=list(golden_outputs(golden)), **LOGGED)
    assert_matches(pre.transform(ray.data.from_arrow(golden)).take_batch(1000, batch_format="pyarrow"))


@pytest.mark.parametrize("name", ["user_int8_mask", "user_old_masked", "old_masked_dqn", "user_old_gru"])
def test_exports_compile_and_leave_only_the_rows_open(case, tmp_path, name):
    policy = Policy.from_checkpoint(case(name).path, trust_code=True)
    graph = onnx.load_from_string(policy.export(tmp_path / "policy.onnx", policy.available_outputs)).graph
    for value in (*graph.input, *graph.output):
        rows, *widths = value.type.tensor_type.shape.dim
        assert rows.dim_param == "rows"
        assert all(axis.dim_value for axis in widths)


@pytest.mark.parametrize("name", ["old_attention", "user_old_windows", "user_shared_encoder"])
def test_a_layer_trains_and_becomes_a_policy_again(case, name):
    agent = "scout_0" if name == "user_shared_encoder" else None
    policy = Policy.from_checkpoint(case(name).path, agent_id=agent, trust_code=True)
    layer = policy.layer("dist_inputs", trainable=True)
    obs, start = torch.ones(2, *policy.observation_space.shape), {"state": None} if policy.has_memory else {}
    layer(obs, **start)["dist_inputs"].sum().backward()
    torch.optim.SGD(layer.parameters(), 0.01).step()
    tuned = layer.to_policy().predict(obs, "dist_inputs", **start)["dist_inputs"]
    np.testing.assert_allclose(tuned, layer(obs, **start)["dist_inputs"].detach(), atol=1e-4)
    assert not np.allclose(tuned, policy.predict(obs, "dist_inputs", **start)["dist_inputs"])


class Talks(user_classes.Container):
    def _forward_inference(self, batch, **kwargs):
        heard = sum(part["obs"].sum(1, keepdim=True) for part in batch.values())
        return {key: self[key].forward_inference({"obs": part["obs"] + heard}) for key, part in batch.items()}


class NeedsEveryone(user_classes.Container):
    def _forward_inference(self, batch, **kwargs):
        return super()._forward_inference({key: batch[key] for key in ("scout", "carrier")})


class PoolsScouts(user_classes.Container):
    def _forward_inference(self, batch, **kwargs):
        return super()._forward_inference({key: {"obs": x["obs"] - x["obs"].mean(0)} for key, x in batch.items()})


class LosesWeights(user_classes.Container):
    def setup(self):
        super().setup()
        self.encoder = torch.nn.Linear(3, 3)


@pytest.mark.parametrize(
    ("cls", "cause"),
    [(Talks, "other agents"), (NeedsEveryone, "other agents"), (PoolsScouts, "other rows"), (LosesWeights, "encoder")],
)
def test_a_container_that_cannot_be_run_row_by_row_is_refused(case, cls, cause):
    with pytest.raises(UnsupportedError, match=cause):
        Policy.from_checkpoint(case("user_container").path, "scout", trust_code=True, classes={"Container": cls})


def test_a_subclass_of_a_space_needs_trust_only_to_be_read(case, tmp_path):
    with pytest.raises(UntrustedCodeError, match=r"user_classes\.Span"):
        Policy.from_checkpoint(case("user_spaces").path)
    Policy.from_checkpoint(case("user_spaces").path, trust_code=True).save(tmp_path)
    check(tmp_path, case("user_spaces").golden)


def test_a_random_agent_draws_for_each_row_and_blocks_no_other(case, tmp_path):
    path, golden = case("random_carrier").path, case("random_carrier").golden
    pre = PolicyPreprocessor(path, outputs=["action"], agent_column="agent_id", **LOGGED)
    table = pre.transform_batch(golden)
    is_carrier = np.array(golden["agent_id"]) == "carrier"
    scouts = table.filter(pa.array(~is_carrier))
    assert scouts["policy_action"].to_pylist() == scouts["action"].to_pylist()
    assert pre.transform_batch(golden[7:])["policy_action"].to_pylist() == table["policy_action"].to_pylist()[7:]

    Policy.from_checkpoint(path, agent_id="carrier").save(tmp_path)
    drawn = Policy.from_checkpoint(tmp_path).predict(np.zeros((4000, 5)), seed=0)["action"]
    # RLlib unsquashes the draw from [-1, 3] as if it lay in [-1, 1], so half of them end on the upper bound.
    assert drawn.min() >= -1
    assert (drawn == 3).mean() == pytest.approx(0.5, abs=0.03)


def test_a_random_agent_plays_the_same_episodes_for_one_seed(case):
    first, second = (evaluate(case("random_carrier").path, recipes.TeamEnv, episodes=3) for _ in range(2))
    np.testing.assert_equal(first.returns, second.returns)


def test_random_draws_cover_each_kind_of_space():
    low, high = np.float32([2, 2, -np.inf, -np.inf]), np.float32([3, np.inf, 3, np.inf])
    draws = _SpaceSample(Dict({"box": Box(low, high), "bits": MultiBinary(2), "choice": Discrete(3, start=5)}))
    noise = torch.tensor(np.random.default_rng(0).uniform(1e-6, 1, (4000, draws.width)), dtype=torch.float32)
    found = draws.sample(torch.zeros_like(noise), noise)
    np.testing.assert_allclose(found["action.box"].mean(0), [2.5, 3, 2, 0], atol=0.07)
    assert found["action.bits"].unique().tolist() == [0, 1]
    assert found["action.choice"].unique().tolist() == [5, 6, 7]


def test_facts_come_before_any_refusal(case):
    facts = open_source(case("user_runner").path, None).facts()
    assert facts.items() >= {"algorithm": "PPO", "gamma": 0.99, "observation_space": "Box(4,)"}.items()
    assert "observation_space" not in open_source(case("user_spaces").path, None).facts()


def test_a_module_from_before_ray_2_40_is_named(case, tmp_path):
    file = f"{MODULES}/default_policy/class_and_ctor_args.pkl"
    folder = edited(case("ppo"), tmp_path, file, lambda saved: saved.update(ctor_args_and_kwargs=(({},), {})))
    with pytest.raises(UnsupportedError, match=r"before Ray 2\.40.*from_torch"):
        Policy.from_checkpoint(folder)
