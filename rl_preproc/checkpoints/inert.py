"""Read a pickle as data.

This interprets the pickle's instructions itself and never imports or calls what they name. Containers
and numeric NumPy arrays come back as themselves, and every other object as a `Record`.
"""

from __future__ import annotations

import math
import pickletools
import re
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rl_preproc.checkpoints import limits

_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
_LITERAL = re.compile(r"(BIN)?(INT[12]?|FLOAT)|LONG[14]?|(SHORT_)?(BIN)?(UNICODE|BYTES|STRING)8?|BYTEARRAY8")
_LITERALS = {op.name for op in pickletools.opcodes if _LITERAL.fullmatch(op.name)}


@dataclass(eq=False, repr=False)
class Record:
    """A global that the pickle names or, when `args` is set, the result of calling it."""

    name: str
    args: tuple[Any, ...] | None = None
    state: Any = None
    items: dict[Any, Any] = field(default_factory=dict)
    slot: int | None = None

    @property
    def label(self) -> str:
        """The name to show users; cloudpickle hides that of a class from `__main__` in its arguments."""
        if self.name.endswith("._make_skeleton_class") and self.args and isinstance(self.args[1], str):
            return f"__main__.{self.args[1]}"
        return self.name

    def __repr__(self) -> str:
        return f"<{self.label}>"


def numeric_dtype(code: str) -> np.dtype:
    if not re.fullmatch(r"[<>|=]?[biuf]\d", code):
        raise ValueError(f"arrays of type {code!r} are not read")
    return np.dtype(code)


def loads(content: bytes) -> Any:
    stack: list[Any] = []
    frames: list[list[Any]] = []
    memo: dict[Any, Any] = {}
    items: Any
    for count, (opcode, arg, _) in enumerate(pickletools.genops(content)):
        limits.require(count, limits.PICKLE_INSTRUCTIONS, "the number of pickle instructions")
        op = opcode.name
        if pickletools.markobject in opcode.stack_before:
            items, stack = stack, frames.pop()
        if op in _LITERALS:
            stack.append(arg)
        elif op in ("MEMOIZE", "PUT", "BINPUT", "LONG_BINPUT"):
            slot = len(memo) if arg is None else arg
            memo[slot] = stack[-1]
            if isinstance(stack[-1], Record):
                stack[-1].slot = slot
        elif op in ("GET", "BINGET", "LONG_BINGET"):
            stack.append(memo[arg])
        elif op in _CONSTANTS:
            stack.append(_CONSTANTS[op])
        elif op == "MARK":
            frames.append(stack)
            stack = []
        elif op == "EMPTY_DICT":
            stack.append({})
        elif op in ("EMPTY_LIST", "EMPTY_SET"):  # Sets stay lists: hashing hostile values can take for ever.
            stack.append([])
        elif op in ("TUPLE", "FROZENSET"):
            stack.append(tuple(items))
        elif op in ("EMPTY_TUPLE", "TUPLE1", "TUPLE2", "TUPLE3"):
            stack.append(_pop(stack, len(opcode.stack_before)))
        elif op in ("APPEND", "APPENDS", "ADDITEMS"):
            items = _pop(stack, 1) if op == "APPEND" else items
            if not isinstance(stack[-1], Record):
                stack[-1].extend(items)
        elif op in ("SETITEM", "SETITEMS"):
            items = _pop(stack, 2) if op == "SETITEM" else items
            target = stack[-1].items if isinstance(stack[-1], Record) else stack[-1]
            target.update(zip(map(_key, items[::2]), items[1::2]))
        elif op in ("GLOBAL", "STACK_GLOBAL"):
            stack.append(Record(".".join(arg.split(" ") if arg else _pop(stack, 2))))
        elif op in ("REDUCE", "NEWOBJ", "NEWOBJ_EX"):
            function, args, *_ = _pop(stack, len(opcode.stack_before))
            stack.append(_call(function, args))
        elif op == "BUILD":
            state = stack.pop()
            if isinstance(record := stack[-1], Record):
                stack[-1] = memo[record.slot] = _build(record, state)
                memo.pop(None, None)
        elif op == "POP":
            stack.pop()
        elif op == "STOP":
            break
        elif op not in ("PROTO", "FRAME", "POP_MARK"):
            raise ValueError(f"the pickle instruction {op} is not one that RLlib writes")
    return stack.pop()


def _pop(stack: list[Any], count: int) -> tuple[Any, ...]:
    return tuple([stack.pop() for _ in range(count)][::-1])


def _key(value: Any) -> Any:
    nested = isinstance(value, tuple) and any(isinstance(part, tuple) for part in value)
    return Record("tuple", value) if nested else value


def _call(function: Record, args: tuple[Any, ...]) -> Any:
    name = function.label
    if name in ("collections.OrderedDict", "collections.defaultdict"):
        return {}
    if name == "_codecs.encode":  # How protocol 2 spells bytes.
        return args[0].encode("latin1")
    if name.startswith("numpy.") and name.endswith(".scalar") and isinstance(args[0], np.dtype):
        return np.frombuffer(args[1], args[0])[0]
    if _is_frombuffer(name) and isinstance(args[1], np.dtype):
        if len(args) == 5 and args[4] is not None:  # NumPy 2.3 keeps the memory order of transposed arrays.
            return np.frombuffer(args[0], args[1]).reshape(args[2]).transpose(args[4])
        return np.frombuffer(args[0], args[1]).reshape(args[2], order=args[3])
    if name == "torch._utils._rebuild_tensor_v2":
        return _tensor(*args[:4]) if _is_float_storage(args[0]) and len(args[2]) <= 8 else Record(name, args)
    return Record(name, args)


def _is_frombuffer(name: str) -> bool:
    is_rays = name.startswith("ray.cloudpickle.") and name.endswith("._numpy_frombuffer")  # Until Ray 1.0.
    return is_rays or (name.startswith("numpy.") and name.endswith("._frombuffer"))


def _is_float_storage(storage: object) -> bool:
    if not isinstance(storage, Record) or storage.name != "torch.storage._load_from_bytes" or not storage.args:
        return False
    return b"torch\nFloatStorage\n" in storage.args[0][:512]


def _tensor(storage: Any, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
    """Ray 0.8 pickled torch's own tensors. A storage ends in its length and its values."""
    content, size = storage.args[0], math.prod(shape)
    start = len(content) - 4 * size
    fills_storage = offset == 0 and start >= 8 and int.from_bytes(content[start - 8 : start], "little") == size
    is_contiguous = all(n == 1 or strides[i] == math.prod(shape[i + 1 :]) for i, n in enumerate(shape))
    if not fills_storage or not is_contiguous:
        return Record("torch.Tensor")
    return np.frombuffer(content, "<f4", offset=start).reshape(shape)


def _build(record: Record, state: Any) -> Any:
    if record.name == "numpy.dtype" and record.args and record.args[0][0] in "biuf":
        return numeric_dtype(state[1] + record.args[0])
    if record.name.endswith("multiarray._reconstruct") and isinstance(state[2], np.dtype):
        _, shape, dtype, fortran, data = state
        return np.frombuffer(data, dtype).reshape(shape, order="F" if fortran else "C")
    record.state = state
    return record
