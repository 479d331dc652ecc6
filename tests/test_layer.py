"""`policy.layer`: the policy's answers, inside a torch model."""

import copy
import io
from pathlib import Path

import numpy as np
import pytest
import torch
import tree

from rl_preproc import InputError, Policy, UnsupportedError
from rl_preproc.spaces import examples, nest

DATA = Path(__file__).parent / "data"
# One of each network, step and kind of action.
KINDS = [
    "filtered", "nested", "free_log_std", "options", "frames", "lstm_previous", "history", "bc", "iql", "dqn_atoms",
    "dqn_lstm", "sac", "old_ppo", "old_complex", "old_cnn", "old_lstm", "old_dqn", "old_sac", "ray240_bc", "ray28_td3",
    "user_module", "user_recurrent", "user_masking",
]  # fmt: skip


@pytest.fixture
def load(case):
    def load(name):
        path = DATA / name / "checkpoint" if name.startswith("ray") else case(name).path
        return Policy.from_checkpoint(path, trust_code=name.startswith("user"))

    return load


def batch(space, rows=5, seed=0):
    return nest(space, "x", examples(space, "x", rows, np.random.default_rng(seed)))


def tensors(arrays):
    return tree.map_structure(torch.tensor, arrays)


def steady_outputs(policy):
    return [name for name in policy.available_outputs if name != "sampled_action"]


def arguments(layer, policy, rows=5, step=0):
    found = {"obs": batch(policy.observation_space, rows, step)}
    if {"logp", "q_logged"} & set(layer.outputs):
        found["action"] = batch(policy.action_space, rows, step + 10)
    if policy.has_memory and step:
        found["prev_reward"] = np.linspace(-1, 1, rows, dtype=np.float32)
    if policy.has_memory and step == 2:
        found["prev_action"] = batch(policy.action_space, rows, 20)
    return found


def assert_agree(layer, policy, rows=5, atol=1e-4):
    ours, theirs = {}, {}
    for step in range(3):
        given = arguments(layer, policy, rows, step)
        ours = layer(**tensors(given), state=ours.get("state"))
        theirs = policy.predict(**given, outputs=layer.outputs, state=theirs.get("state"))
        tree.map_structure(lambda a, b: np.testing.assert_allclose(a.detach().double(), b, atol, atol), ours, theirs)


def loss_of(result):
    outputs = tree.flatten({name: x for name, x in result.items() if name != "state"})
    return sum(x.sin().sum() for x in outputs if x.is_floating_point())


