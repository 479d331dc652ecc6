"""Work inside one warm process on one core.

A scenario gives its number of rows and, for each way, a function that sets it up and returns the call to time.
"""

import io
from dataclasses import replace
from functools import partial

import by_hand
import numpy as np
import onnxruntime
import pyarrow as pa
import tables
import torch
import tree
from gymnasium.spaces import Box
from policies import CONFIGS
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner

from rl_preproc import Policy, PolicyPreprocessor, evaluate
from rl_preproc.spaces import examples, nest


def _product(checkpoint, obs):
    policy = Policy.from_checkpoint(checkpoint)
    policy.program("action")
    return lambda: policy.predict(obs)["action"]


def predict(checkpoint, rows, batches=(256, 512, 2048)):
    obs = tables.observations(rows, Policy.from_checkpoint(checkpoint).observation_space.shape)
    return rows, {
        "usual": lambda: partial(by_hand.actions, by_hand.usual_module(checkpoint), obs, 4096),
        "hand": [lambda n=n: partial(by_hand.actions, by_hand.actor_only(checkpoint), obs, n) for n in batches],
        "product": partial(_product, checkpoint, obs),
    }


def predict_with_connectors(checkpoint, rows):
    space = Policy.from_checkpoint(checkpoint).observation_space
    obs = nest(space, "obs", examples(space, "obs", rows, np.random.default_rng(0)))
    items = [tree.map_structure(lambda x, i=i: x[i], obs) for i in range(rows)]
    return rows, {
        "usual": lambda: partial(by_hand.with_connectors(checkpoint), items, 1),
        "hand": [lambda n=n: partial(by_hand.with_connectors(checkpoint), items, n) for n in (64, 512)],
        "product": partial(_product, checkpoint, obs),
    }


def _stage(checkpoint, batch, **columns):
    pre = PolicyPreprocessor(checkpoint, **columns)
    return lambda: np.asarray(pre.transform_batch(batch)["policy_action"])


def transform_batch(checkpoint, rows, kind):
    obs = tables.observations(rows)
    table = pa.table({"obs": tables.lists(obs)})
    batch = {"arrow": table, "pandas": table.to_pandas(), "numpy": {"obs": obs}}[kind]

    def hand():
        act = partial(by_hand.actions, by_hand.actor_only(checkpoint))
        return {
            "arrow": lambda: np.asarray(by_hand.arrow_stage(batch, checkpoint)["policy_action"]),
            "pandas": lambda: np.asarray(batch.assign(policy_action=act(np.stack(batch["obs"])))["policy_action"]),
            "numpy": lambda: act(batch["obs"]),
        }[kind]

    return rows, {"hand": hand, "product": partial(_stage, checkpoint, batch)}


def episodes(checkpoint, rows, longest=0):
    shape = Policy.from_checkpoint(checkpoint).observation_space.shape
    table = tables.episodes(rows, shape, longest)

    def hand():
        module = by_hand.actor_only(checkpoint)
        act = by_hand.episode_actions if module.is_stateful() else by_hand.stacked_actions

        def run():
            obs = by_hand.matrix(table["obs"]).reshape(rows, *shape)
            return np.concatenate(
                [act(module, part) for part in np.split(obs, np.flatnonzero(table["t"].to_numpy() == 0)[1:])]
            )

        return run

    return rows, {
        "hand": hand,
        "product": partial(_stage, checkpoint, table, episode_column="episode_id", step_column="t"),
    }


def agents(checkpoint, rows):
    obs, agent = tables.observations(rows), np.arange(rows) % 2

    def hand():
        modules = [by_hand.actor_only(checkpoint, f"p{i}") for i in range(2)]

        def run():
            found = np.empty(rows, int)
            for i, module in enumerate(modules):
                found[agent == i] = by_hand.actions(module, obs[agent == i])
            return found

        return run

    def product():
        policies = {i: Policy.from_checkpoint(checkpoint, f"p{i}", i) for i in range(2)}
        return _stage(policies, {"obs": obs, "agent": agent}, agent_column="agent")

    return rows, {"hand": hand, "product": product}


