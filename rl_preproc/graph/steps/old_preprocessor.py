from __future__ import annotations

from typing import Any

import torch
from gymnasium.spaces import Dict, MultiDiscrete, Space, Tuple

from rl_preproc.checkpoints.description import OLD_PREPROCESSOR, Description, Part
from rl_preproc.errors import UnsupportedError
from rl_preproc.graph.parts import Memory, TensorsByName, flatten_leaf
from rl_preproc.graph.steps import Step
from rl_preproc.spaces import categories, children, order_is_open


class OldPreprocessor(Step):
    """The old stack's flattening, which has its own key order and honours `start`."""

    rllib_names = (OLD_PREPROCESSOR,)

    def __init__(self, part: Part, space: Space, policy: Description) -> None:
        super().__init__(part, space, policy)
        self.output_space = policy.network_space
        self.sorts = part.settings.get("dict_order") != "space"
        self.one_hot = part.settings.get("one_hot_multi_discrete", True)

    def forward(self, obs: TensorsByName, memory: Memory) -> TensorsByName:
        flat = _flatten(self.space, "obs", obs, self.sorts, self.one_hot)
        return {"obs": flat.reshape(-1, *self.output_space.shape or ())}


def _flatten(space: Any, name: str, obs: TensorsByName, sorts: bool, one_hot: bool) -> torch.Tensor:
    if isinstance(space, Dict | Tuple):
        # RLlib pairs a plain dict's values, sorted by key, with the parts in the space's own order. Where
        # those do not match up, the env must have given an OrderedDict in that order.
        own_order = isinstance(space, Dict) and not (sorts and order_is_open(space))
        parts = space.spaces.items() if own_order else children(space)  # type: ignore[union-attr]
        return torch.cat([_flatten(part, f"{name}.{key}", obs, sorts, one_hot) for key, part in parts or ()], 1)
    value = obs[name]
    if isinstance(space, MultiDiscrete) and not one_hot:  # Until Ray 1.2 it passed as numbers.
        return value.flatten(1).float()
    if categories(space):
        return flatten_leaf(space, value - value.new_tensor(space.start))
    # RLlib takes any array of these two shapes for Atari's screen or its memory.
    if space.shape == (210, 160, 3):
        raise UnsupportedError("the old stack's GenericPixelPreprocessor, for 210x160 images, is not supported.")
    return (value.float() - 128) / 128 if space.shape == (128,) else flatten_leaf(space, value)