@pytest.mark.parametrize("name", KINDS)
def test_a_layer_equals_predict_learns_and_becomes_a_policy(load, name):
    policy = load(name)
    layer = policy.layer(steady_outputs(policy), trainable=True)
    for rows in (0, 1, 5):
        assert_agree(layer, policy, rows)
    assert layer.to_policy().fingerprint == policy.fingerprint

    loss_of(layer(**tensors(arguments(layer, policy)), state=None)).backward()
    trained = [weight for weight in layer.parameters() if weight.requires_grad]
    assert all(weight.grad is not None and weight.grad.isfinite().all() for weight in trained)
    torch.optim.Adam(trained, 0.01).step()
    tuned = layer.to_policy()
    assert tuned.fingerprint != policy.fingerprint == load(name).fingerprint

    torch.save(layer, file := io.BytesIO())
    restored = policy.layer(layer.outputs)
    restored.load_state_dict(layer.state_dict())
    for twin in (layer, restored, copy.deepcopy(layer), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert_agree(twin, tuned)
    assert_agree(layer.double().eval(), tuned)
    with torch.autocast("cpu"):
        assert loss_of(restored(**tensors(arguments(layer, policy)), state=None)).isfinite()


def test_a_tuned_policy_saves_and_exports_and_stays_as_it_was(load, tmp_path):
    policy = load("old_ppo")
    obs = batch(policy.observation_space)
    layer = policy.layer("action", trainable=True)
    optimizer = torch.optim.Adam(layer.parameters(), 0.01)
    for _ in range(3):
        tuned = layer.to_policy()
        expected = layer(torch.tensor(obs))["action"]
        expected.sum().backward()
        optimizer.step()
    tuned.save(tmp_path)
    opened = Policy.from_checkpoint(tmp_path)
    np.testing.assert_allclose(opened.predict(obs)["action"], expected.detach(), atol=1e-5)
    assert opened.fingerprint == tuned.fingerprint
    assert opened.export(tmp_path / "tuned.onnx") != policy.export(tmp_path / "first.onnx")


@pytest.mark.parametrize("name", ["filtered", "old_ppo", "user_module"])
def test_a_frozen_layer_gives_true_gradients_of_its_input(load, name):
    layer = load(name).layer("dist_inputs").double()
    assert not any(weight.requires_grad for weight in layer.parameters())
    obs = torch.linspace(-1, 1, 8, dtype=torch.float64).reshape(2, 4).requires_grad_()
    assert torch.autograd.gradcheck(lambda x: layer(x)["dist_inputs"], obs)


@pytest.mark.parametrize("name", ["lstm", "old_lstm", "frames"])
def test_gradients_pass_through_the_state_to_earlier_steps(load, name):
    policy = load(name)
    layer = policy.layer("value")
    first = torch.tensor(batch(policy.observation_space), requires_grad=True)
    state = layer(first, state=layer.initial_state(5))["state"]
    layer(first.detach(), state=state, prev_reward=torch.ones(5))["value"].sum().backward()
    assert first.grad.abs().sum() > 0


def test_pixels_given_as_floats_have_a_gradient(load):
    pixels = torch.ones(2, 10, 10, 1, requires_grad=True)
    load("old_cnn").layer("value")(pixels)["value"].sum().backward()
    assert pixels.grad.abs().sum() > 0


@pytest.fixture
def process_group():
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


@pytest.mark.parametrize(
    ("name", "output"),
    [("options", "embedding"), ("lstm_own_critic", "value"), ("sac", "action"), ("old_ppo", "value")],
)
def test_ddp_needs_no_search_for_unused_weights(load, process_group, name, output):
    policy = load(name)
    model = torch.nn.parallel.DistributedDataParallel(policy.layer(output, trainable=True))
    for _ in range(3):
        model(tensors(batch(policy.observation_space)), state=None)[output].sum().backward()
    assert not all(weight.requires_grad for weight in model.parameters())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_a_parents_type_costs_the_filter_no_digits(load, dtype):
    policy = load("narrow")  # Its observations lie between 10,000,000 and 10,000,001.
    model = torch.nn.ModuleList([policy.layer(["processed_obs", "embedding"]), torch.nn.Linear(16, 1)]).to(dtype)
    model[1](model[0](tensors(batch(policy.observation_space)))["embedding"])
    assert_agree(model[0], policy, atol=0.02)
    assert_agree(model.float()[0], policy)
    assert model[0].to_policy().fingerprint == policy.fingerprint


def test_everything_moves_to_the_device(load):
    policy = load("lstm_previous")
    layer = policy.layer(["value", "sampled_action"]).to("meta")
    result = layer(torch.zeros(2, 4), state=None)
    assert all(x.is_meta for x in tree.flatten([result, layer.initial_state(2), layer.state_dict()]))


def test_a_copied_optimiser_trains_the_copied_layer(load):
    layer = load("old_lstm").layer("value", trainable=True)
    twin, optimizer = copy.deepcopy((layer, torch.optim.SGD(layer.parameters(), 0.1)))
    obs = torch.ones(2, 4)
    twin(obs, state=None)["value"].sum().backward()
    optimizer.step()
    assert (twin(obs, state=None)["value"] < layer(obs, state=None)["value"]).all()


def test_samples_follow_the_probabilities(load):
    torch.manual_seed(0)
    result = load("ppo").layer(["sampled_action", "probs"])(torch.ones(5000, 4))
    np.testing.assert_allclose(result["sampled_action"].bincount() / 5000, result["probs"][0], atol=0.03)


@pytest.mark.parametrize(("name", "label"), [("user_connector", "Squares"), ("user_action", "HalvesActions")])
def test_a_python_connector_is_refused_by_name(load, name, label):
    with pytest.raises(UnsupportedError, match=f"{label} is Python code"):
        load(name).layer("value")


@pytest.mark.parametrize(
    ("name", "mistake", "message"),
    [
        ("ppo", lambda p: p.layer("action", trainable=True), "no weight has a gradient"),
        ("ppo", lambda p: p.layer("q_values"), "has no output"),
        ("ppo", lambda p: p.layer()(torch.ones(4)), "add a leading axis"),
        ("ppo", lambda p: p.layer()(torch.ones(2, 4), prev_reward=torch.ones(2)), "has no memory"),
        ("ppo", lambda p: p.layer("logp")(torch.ones(2, 4)), "pass action="),
        ("ppo", lambda p: p.layer("logp")(torch.ones(2, 4), action=torch.zeros(3)), "has 3 rows"),
        ("discrete_obs", lambda p: p.layer()(torch.tensor([0, 5])), "has 5 in row 1"),
        ("nested", lambda p: p.layer()(torch.ones(2, 4)), "cannot read obs.a"),
        ("lstm", lambda p: p.layer()(torch.ones(2, 4)), "Pass state=None"),
        ("lstm", lambda p: p.layer()(torch.ones(2, 4), state=p.initial_state(3)), "state must be a dict"),
    ],
)
def test_mistakes_are_named(load, name, mistake, message):
    with pytest.raises(InputError, match=message):
        mistake(load(name))


def test_another_policys_filter_is_not_silently_dropped(load):
    layer = load("filtered").layer()
    layer.load_state_dict({name: x + name.endswith("mean") for name, x in layer.state_dict().items()})
    with pytest.raises(InputError, match="filter's statistic"):
        layer.to_policy()
