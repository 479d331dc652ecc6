"""What steps and networks share: their base class, the memory of an episode, and flattening."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass, field
from typing import Any, ClassVar

import numpy as np
import torch
import tree
from gymnasium.spaces import Space

from rl_preproc.spaces import Arrays, categories, leaves

TensorsByName = dict[str, Any]  # Tensors, but for the array of episodes that a user's connector may keep as state.


@dataclass
class Memory:
    state: TensorsByName
    _: KW_ONLY
    next_state: TensorsByName = field(default_factory=dict)
    along_time: bool = False  # The rows are successive steps of one episode, and the state has one row.
    started: Any = None  # 0.0 on an episode's first step, else 1.0.
    prev_action: TensorsByName = field(default_factory=dict)  # Before unsquashing; 0 on the first step.
    prev_reward: Any = None
    extra_columns: TensorsByName = field(default_factory=dict)  # What users' connectors add for their module.


class Component(torch.nn.Module):
    """A step or a network, which may carry state from one step of an episode to the next."""

    rllib_names: ClassVar[tuple[str, ...]] = ()  # The classes that it stands for.
    needs_prev_action = False
    needs_prev_reward = False
    runs_along_time = False  # Whether its state can pass through many steps in one call.

    def initial_state(self) -> Arrays:
        """The state of one row at the start of an episode."""
        return {}


def per_row(vector: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """A value a row, shaped to broadcast against `like`."""
    return vector.reshape(-1, *[1] * (like.dim() - 1))


def narrowed(obs: Any) -> Any:
    """Nested tensors as RLlib hands them to a model: floats as float32, and the rest as they are."""
    return tree.map_structure(lambda x: x.float() if x.is_floating_point() else x, obs)


def torch_dtype(dtype: np.dtype) -> torch.dtype:
    return torch.from_numpy(np.empty(0, dtype)).dtype


def flatten(space: Space, name: str, values: TensorsByName) -> torch.Tensor:
    """All leaves side by side as float32, the discrete ones one-hot."""
    return torch.cat([flatten_leaf(leaf.space, values[leaf.name]) for leaf in leaves(space, name)], 1)


def flatten_leaf(space: Any, value: torch.Tensor) -> torch.Tensor:
    sizes = categories(space)
    if sizes is None:
        return value.reshape(-1, torch.Size(space.shape).numel()).float()
    value = value.reshape(-1, len(sizes))
    # RLlib indexes with the value itself, so a negative one counts from the end.
    hot = [value[:, i : i + 1] % n == torch.arange(n, device=value.device) for i, n in enumerate(sizes)]
    return torch.cat(hot, 1).float()
