from __future__ import annotations

from typing import Any

import torch
from gymnasium.spaces import Dict, Space, Tuple

from rl_preproc.checkpoints.description import Description, Part
from rl_preproc.errors import UnsupportedError
from rl_preproc.policy.parts import Memory, Tensors, flatten_leaf
from rl_preproc.policy.steps import Step
from rl_preproc.spaces import categories, children, describe


class OldPreprocessor(Step):
    """The old stack's flattening, which has its own key order and honours `start`."""

    names = ("ObsPreprocessor",)

    def __init__(self, part: Part, space: Space, policy: Description) -> None:
        super().__init__(part, space, policy)
        self.output_space = policy.network_space

    def forward(self, obs: Tensors, memory: Memory) -> Tensors:
        return {"obs": _flatten(self.space, "obs", obs).reshape(-1, *self.output_space.shape or ())}


def _flatten(space: Any, name: str, obs: Tensors) -> torch.Tensor:
    if isinstance(space, Dict | Tuple):
        parts, own = children(space) or [], list(space.spaces.items()) if isinstance(space, Dict) else None
        # RLlib pairs a plain dict's values, sorted by key, with the parts in the space's own order. Where
        # those do not match up, the env must have given an OrderedDict in that order.
        if own and [describe(part) for _, part in own] != [describe(part) for _, part in parts]:
            parts = own
        return torch.cat([_flatten(part, f"{name}.{key}", obs) for key, part in parts], 1)
    value = obs[name]
    if categories(space):
        return flatten_leaf(space, value - value.new_tensor(space.start))
    # RLlib takes any array of these two shapes for Atari's screen or its memory.
    if space.shape == (210, 160, 3):
        raise UnsupportedError("the old stack's GenericPixelPreprocessor, for 210x160 images, is not supported.")
    return (value.float() - 128) / 128 if space.shape == (128,) else flatten_leaf(space, value)
