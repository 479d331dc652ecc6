"""The network of `Policy.from_torch`: raw observations to logits, or to a Box action."""

from __future__ import annotations

import copy
from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Dict, Space, Tuple

from rl_preproc.checkpoints.description import TORCH_MODULE, Description
from rl_preproc.errors import CheckpointError
from rl_preproc.graph.calls.replay import CallList, RecordedModule, measure
from rl_preproc.graph.distributions import Distribution
from rl_preproc.graph.networks import Network
from rl_preproc.graph.parts import Memory, TensorsByName
from rl_preproc.spaces import categories, examples, leaves, unnest

_FLOATS = {"float32": torch.float32, "float64": torch.float64}


class TorchModule(Network):
    rllib_names = (TORCH_MODULE,)

    def __init__(self, policy: Description) -> None:
        super().__init__(policy)
        settings = policy.network.settings
        self.space, self.action_space = policy.observation_space, policy.action_space
        self.input_type = settings["input_type"]
        if code := policy.network.code:
            self.module = copy.deepcopy(code.state)
            self.module.load_state_dict({name: torch.tensor(x) for name, x in policy.weights.items()}, strict=False)
        else:
            calls = CallList(settings["calls"], settings["output"])
            self.module = RecordedModule(calls, policy.weights, settings["parameters"], self.space)
            row = examples(self.space, "obs", 1, np.random.default_rng(0))
            inputs = as_inputs(self.space, {name: torch.tensor(x) for name, x in row.items()}, self.input_type)
            self.multiplications, self.width = measure(self.module, inputs)
        for name, weight in self.module.named_parameters():
            if weight.isnan().any():
                raise CheckpointError(f"the module has NaN in {name}, as after training diverged. Use earlier weights.")
        self.offers = set()
        if categories(self.action_space):
            self.distribution = Distribution(self.action_space)
            self.offers = {"dist_inputs"}

    def forward(self, obs: object, memory: Memory, wanted: Collection[str]) -> TensorsByName:
        inputs = as_inputs(self.space, unnest(self.space, "obs", obs), self.input_type)
        output = self.module(as_argument(self.space, inputs))
        if self.distribution:
            return {"dist_inputs": output.float()}
        return {"action": output.reshape(-1, *self.action_space.shape or ())}


def as_inputs(space: Space, obs: TensorsByName, input_type: str | None) -> TensorsByName:
    """Copies, since a module may change its input in place. With `input_type`, all but choices are of that type."""
    inputs = {}
    for leaf in leaves(space, "obs"):
        inputs[leaf.name] = obs[leaf.name].clone()
        if input_type and not categories(leaf.space):
            inputs[leaf.name] = inputs[leaf.name].to(_FLOATS[input_type])
    return inputs


def as_argument(space: Space, inputs: TensorsByName, name: str = "obs") -> Any:
    """The leaves nested as the env gives them, with a Dict's keys in the space's own order."""
    if isinstance(space, Dict):
        return {key: as_argument(part, inputs, f"{name}.{key}") for key, part in space.items()}
    if isinstance(space, Tuple):
        return tuple(as_argument(part, inputs, f"{name}.{index}") for index, part in enumerate(space))
    return inputs[name]
