"""Check the tensors that a layer is given, and bring them to the shapes and types that a graph takes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from rl_preproc.errors import InputError
from rl_preproc.graph import names
from rl_preproc.graph.calls.recorder import is_recording
from rl_preproc.graph.parts import TensorsByName, torch_dtype
from rl_preproc.policy.values import expectation, wrong_shape
from rl_preproc.spaces import Leaf, categories, fits_shape, format_space, pick


def read(
    parts: list[Leaf], value: object, label: str, device: torch.device, keeps_float64: bool = False
) -> TensorsByName:
    """The leaves of a batch, without breaking their gradients."""
    feed = {}
    for leaf in parts:
        name = ".".join(map(str, (label, *leaf.path)))
        try:
            if leaf.path and isinstance(value, torch.Tensor | np.ndarray):
                raise TypeError("found one array in place of a dict or tuple")
            tensor = _as_tensor(pick(value, leaf.path), device)
        except (LookupError, TypeError, ValueError) as error:
            raise InputError(
                f"cannot read {name} as a batch of {format_space(leaf.space)} ({type(error).__name__}: {error}). Pass "
                "a tensor with a row axis, or for a Dict or Tuple space a dict or tuple of them."
            ) from error
        feed[leaf.name] = _typed(_shaped(tensor, leaf.space, name), leaf.space, name, keeps_float64)
    return feed


def read_state(initial: TensorsByName, state: object, device: torch.device) -> TensorsByName:
    feed = {}
    for key, start in initial.items():
        if not isinstance(state, Mapping) or key not in state or np.shape(state[key]) != start.shape:
            raise InputError(
                f"state must be a dict that has {key!r} with shape {tuple(start.shape)}. Pass the last result's "
                "state, or layer.initial_state(rows)."
            )
        feed[names.STATE_IN + key] = _as_tensor(state[key], device).to(start.dtype)
    return feed


def _as_tensor(value: object, device: torch.device) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value.to(device)
    return torch.from_numpy(np.array(value)).to(device)  # Through NumPy, which keeps all digits of a Python float.


def _shaped(tensor: torch.Tensor, space: Any, label: str) -> torch.Tensor:
    if tensor.dim() == 0:
        raise InputError(f"{label} is a single number, but a batch is needed, with one for each row.")
    row = tuple(tensor.shape[1:])
    if row == space.shape:
        return tensor
    if not fits_shape(row, space.shape):
        raise wrong_shape(row, space, label)
    return tensor.reshape(tensor.shape[0], *space.shape)


def _typed(tensor: torch.Tensor, space: Any, label: str, keeps_float64: bool) -> torch.Tensor:
    dtype = torch_dtype(space.dtype)
    if categories(space):
        _check_choices(tensor, space, label)
        return tensor.to(dtype)
    if keeps_float64 and tensor.dtype == torch.float64:
        return tensor
    if tensor.is_floating_point() and not dtype.is_floating_point:
        return tensor.float()  # Pixels that come as floats stay floats, so that they can have a gradient.
    return tensor.to(dtype)


def _check_choices(tensor: torch.Tensor, space: Any, label: str) -> None:
    """One-hot encoding would quietly turn a choice that is out of range into another."""
    if is_recording.get() or torch.jit.is_tracing() or torch.compiler.is_compiling():
        return  # A trace cannot hold a check of values.
    low = torch.tensor(space.start, device=tensor.device)
    counts = torch.tensor(categories(space), device=tensor.device).reshape(space.shape)
    bad = (tensor < low) | (tensor >= low + counts) | (tensor != tensor.long())
    if bad.any():
        row = int(bad.nonzero()[0, 0])
        raise InputError(f"{label} has {tensor[row].tolist()} in row {row}, but needs {expectation(space)}.")
