"""`Policy.from_torch`: any torch module as a policy, and as data."""

import json
import pickle
from dataclasses import replace
from pathlib import Path

import gymnasium as gym
import numpy as np
import pyarrow.parquet as pq
import pytest
import ray
import torch
import tree
from commands import command
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple
from spies import random_table
from torch import nn
from torch.nn import functional

from rl_preproc import CheckpointError, InputError, Policy, PolicyPreprocessor, UnsupportedError, evaluate
from rl_preproc.runtime.onnx_runner import OnnxRunner
from rl_preproc.spaces import nest, unnest

VECTOR, CHOICE = Box(-9, 9, (4,)), Discrete(2)
SAMPLE = Path(__file__).parent / "data/saved_v2"


class Net(nn.Module):
    """A user's subclass, with its forward and its attributes given."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in (parts or {"fc": nn.Linear(4, 2)}).items():
            setattr(self, name, part)

    def forward(self, obs):
        return self.function(self, obs)


def mlp():
    module = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(True), nn.Dropout(), nn.RMSNorm(8), nn.GELU())
    module(torch.randn(9, 4))  # So that it has statistics.
    return module.append(nn.Linear(8, 2))


def pixels(m, x):
    x = functional.max_pool2d(m.conv(x.permute(0, 3, 1, 2) / 255).relu(), 2)
    return m.fc(x.contiguous().view(len(x), -1))


def dueling(m, x):
    if x.dim() == 1:
        x = x[None]
    m.features = hidden = torch.tanh(m.body((x - m.mean) / torch.tensor([1.0, 2, 3, 4], device=x.device)))
    m.unused(hidden)
    advantage, value = hidden[:, :2], hidden[..., -1:]
    return value + advantage - advantage.mean(1, keepdim=True)


def in_place(m, x):
    x *= 2
    out = torch.empty(x.size(0), 2)
    out[:, 0] = x[:, m.keep].sum(1) ** 2
    out[:, 1] = 1 - (x @ m.fc.weight.T)[torch.arange(len(x)), 1]
    return out


def masked(m, obs):
    parts = [m.embed(obs["where"]), obs["rest"][0], functional.one_hot(obs["rest"][1], 3)]
    return m.fc(torch.cat(parts, -1)).masked_fill(obs["mask"] == 0, -1e9)


MODULES = {
    "mlp": lambda: (mlp(), VECTOR, CHOICE),
    "pixels": lambda: (
        Net(pixels, conv=nn.Conv2d(3, 2, 3), fc=nn.Linear(8, 2)), Box(0, 255, (6, 6, 3), np.uint8), CHOICE
    ),
    "dueling": lambda: (Net(dueling, body=nn.Linear(4, 3), unused=nn.Linear(3, 1), mean=torch.ones(4)), VECTOR, CHOICE),
    "in_place": lambda: (Net(in_place, fc=nn.Linear(4, 2), keep=torch.tensor([1, 0, 1, 0]) > 0), VECTOR, CHOICE),
    "nested": lambda: (
        Net(masked, embed=nn.Embedding(5, 2), fc=nn.Linear(9, 5)),
        Dict({"where": Discrete(5), "mask": MultiBinary(5), "rest": Tuple([VECTOR, Discrete(3)])}),
        MultiDiscrete([2, 3]),
    ),
    "window": lambda: (
        Net(lambda m, x: m.rnn(x)[0][:, -1], rnn=nn.LSTM(4, 2, batch_first=True)), Box(-9, 9, (3, 4)), CHOICE
    ),
    "attention": lambda: (
        Net(lambda m, x: m.block(x).mean(1), block=nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)),
        Box(-9, 9, (3, 4)),
        Discrete(4),
    ),
    "box": lambda: (Net(lambda m, x: 5 * m.fc(x).tanh()), VECTOR, Box(-1, 1, (2,))),
}  # fmt: skip
NEED_THEIR_CODE = {
    "observation's values in Python": lambda m, x: -m.fc(x) if (x > 99).any() else m.fc(x),
    "as `if x.any": lambda m, x: m.fc(torch.from_numpy(np.sin(x.numpy()))),
    "loop over rows": lambda m, x: torch.stack([m.fc(row) for row in x]),
    "calls torch.special.i0": lambda m, x: m.fc(torch.special.i0(x)),
    "depends on the observation's values": lambda m, x: m.fc(x) + len(x[x > 99]),
}


def samples(space, rows):
    space.seed(rows)
    flat = [unnest(space, "obs", space.sample()) for _ in range(rows)]
    return nest(space, "obs", {name: np.stack([row[name] for row in flat]) for name in flat[0]})


def own_answer(module, obs):
    with torch.no_grad():
        return module.eval()(tree.map_structure(torch.tensor, obs)).numpy()


@pytest.mark.parametrize("name", MODULES)
def test_a_module_is_saved_as_data_and_gives_its_own_answers(name, tmp_path):
    torch.manual_seed(0)
    module, space, actions = MODULES[name]()
    module(tree.map_structure(torch.tensor, samples(space, 2)))  # As after training, with activations kept.
    policy = Policy.from_torch(module, space, actions)
    assert module.training
    policy.save(tmp_path)
    assert sorted(file.suffix for file in tmp_path.iterdir()) == [".json", ".safetensors"]
    opened = Policy.from_checkpoint(tmp_path)
    assert opened.fingerprint == policy.fingerprint == Policy.from_torch(module, space, actions).fingerprint

    output = "action" if name == "box" else "dist_inputs"
    assert isinstance(opened.program(output).runner, OnnxRunner)
    layer = opened.layer(output, trainable=True)
    for rows in (1, 4, 100):
        obs = samples(space, rows)
        expected = own_answer(module, obs)
        np.testing.assert_allclose(opened.predict(obs, output)[output], expected, 1e-4, 1e-4)
        np.testing.assert_allclose(layer(obs)[output].detach(), expected, 1e-4, 1e-4)

    layer(obs)[output].sin().sum().backward()
    torch.optim.SGD(layer.parameters(), 0.001).step()
    tuned = layer.to_policy()
    module.load_state_dict(tuned.module.state_dict(), strict=False)
    assert tuned.fingerprint != policy.fingerprint
    np.testing.assert_allclose(tuned.predict(obs, output)[output], own_answer(module, obs), 1e-4, 1e-4)
    np.testing.assert_allclose(layer.double()(obs)[output].detach(), own_answer(module, obs), 1e-4, 1e-4)


@pytest.mark.parametrize("reason", NEED_THEIR_CODE)
def test_a_module_that_needs_its_code_runs_but_is_not_saved(reason, tmp_path):
    module = Net(NEED_THEIR_CODE[reason])
    policy = pickle.loads(pickle.dumps(Policy.from_torch(module, VECTOR, CHOICE)))
    obs = samples(VECTOR, 7)
    np.testing.assert_allclose(policy.predict(obs, "dist_inputs")["dist_inputs"], own_answer(module, obs), 1e-4, 1e-4)
    with pytest.raises(UnsupportedError, match=f"Net cannot do without.*{reason}"):
        policy.save(tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_branch_that_random_rows_never_take_is_kept_and_is_in_the_fingerprint():
    def policy(limit):
        torch.manual_seed(0)
        module = Net(lambda m, x: -m.fc(x) if (x > m.limit).any() else m.fc(x), fc=nn.Linear(4, 2), limit=limit)
        return Policy.from_torch(module, VECTOR, CHOICE)

    obs = np.full((1, 4), 8, np.float32)
    assert policy(7).predict(obs)["action"] != policy(9).predict(obs)["action"]
    assert policy(7).fingerprint == policy(7).fingerprint != policy(9).fingerprint
    layer = policy(7).layer("dist_inputs", trainable=True)
    assert layer(obs)["dist_inputs"].argmax(1).numpy() == layer.to_policy().predict(obs)["action"]


def test_what_onnx_lacks_is_saved_and_runs_in_torch(tmp_path, capfd):
    Policy.from_torch(Net(lambda m, x: m.fc(x).sinh().asinh()), VECTOR, CHOICE).save(tmp_path)
    with pytest.warns(UserWarning, match="runs in torch instead"):
        assert len(Policy.from_checkpoint(tmp_path).predict(samples(VECTOR, 3))["action"]) == 3
    assert not capfd.readouterr().out


def test_the_policy_has_its_own_copy_and_leaves_the_random_state():
    module, obs = nn.Linear(4, 2), samples(VECTOR, 3)
    expected, random_state = own_answer(module, obs), torch.get_rng_state()
    policy = Policy.from_torch(module, VECTOR, CHOICE)
    assert torch.get_rng_state().equal(random_state)
    nn.init.zeros_(module.weight)
    np.testing.assert_allclose(policy.predict(obs, "dist_inputs")["dist_inputs"], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("space_type", "weight_type"),
    [(np.float64, torch.float32), (np.int16, torch.float32), (np.float32, torch.float64), (np.float32, torch.bfloat16)],
)
def test_observations_are_cast_where_the_weights_need_it(space_type, weight_type):
    space, module = Box(-9, 9, (4,), space_type), nn.Linear(4, 2).to(weight_type)
    obs = samples(space, 3)
    found = Policy.from_torch(module, space, CHOICE).predict(obs, "dist_inputs")["dist_inputs"]
    np.testing.assert_allclose(found, own_answer(module.float(), obs.astype(np.float32)), atol=1e-5)


def test_choices_count_from_their_spaces_start():
    policy = Policy.from_torch(nn.Identity(), VECTOR, Discrete(4, start=-1))
    found = policy.predict(np.eye(4), ["action", "logp", "probs"], action=[-1, 0, 1, 2])
    assert found["action"].tolist() == [-1, 0, 1, 2]
    np.testing.assert_allclose(np.exp(found["logp"]), found["probs"].diagonal(), 1e-5)


@pytest.mark.parametrize(
    ("module", "spaces", "error", "message"),
    [
        (nn.Linear(4, 3), (VECTOR, CHOICE), InputError, r"shape \(1, 3\).*shape \(1, 2\): a logit"),
        (nn.Linear(4, 4), (VECTOR, Box(-1, 1, (2,))), InputError, "as the env receives it"),
        (nn.Linear(5, 2), (VECTOR, CHOICE), InputError, r"fails on a batch of 2 from Box\(4,\)"),
        (Net(lambda m, x: (m.fc(x), x)), (VECTOR, CHOICE), InputError, "returns a tuple"),
        (Net(lambda m, x: m.fc(x).argmax(1)), (VECTOR, CHOICE), InputError, "returns torch.int64"),
        (Net(lambda m, x: functional.dropout(m.fc(x))), (VECTOR, CHOICE), UnsupportedError, "two answers"),
        (Net(lambda m, x: m.fc(x - x.mean(0))), (VECTOR, CHOICE), UnsupportedError, "the other rows"),
        (nn.Linear, (VECTOR, CHOICE), InputError, "expected an instance"),
        (nn.Linear(4, 2), ((4,), 2), InputError, "expected gymnasium's"),
        (nn.Linear(4, 2), (Text(3), CHOICE), UnsupportedError, "the space Text"),
        (nn.Linear(4, 2), (VECTOR, MultiBinary(2)), UnsupportedError, "MultiBinary"),
    ],
)
def test_mistakes_are_named(module, spaces, error, message):
    with pytest.raises(error, match=message):
        Policy.from_torch(module, *spaces)


def test_every_command_opens_the_second_saved_format(tmp_path):
    """The sample pushes the cart towards the side to which the pole falls."""
    assert json.loads(command("inspect", SAMPLE, "--json").stdout)["needs_trust"] is False
    assert (
        min(json.loads(command("evaluate", SAMPLE, "--episodes", 2, "--workers", 0, "--json").stdout)["returns"]) > 99
    )
    command("export", SAMPLE, tmp_path / "policy.onnx")
    pq.write_table(random_table(50), tmp_path / "in.parquet")
    command("features", SAMPLE, tmp_path / "in.parquet", tmp_path / "out")
    table = pq.read_table(tmp_path / "out").to_pydict()
    assert table["policy_action"] == [int(obs[2] + obs[3] > 0) for obs in table["obs"]]


def test_an_rllib_policy_keeps_the_first_format(tmp_path):
    first = SAMPLE.parent / "saved_v1/policy_0"
    Policy.from_checkpoint(first).save(tmp_path)
    assert json.loads((tmp_path / "policy.json").read_text()) == json.loads((first / "policy.json").read_text())


def test_a_changed_call_is_noticed(tmp_path):
    Policy.from_checkpoint(SAMPLE).save(tmp_path)
    file = tmp_path / "policy.json"
    file.write_text(file.read_text().replace("tanh", "relu"))
    with pytest.raises(CheckpointError, match="damaged or was edited"):
        Policy.from_checkpoint(tmp_path)


@pytest.mark.parametrize(
    ("calls", "message"),
    [
        ([("torch.load", ["missing.pt"])], "not among the functions"),
        ([("torch.ones", [2**40])], "over the limit"),
        ([("torch.ones", [1])] * 20_001, "over the limit"),
        ([("torch.tanh", [{"result": [5, 0]}])], "cannot build and run"),
        ([("torch.tanh", [{"weight": "forward"}])], "cannot build and run"),
    ],
)
def test_calls_are_checked_before_they_run(calls, message):
    description = Policy.from_checkpoint(SAMPLE).description
    calls = [{"function": function, "args": args, "kwargs": {}} for function, args in calls]
    network = replace(description.network, settings=description.network.settings | {"calls": calls})
    with pytest.raises(CheckpointError, match=message):
        Policy(replace(description, network=network))


def test_workers_need_no_class_of_the_users(ray2):
    env, table = gym.make("CartPole-v1"), random_table(20)
    for forward in (lambda m, x: m.fc(x), NEED_THEIR_CODE["observation's values in Python"]):
        policy = Policy.from_torch(Net(forward), env.observation_space, env.action_space, env_id="CartPole-v1")
        here, there = (evaluate(policy, episodes=2, workers=workers).returns for workers in (0, 1))
        np.testing.assert_array_equal(here, there)
    pre = PolicyPreprocessor(policy)
    found = [row["policy_action"] for row in pre.transform(ray.data.from_arrow(table)).take_all()]
    assert found == pre.transform_batch(table)["policy_action"].to_pylist()
