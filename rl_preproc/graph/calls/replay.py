"""Run a stored list of calls as a torch module."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium.spaces import Space

from rl_preproc.checkpoints import limits
from rl_preproc.errors import CheckpointError, UnsupportedError
from rl_preproc.graph.calls.vocabulary import (
    CONSTANTS,
    FUNCTIONS,
    NEED_A_DEVICE,
    Argument,
    Call,
    Function,
    arguments_of,
    references,
    tensors_in,
)
from rl_preproc.graph.parts import TensorsByName
from rl_preproc.spaces import unnest

_Observer = Callable[[Call, list[Any], list[torch.Tensor]], None]  # Sees a call, its arguments and its results.


class Size(NamedTuple):
    """Of the work for one row."""

    multiplications: int
    width: int  # The values in the widest layer.


def _rms_norm(
    x: torch.Tensor, normalized_shape: Sequence[int], weight: torch.Tensor | None = None, eps: float | None = None
) -> torch.Tensor:
    """torch's own has no form in ONNX."""
    if eps is None:
        eps = torch.finfo(x.dtype).eps
    x = x * torch.rsqrt(x.square().mean(tuple(range(-len(normalized_shape), 0)), keepdim=True) + eps)
    return x if weight is None else x * weight


def _function(name: str) -> Function:
    return _rms_norm if name.endswith(".rms_norm") else FUNCTIONS[name]


class CallList:
    def __init__(self, calls: list[Call], output: Argument) -> None:
        limits.require(len(calls), limits.TORCH_CALLS, "the number of calls in a module")
        for call in calls:
            if call["function"] not in FUNCTIONS:
                raise UnsupportedError(
                    f"the saved module calls {call['function']!r}, which is not among the functions that a saved "
                    "policy may hold. If a later release or a later torch wrote it, upgrade that."
                )
        self.calls, self.output = calls, output
        last_use: dict[int, int] = {}
        for index, arguments in enumerate([*map(arguments_of, calls), output]):
            last_use |= {reference["result"][0]: index for reference in references(arguments, "result")}
        self.spent_after: dict[int, list[int]] = defaultdict(list)
        for earlier, index in last_use.items():
            self.spent_after[index].append(earlier)

    def run(
        self, inputs: TensorsByName, weight: Callable[[str], torch.Tensor], observer: _Observer | None = None
    ) -> torch.Tensor:
        first = next(iter(inputs.values()))
        results: dict[int, list[torch.Tensor]] = {}

        def decode(argument: Argument) -> Any:
            match argument:
                case {"result": [index, position]}:
                    return results[index][position]
                case {"weight": name}:
                    return weight(name)
                case {"input": name}:
                    return inputs[name]
                case {"rows": [slope, offset]}:
                    return slope * first.shape[0] + offset
                case {"tuple": parts}:
                    return tuple(decode(parts))
                case {"slice": parts}:
                    return slice(*decode(parts))
                case {"constant": name}:
                    return CONSTANTS[name]
                case {"device": _}:
                    return first.device
                case dict():
                    raise CheckpointError(f"the saved module has the unknown argument {list(argument)}. Save it again.")
                case list():
                    return [decode(part) for part in argument]
            return argument

        for index, call in enumerate(self.calls):
            args = decode(call["args"])
            kwargs = {key: decode(value) for key, value in call["kwargs"].items()}
            if "device" in kwargs or call["function"] in NEED_A_DEVICE:
                kwargs["device"] = first.device
            results[index] = tensors_in(_function(call["function"])(*args, **kwargs))
            if observer:
                observer(call, args, results[index])
            for earlier in self.spent_after.get(index, ()):
                del results[earlier]
        return decode(self.output)


class RecordedModule(torch.nn.Module):
    """Computes what the module that was recorded did, from raw observations, with weights of the same names."""

    def __init__(
        self, calls: CallList, weights: dict[str, np.ndarray], parameters: Collection[str], space: Space
    ) -> None:
        super().__init__()
        self._call_list, self._observation_space = calls, space
        for name, values in weights.items():
            *path, last = name.split(".")
            owner = self._container(path)
            if name in parameters:
                owner.register_parameter(last, torch.nn.Parameter(torch.tensor(values)))
            else:
                owner.register_buffer(last, torch.tensor(values))
        self._getters = {name: attrgetter(name) for name in weights}

    def _container(self, path: list[str]) -> torch.nn.Module:
        owner: torch.nn.Module = self
        for name in path:
            if not hasattr(owner, name):
                owner.add_module(name, torch.nn.Module())
            owner = owner.get_submodule(name)
        return owner

    def _weight_named(self, name: str) -> torch.Tensor:
        return self._getters[name](self)

    def forward(self, obs: object) -> torch.Tensor:
        return self._call_list.run(unnest(self._observation_space, "obs", obs), self._weight_named)


def measure(module: RecordedModule, row: TensorsByName) -> Size:
    """Run one row on tensors that have no memory, which stops an absurd size before it is allocated."""
    multiplications = width = total = 0

    def note(call: Call, args: list[Any], results: list[torch.Tensor]) -> None:
        nonlocal multiplications, width, total
        total += sum(x.numel() for x in results)
        limits.require(total, limits.TORCH_VALUES, "the number of values that a module computes for one row")
        if not results or results[0].shape[:1] != (1,):
            return
        values = results[0].numel()
        width = max(width, values)
        name = call["function"].rpartition(".")[2]
        if name.startswith(("linear", "conv")) and len(args) > 1:
            multiplications += values * args[1].shape[1:].numel()
        elif name in ("matmul", "mm", "bmm") and args:
            multiplications += values * args[0].shape[-1]

    def shape_of(name: str) -> torch.Tensor:
        return module._weight_named(name).to("meta")

    module._call_list.run({name: x.to("meta") for name, x in row.items()}, shape_of, note)
    return Size(multiplications, width)
