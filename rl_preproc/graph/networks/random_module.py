"""RLlib's RandomRLModule, which draws from its action space even with `explore=False`."""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import Any

import numpy as np
import torch
import tree
from gymnasium.spaces import Box, Space

from rl_preproc.checkpoints.components import RANDOM_MODULE
from rl_preproc.checkpoints.description import Description
from rl_preproc.graph.distributions import Categorical, Distribution, Gaussian
from rl_preproc.graph.networks import Network
from rl_preproc.graph.parts import Memory, TensorsByName
from rl_preproc.spaces import categories, leaves


class _Choices(Categorical):
    def __init__(self, space: Any) -> None:
        super().__init__(space)
        self.start = np.ravel(space.start).tolist()

    def sample(self, x: torch.Tensor, noise: torch.Tensor) -> torch.Tensor:
        choice = super().sample(x, noise)
        return choice + choice.new_tensor(self.start)


class _Values(Gaussian):
    """Draws as gymnasium does: uniform between two bounds, exponential beyond one, and normal without any."""

    offers = frozenset({"sampled_action"})

    def __init__(self, space: Any) -> None:
        box = space if isinstance(space, Box) else Box(0, 1, space.shape, np.int8)  # A MultiBinary.
        super().__init__(box)
        self.is_whole = np.dtype(box.dtype).kind != "f"
        self.bounded = [box.bounded_below.ravel().tolist(), box.bounded_above.ravel().tolist()]
        self.low = np.where(box.bounded_below, box.low, 0).ravel().astype(float).tolist()
        self.high = (np.where(box.bounded_above, box.high, 0).ravel().astype(float) + self.is_whole).tolist()

    def sample(self, x: torch.Tensor, noise: torch.Tensor) -> torch.Tensor:
        uniform, low, high = noise[:, : self.size], noise.new_tensor(self.low), noise.new_tensor(self.high)
        has_low, has_high = (noise.new_tensor(mask) > 0 for mask in self.bounded)
        above_low = torch.where(has_high, low + uniform * (high - low), low - uniform.log())
        without_low = torch.where(has_high, high + uniform.log(), super().sample(x, noise))
        value = torch.where(has_low, above_low, without_low)
        if not self.is_whole:
            return value
        return torch.minimum(value.floor(), torch.where(has_high, high - 1, math.inf))


class _SpaceSample(Distribution):
    def head_for(self, space: Space) -> Categorical | Gaussian:
        return _Choices(space) if categories(space) else _Values(space)


class RandomModule(Network):
    """Its `action` is a draw from the same noise as `sampled_action`, so it follows `seed` and no other row."""

    rllib_names = (RANDOM_MODULE,)
    acts_at_random = True

    def __init__(self, policy: Description) -> None:
        super().__init__(policy)
        self.module = torch.nn.Module()
        self.distribution = _SpaceSample(policy.action_space)
        has_logits = all(categories(leaf.space) for leaf in leaves(policy.action_space, "action"))
        self.offers = {"dist_inputs"} if has_logits else set()

    def forward(self, obs: Any, memory: Memory, wanted: Collection[str]) -> TensorsByName:
        first = tree.flatten(obs)[0].float().unsqueeze(-1).flatten(1)[:, :1]
        return {"dist_inputs": torch.zeros_like(first).expand(-1, self.distribution.width)}
