"""Watch a module run, and write down the torch functions that lead from its input to its output."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode, resolve_name

from rl_preproc.graph.calls.vocabulary import (
    CONSTANTS,
    FUNCTIONS,
    Argument,
    Call,
    Function,
    arguments_of,
    references,
    tensors_in,
)
from rl_preproc.graph.parts import TensorsByName

is_recording = ContextVar("is_recording", default=False)

_NAMES: dict[Function, str] = {function: name for name, function in reversed(FUNCTIONS.items())}
# Uninitialised memory must not reach an answer.
_NAMES |= {torch.empty: "torch.zeros", torch.empty_like: "torch.zeros_like", torch.Tensor.new_empty: "Tensor.new_zeros"}
# A view needs a layout in memory, which may be another on another device.
_NAMES |= {torch.Tensor.view: "Tensor.reshape", torch.Tensor.view_as: "Tensor.reshape_as"}
# The same in effect, and they compile and run on any device.
_NAMES |= {torch.vdot: "torch.dot", torch.Tensor.cpu: "Tensor.contiguous"}
# Questions about a tensor whose answers do not depend on its values.
_METADATA = """
    __len__ cudnn_is_acceptable device dim dtype element_size get_device grad_fn is_complex is_contiguous is_cpu is_cuda
    is_floating_point is_leaf is_meta is_nested is_sparse layout ndim ndimension nelement numel requires_grad shape size
    stride
""".split()  # noqa: SIM905
_BRANCHES = "it reads the observation's values in Python, as `if x.any()`, `.item()` and `.numpy()` do"
_VARIES = "its steps change from one batch to the next, as with a loop over rows, NumPy or TorchScript"


class NotRecordable(Exception):
    """Its message completes "the module cannot be saved, because"."""


@dataclass
class Recording:
    calls: list[Call]
    output: Argument
    weights: dict[str, torch.Tensor]  # Those that the calls use.


@dataclass
class _Event:
    call: Call
    reads: set[int]  # Memory, by address, so that a write through a view counts.
    writes: set[int]
    fault: str | None  # Why it cannot be stored, should the output need it.


def record(
    module: torch.nn.Module, run: Callable[[TensorsByName], torch.Tensor], batch_of: Callable[[int], TensorsByName]
) -> Recording:
    """The calls that `run` makes with the module's weights, for any number of rows.

    It watches batches of two and of three rows: a whole number that differs between them follows the batch size.
    """
    two, three = (_Recorder(module, batch_of(rows)).watch(run) for rows in (2, 3))
    calls = _for_any_rows(two.calls, three.calls)
    output = _for_any_rows(two.output, three.output)
    for name, weight in two.weights.items():
        if not np.array_equal(weight.detach(), three.weights[name].detach(), equal_nan=True):
            raise NotRecordable(_VARIES)
    return Recording(calls, output, two.weights)


def _for_any_rows(two: Argument, three: Argument) -> Argument:
    if repr(two) == repr(three):  # Unlike ==, it takes NaN for NaN.
        return two
    if type(two) is int and type(three) is int:
        slope = three - two
        return {"rows": [slope, two - 2 * slope]}
    if isinstance(two, list) and isinstance(three, list) and len(two) == len(three):
        return list(map(_for_any_rows, two, three))
    if isinstance(two, dict) and isinstance(three, dict) and two.keys() == three.keys() and "result" not in two:
        return {key: _for_any_rows(two[key], three[key]) for key in two}
    raise NotRecordable(_VARIES)


@contextmanager
def _recording() -> Iterator[None]:
    """Turn off the checks of values in our layers and in torch's distributions, which change no answer."""
    distribution = torch.distributions.Distribution
    with ExitStack() as stack:
        stack.callback(is_recording.reset, is_recording.set(True))
        stack.callback(distribution.set_default_validate_args, distribution._validate_args)
        distribution.set_default_validate_args(False)
        yield


def _memory(tensors: Iterable[torch.Tensor]) -> set[int]:
    return {tensor.untyped_storage().data_ptr() for tensor in tensors if tensor.numel()}


def _label(function: Function) -> str:
    return (resolve_name(function) or function.__name__).removesuffix(".__get__")


