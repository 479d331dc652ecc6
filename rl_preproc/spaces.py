"""Nested gymnasium spaces as flat, named leaves.

Inside the package a batch of nested values is a flat dict of arrays: the `position` part of a Dict
observation is "obs.position". Leaves come in RLlib's order, which sorts Dict keys.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Space, Tuple

if TYPE_CHECKING:
    import torch

Arrays = dict[str, np.ndarray]
Key = str | int  # Of a Dict's part, or a Tuple's.
Values = TypeVar("Values", np.ndarray, "torch.Tensor")


class Leaf(NamedTuple):
    name: str
    path: tuple[Key, ...]
    space: Any


def children(space: Space) -> list[tuple[Key, Space]] | None:
    """The (key, subspace) pairs of a Dict or Tuple; None for a leaf."""
    if isinstance(space, Dict):
        return sorted(space.spaces.items(), key=lambda item: item[0])
    return list(enumerate(space.spaces)) if isinstance(space, Tuple) else None


def leaves(space: Space, name: str, path: tuple[Key, ...] = ()) -> list[Leaf]:
    parts = children(space)
    if parts is None:
        return [Leaf(name, path, space)]
    return [leaf for key, part in parts for leaf in leaves(part, f"{name}.{key}", (*path, key))]


def nest(space: Space, name: str, flat: Mapping[str, object]) -> Any:
    """Rebuild the dicts and tuples of `space` from its named leaves."""
    parts = children(space)
    if parts is None:
        return flat[name]
    values = {key: nest(part, f"{name}.{key}", flat) for key, part in parts}
    return values if isinstance(space, Dict) else tuple(values.values())


def pick(value: Any, path: tuple[Key, ...]) -> Any:
    for key in path:
        value = value[key]
    return value


def unnest(space: Space, name: str, value: object) -> dict[str, Any]:
    return {leaf.name: pick(value, leaf.path) for leaf in leaves(space, name)}


def map_leaves(space: Space, change: Callable[[Any], Space]) -> Space:
    if isinstance(space, Dict):
        return Dict([(key, map_leaves(part, change)) for key, part in space.spaces.items()])
    if isinstance(space, Tuple):
        return Tuple([map_leaves(part, change) for part in space.spaces])
    return change(space)


def unbounded(shape: tuple[int, ...], dtype: Any = np.float32) -> Box:
    """A space that says only an array's shape and type."""
    return Box(-np.inf, np.inf, shape, dtype)


def fits_shape(found: tuple[int, ...], expected: tuple[int, ...]) -> bool:
    """Whether a row is flat or nested as expected. Other shapes of the same size may be transposed."""
    if math.prod(found) != math.prod(expected):
        return False
    return len(found) <= 1 or [n for n in found if n != 1] == [n for n in expected if n != 1]


def unsquash(raw: Values, low: Values, high: Values) -> Values:
    """Stretch arrays or tensors from [-1, 1] to a Box's bounds."""
    return low + (raw + 1) * (high - low) / 2


def categories(space: Space) -> list[int] | None:
    """The number of choices in each part of a Discrete or MultiDiscrete; None for other spaces."""
    if isinstance(space, Discrete):
        return [int(space.n)]
    return [int(n) for n in space.nvec.flat] if isinstance(space, MultiDiscrete) else None


def has_box(space: Space) -> bool:
    return any(isinstance(leaf.space, Box) for leaf in leaves(space, ""))


def flat_width(space: Space) -> int:
    """The length of a value once its discrete parts are one-hot and all parts lie in a row."""
    parts = [leaf.space for leaf in leaves(space, "")]
    return sum(map(_leaf_width, parts))


def _leaf_width(space: Space) -> int:
    if sizes := categories(space):
        return sum(sizes)
    return math.prod(space.shape or ())


def format_space(space: Space) -> str:
    """The structure of a space without its bounds. Spaces that read alike hold the same arrays."""
    if isinstance(space, Dict):
        return "Dict(" + ", ".join(f"{key}: {format_space(part)}" for key, part in children(space) or []) + ")"
    if isinstance(space, Tuple):
        return "Tuple(" + ", ".join(map(format_space, space.spaces)) + ")"
    if isinstance(space, Discrete):
        return f"Discrete({space.n}" + (f", start={space.start})" if space.start else ")")
    if isinstance(space, MultiDiscrete):
        return f"MultiDiscrete({space.nvec.tolist()})"
    return f"{type(space).__name__}{space.shape}"


def order_is_open(space: Dict) -> bool:
    """Whether the keys are unsorted, and yet values in sorted order would fit the parts in their own order."""
    parts = children(space) or []
    alike = [format_space(part) for _, part in parts] == list(map(format_space, space.values()))
    return alike and [key for key, _ in parts] != list(space.keys())


def examples(space: Space, name: str, rows: int, rng: np.random.Generator) -> Arrays:
    """Random valid rows of moderate size, for tracing and checking a graph."""
    batch = {}
    for leaf in leaves(space, name):
        part, shape = leaf.space, (rows, *leaf.space.shape)
        values: np.ndarray
        if isinstance(part, Box):
            centre = np.clip(np.zeros(part.shape), part.low, part.high)
            values = rng.uniform(np.maximum(part.low, centre - 2), np.minimum(part.high, centre + 2), shape)
            if part.dtype != bool and np.dtype(part.dtype).kind != "f":
                values = values.round()  # Or a mask of 0 and 1 would be all 0.
        else:
            counts = categories(part)
            sizes = np.reshape(counts, part.shape) if counts else 2
            values = rng.integers(0, sizes, shape) + getattr(part, "start", 0)
        batch[leaf.name] = values.astype(part.dtype)
    return batch
