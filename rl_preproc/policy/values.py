"""Check a user's array against a space, and bring it to the shape and type that a graph takes."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from gymnasium.spaces import MultiBinary, Space

from rl_preproc.errors import InputError
from rl_preproc.spaces import categories, fits_shape, format_space

NOT_FINITE = "makes the network give NaN or infinity, as values near float32's limit do. Mend or clip its values"
_NUMPY_READS = frozenset({np.ndarray, int, float, bool, np.float32, np.float64, np.int64})


def as_array(value: Any) -> np.ndarray:
    """`np.asarray` that also takes any torch tensor, and gives NaN for the masked values of a masked array."""
    if type(value) is np.ndarray:
        return value
    if hasattr(value, "detach"):
        tensor = value.detach().cpu()
        return (tensor.float() if str(tensor.dtype) == "torch.bfloat16" else tensor).numpy()
    if np.ma.is_masked(value):
        return np.ma.filled(value.astype(np.float64), np.nan)
    if isinstance(value, list) and not _NUMPY_READS.issuperset(map(type, value)):
        return np.asarray([as_array(row) for row in value])
    return np.asarray(value)


def conform(values: np.ndarray, space: Any, dtype: np.dtype, label: str) -> tuple[np.ndarray, np.ndarray | None]:
    """The values as `dtype`, and a mask of the rows that hold no valid value, or None if all do."""
    if values.shape[1:] != space.shape or not values.ndim:
        values = _reshaped(values, space, label)
    if values.dtype.kind not in "biuf":
        raise InputError(f"{label} holds values of type {values.dtype}, but {format_space(space)} needs numbers.")
    if dtype.kind == "f":
        if values.dtype != dtype:
            with np.errstate(over="ignore"):
                values = values.astype(dtype)
        good = np.isfinite(values)
        if dtype != space.dtype:  # Kept wide for a filter, but it must still be a value of the space's type.
            good &= np.abs(values) <= np.finfo(space.dtype).max
    elif values.dtype == dtype and not categories(space) and not isinstance(space, MultiBinary):
        return values, None
    else:
        low, high = _range(space, dtype)
        good = (values >= low) & (values <= high)
        if values.dtype.kind == "f":
            good &= values == np.floor(values)
            values = np.where(good, values, low)
        values = values.astype(dtype, copy=False)
    if np.count_nonzero(good) == good.size:
        return values, None
    return values, ~good.reshape(len(values), -1).all(1)


def expectation(space: Any) -> str:
    if space.dtype.kind == "f":
        return "finite numbers"
    low, high = _range(space, space.dtype)
    return f"whole numbers from {np.min(low)} to {np.max(high)} for {format_space(space)}"


def _range(space: Any, dtype: np.dtype) -> tuple[int | np.ndarray, int | np.ndarray]:
    if sizes := categories(space):
        return space.start, space.start + np.reshape(sizes, space.shape) - 1
    if isinstance(space, MultiBinary) or dtype.kind == "b":
        return 0, 1
    return np.iinfo(dtype).min, np.iinfo(dtype).max


def _reshaped(values: np.ndarray, space: Any, label: str) -> np.ndarray:
    if values.ndim and fits_shape(values.shape[1:], space.shape):
        return values.reshape(len(values), *space.shape)
    if values.shape == (0,):
        return values.reshape(0, *space.shape)
    if not values.ndim:
        raise InputError(f"{label} is a single number, but a batch is needed, with one for each row: [{values}].")
    raise wrong_shape(values.shape[1:], space, label)


def _format_shape(shape: tuple[int, ...]) -> str:
    if len(shape) > 1:
        return f"shape {shape}"
    size = math.prod(shape)
    return "1 value" if size == 1 else f"{size} values"


def wrong_shape(found: tuple[int, ...], space: Space, label: str) -> InputError:
    if (sizes := categories(space)) and math.prod(found) == sum(sizes):
        hint = "Pass the env's own whole numbers, not their one-hot form."
    elif label.startswith("column"):
        hint = 'If the values are spread over columns, pass them in order, as in obs_column=["x", "x_dot", ...].'
    else:
        hint = f"Pass a batch; for a single row add a leading axis, as in {label}[None]."
    return InputError(f"{label} has {_format_shape(found)} a row, but this policy takes {format_space(space)}. {hint}")
