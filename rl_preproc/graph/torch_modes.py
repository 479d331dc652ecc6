"""Ways to run RLlib's and users' modules that their own code does not allow for."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode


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


def _widened(argument: object) -> object:
    return torch.float64 if argument is torch.float32 else argument