def evaluation(checkpoint, count):
    """The ways play different episodes, so each is timed over as many steps, and actions are not compared."""
    policy = Policy.from_checkpoint(checkpoint)
    steps = int(evaluate(policy, episodes=count, workers=0).lengths.sum())

    def runner(envs):
        made = SingleAgentEnvRunner(config=CONFIGS["default"]().env_runners(num_envs_per_env_runner=envs))
        made.module.set_state(policy.module.get_state(inference_only=True))
        return lambda: made.sample(num_timesteps=steps, explore=False) and None

    return steps, {
        "usual": partial(runner, 1),
        "hand": partial(runner, 64),
        "product": lambda: lambda: evaluate(policy, episodes=count, workers=0) and None,
    }


def on_a_gpu(checkpoint, rows=65_536):
    """uint8 frames from host memory, made float on the device."""
    obs = np.random.default_rng(0).integers(0, 256, (rows, 64, 64, 4), np.uint8)

    def hand():
        module = by_hand.actor_only(checkpoint).cuda()

        @torch.inference_mode()
        def act(part):
            return module.forward_inference({"obs": part.cuda().float()})["action_dist_inputs"].argmax(1).cpu()

        return lambda: torch.cat([act(part) for part in torch.from_numpy(obs).split(4096)]).numpy()

    def product():
        description = Policy.from_checkpoint(checkpoint).description
        policy = Policy(replace(description, observation_space=Box(0, 255, obs.shape[1:], np.uint8)), "cuda")
        return lambda: policy.predict(obs)["action"]

    return rows, {"hand": hand, "product": product}


def matrix_product(size=1024):
    """The best float32 matrix product that torch, NumPy or ONNX Runtime reaches, as a measure of the core."""
    a, layer, model = torch.randn(size, size), torch.nn.Linear(size, size, bias=False), io.BytesIO()
    torch.onnx.export(layer, (a,), model, input_names=["a"], dynamo=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1

    def compiled():
        session = onnxruntime.InferenceSession(model.getvalue(), options)
        return lambda: session.run(None, {"a": a.numpy()}) and None

    ways = [compiled, lambda: lambda: (a @ a).size and None, lambda: lambda: (a.numpy() @ a.numpy()).size and None]
    return 2 * size**3, ways


# The name, the checkpoint, the scenario and the target ratio.
SCENARIOS = [
    ("predict, 1 row", "default", partial(predict, rows=1, batches=[1]), 5),
    ("predict, 1,000 rows", "default", partial(predict, rows=1000), 2.2),
    ("predict, 1M rows", "default", partial(predict, rows=10**6, batches=[512]), 2.2),
    ("predict, narrow MLP (32x32)", "narrow", partial(predict, rows=10**6, batches=(2048, 8192)), None),
    ("predict, wide MLP (1024x1024x512)", "wide", partial(predict, rows=10_000), None),
    ("predict, CNN", "cnn", partial(predict, rows=2000, batches=(16, 64)), 1),
    ("predict, filter", "filtered", partial(predict_with_connectors, rows=4000), 25),
    ("predict, filter on 376 values", "filtered_376", partial(predict_with_connectors, rows=4000), 25),
    ("predict, Dict observation", "dict", partial(predict_with_connectors, rows=4000), 25),
    *(
        (f"transform_batch, {name}, {label}", "default", partial(transform_batch, rows=rows, kind=name.lower()), None)
        for name in ("Arrow", "pandas", "NumPy")
        for rows, label in ((1, "1 row"), (1000, "1,000 rows"), (10**6, "1M rows"))
    ),
    ("transform_batch, LSTM, uneven episodes", "lstm", partial(episodes, rows=60_000), 2.5),
    ("transform_batch, LSTM, one episode", "lstm", partial(episodes, rows=10_000, longest=10_000), None),
    ("transform_batch, CNN with frame stacking", "frames", partial(episodes, rows=4000), 1),
    ("transform_batch, two agents", "team", partial(agents, rows=400_000), None),
    *([("predict, CNN on a GPU", "cnn", on_a_gpu, 3.5)] if torch.cuda.device_count() else []),
    ("evaluate, 100 episodes", "default", partial(evaluation, count=100), None),
    ("evaluate, 1,000 episodes", "default", partial(evaluation, count=1000), 4),
]