class _Recorder(TorchFunctionMode):
    def __init__(self, module: torch.nn.Module, inputs: TensorsByName) -> None:
        super().__init__()
        self.inputs = inputs
        self.weights: dict[str, torch.Tensor] = dict([*module.named_parameters(), *module.named_buffers()])
        self.origins: dict[int, Argument] = {id(x): {"weight": name} for name, x in self.weights.items()}
        self.origins |= {id(x): {"input": name} for name, x in inputs.items()}
        self.observed = _memory(inputs.values())  # All that depends on the observation's values.
        self.events: list[_Event] = []
        self.kept: list[torch.Tensor] = []  # So that no id and no address is used twice.
        self.fault: str | None = None  # Noted, not raised, since the module may catch exceptions.

    def watch(self, run: Callable[[TensorsByName], torch.Tensor]) -> Recording:
        with _recording(), self:
            result = run(self.inputs)
        if self.fault:
            raise NotRecordable(self.fault)
        output = self._encode(result)
        calls = self._needed_calls(output, _memory([result]))
        arguments = [output, *map(arguments_of, calls)]
        used = [reference["weight"] for reference in references(arguments, "weight")]
        return Recording(calls, output, {name: self.weights[name] for name in used})

    def __torch_function__(
        self, function: Function, types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> object:
        kwargs = kwargs or {}
        if _label(function).rpartition(".")[2] in _METADATA:
            return function(*args, **kwargs)
        given = tensors_in([args, kwargs])
        versions = [x._version for x in given]
        with torch.inference_mode(False), torch.no_grad():  # Inference mode does not count writes.
            result = function(*args, **kwargs)
        if function in (torch.tensor, torch.as_tensor, torch.asarray) and not given:
            return result  # A literal, which is stored as a weight where it is used.

        made = tensors_in(result)
        writes = _memory(x for x, version in zip(given, versions) if x._version != version)
        if self._is_observed(given):
            self.fault = self.fault or self._fault_of(function, args, kwargs, does_nothing=not made and not writes)
            self.observed |= _memory(made) | writes
        call, fault = self._as_call(function, args, kwargs)
        for position, tensor in enumerate(made):
            self.origins[id(tensor)] = {"result": [len(self.events), position]}
        self.events.append(_Event(call, _memory(given), writes, fault))
        self.kept += given + made
        return result

    def _is_observed(self, value: object) -> bool:
        return not self.observed.isdisjoint(_memory(tensors_in(value)))

    def _fault_of(
        self, function: Function, args: Sequence[Any], kwargs: dict[str, Any], does_nothing: bool
    ) -> str | None:
        """Why this use of the observation may let its values steer Python, which no list of calls can follow."""
        scalars = [x for x in tensors_in([args, kwargs]) if x.dim() == 0]
        if does_nothing or self._is_observed(scalars):
            return _BRANCHES
        if function not in _NAMES:
            return _unknown(function)
        if self._has_open_shape(_NAMES[function].rpartition(".")[2], [*args, *kwargs.values()]):
            return (
                f"the shape that {_label(function)} gives depends on the observation's values. Use torch.where(mask, "
                "a, b) in place of x[mask], and give one_hot its num_classes"
            )
        return None

    def _has_open_shape(self, name: str, arguments: list[Any]) -> bool:
        if name == "__getitem__":
            return self._is_observed([x for x in tensors_in(arguments[1]) if x.dtype in (torch.bool, torch.uint8)])
        if name in ("where", "one_hot"):
            return len(arguments) == 1 or (name == "one_hot" and arguments[1] == -1)
        if name == "repeat_interleave":
            return len(arguments) == 1 or self._is_observed(arguments[1:])
        return False

    def _as_call(self, function: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Call, str | None]:
        try:
            if function not in _NAMES:
                raise NotRecordable(_unknown(function))
            if function is torch.Tensor.__getitem__:
                args = (args[0], self._masks_as_positions(args[1]))
            encoded = {key: self._encode(value) for key, value in kwargs.items()}
            return Call(function=_NAMES[function], args=self._encode(list(args)), kwargs=encoded), None
        except NotRecordable as error:
            return Call(function="", args=[], kwargs={}), str(error)

    def _masks_as_positions(self, index: object) -> object:
        """A fixed choice of columns as their numbers, which tell the result's shape without being read."""
        if isinstance(index, tuple):
            return tuple(map(self._masks_as_positions, index))
        if isinstance(index, torch.Tensor) and index.dtype == torch.bool and index.dim() == 1:
            return index.nonzero().flatten()
        return index

    def _encode(self, value: object) -> Argument:
        if isinstance(value, torch.Tensor):
            return dict(self.origins.get(id(value)) or self._as_weight(value))
        if isinstance(value, np.ndarray | np.generic):
            return value.tolist()
        if isinstance(value, torch.device) or value == "cpu":
            return {"device": None}
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, list | range):
            return [self._encode(part) for part in value]
        if isinstance(value, tuple):
            return {"tuple": self._encode(list(value))}
        if isinstance(value, slice):
            return {"slice": self._encode([value.start, value.stop, value.step])}
        for name, constant in CONSTANTS.items():
            if value is constant:
                return {"constant": name}
        raise NotRecordable(f"it passes {value!r} to torch, which a saved policy cannot hold")

    def _as_weight(self, tensor: torch.Tensor) -> Argument:
        """A tensor from elsewhere: a plain attribute, a global or a literal."""
        name = f"_constant_{len(self.weights)}"
        self.weights[name] = tensor
        self.origins[id(tensor)] = {"weight": name}
        return self.origins[id(tensor)]

    def _needed_calls(self, output: Argument, memory: set[int]) -> list[Call]:
        """The calls that the output depends on. Their references, and the output's, are numbered anew."""
        needed = {reference["result"][0] for reference in references(output, "result")}
        weights = _memory(self.weights.values())
        for index, event in reversed(list(enumerate(self.events))):
            if index not in needed and event.writes.isdisjoint(memory):
                continue
            if event.fault:
                raise NotRecordable(event.fault)
            if event.writes & weights:
                raise NotRecordable("it writes to one of its own tensors as it runs")
            needed.add(index)
            needed |= {reference["result"][0] for reference in references(arguments_of(event.call), "result")}
            memory = memory | event.reads
        numbers = {old: new for new, old in enumerate(sorted(needed))}
        calls = [self.events[index].call for index in numbers]
        for reference in references([output, *map(arguments_of, calls)], "result"):
            index, position = reference["result"]
            reference["result"] = [numbers[index], position]
        return calls


def _unknown(function: Function) -> str:
    return f"it calls {_label(function)}, which is not among the functions that a saved policy may hold"
