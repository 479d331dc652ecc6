"""Ways to run RLlib's and users' modules that their own code does not allow for."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_SMALL_INTEGERS = (torch.int8, torch.uint8, torch.int16)
_INTEGERS = (*_SMALL_INTEGERS, torch.int32, torch.int64, torch.bool)
_GIVE_FLOATS = ("log", "log2", "log10", "log1p", "exp", "sqrt", "rsqrt", "sigmoid", "tanh", "sin", "cos", "reciprocal")
_COMPARE = ("eq", "ne", "lt", "le", "gt", "ge")


class KeepGradients(TorchFunctionMode):
    """Tracks gradients even under `torch.no_grad`, which an RLModule enters when it acts."""

    def __torch_function__(
        self, function: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> object:
        with torch.enable_grad():
            return function(*args, **(kwargs or {}))


class InFloat64(TorchFunctionMode):
    """Gives float64 wherever float32 is asked for, as RLlib's models do with their input."""

    def __torch_function__(
        self, function: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> object:
        if function is torch.Tensor.float:
            function = torch.Tensor.double
        result = function(*map(_widened, args), **{key: _widened(x) for key, x in (kwargs or {}).items()})
        if isinstance(result, torch.Tensor) and result.dtype == torch.float32:
            return result.double()
        return result


class ExplicitCasts(TorchFunctionMode):
    """Casts integers, such as an int8 action mask, where torch does so unseen and ONNX would be left without."""

    def __torch_function__(
        self, function: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> object:
        name, kwargs = getattr(function, "__name__", "").strip("_"), kwargs or {}
        if name in _GIVE_FLOATS and args and _has_type(args[0], _INTEGERS):
            args = (args[0].float(), *args[1:])
        elif name in _COMPARE:
            args = [x.long() if _has_type(x, _SMALL_INTEGERS) else x for x in args]
        return function(*args, **kwargs)


def _has_type(value: object, dtypes: Sequence[torch.dtype]) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype in dtypes


def _widened(argument: object) -> object:
    return torch.float64 if argument is torch.float32 else argument
