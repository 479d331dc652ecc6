"""Unpickle for real. Only `trust_code=True` leads here."""

from __future__ import annotations

import contextlib
import dis
import io
import pickle
import types
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from rl_preproc.checkpoints import decoding
from rl_preproc.errors import CheckpointError, UnsupportedError, UntrustedCodeError
from rl_preproc.storage import Location

MappingFunction = Callable[[object, None], object]  # From an agent and its episode to a module's id.


class UnsupportedUntrusted(UntrustedCodeError, UnsupportedError):
    """A class without which not even the policy's description can be read."""


class _Missing:
    """Stands in for what cannot be imported, so that it matters only if the policy needs it."""

    label = reason = ""

    def __init__(self, *args: object, **kwargs: object) -> None: ...
    def __setstate__(self, state: object) -> None: ...
    def __setitem__(self, key: object, value: object) -> None: ...


class Trust:
    """Permission to run a checkpoint's code, with replacements for classes that have moved."""

    def __init__(self, classes: Mapping[str, type] | None = None) -> None:
        self.classes = dict(classes or {})

    def load(self, folder: Location, stem: str) -> Any:
        file = decoding.find(folder, stem)
        if file is None or ".msgp" in file.name:
            return decoding.load(folder, stem)
        with decoding.reading(file):
            return _Unpickler(decoding.read_bytes(file), self.classes).load()

    def mapped_module(self, mapping: Callable[[], MappingFunction], agent_id: object) -> str | None:
        """Ask the `policy_mapping_fn` that `mapping` loads. One that needs a live episode cannot answer."""
        # An id from the command line or a column is text, where the env may have had a number.
        forms = [agent_id]
        if isinstance(agent_id, str) and agent_id.isdecimal():
            forms.append(int(agent_id))
        answers: set[str] = set()
        for form in forms:
            with contextlib.suppress(Exception):
                function = mapping()
                # A mapping that draws at random, as in league play, has no one answer either.
                answers |= {str(function(form, None)) for _ in range(32)}
        return answers.pop() if len(answers) == 1 else None


def require_class(cls: type | None, label: str) -> type | None:
    missing = next((base for base in getattr(cls, "__mro__", ()) if issubclass(base, _Missing)), None)
    if missing:
        raise CheckpointError(
            f"the checkpoint's class {label} cannot be loaded: {missing.reason}. Make it importable or, if it "
            f"has moved, pass its replacement: classes={{{missing.label!r}: YourClass}}."
        )
    return cls


class _Unpickler(pickle.Unpickler):
    def __init__(self, content: bytes, classes: dict[str, type]) -> None:
        super().__init__(io.BytesIO(content))
        self._classes = classes

    def _replacement(self, module: str, name: str) -> type | None:
        return self._classes.get(f"{module}.{name}") or self._classes.get(name)

    def find_class(self, module: str, name: str) -> Any:
        if replacement := self._replacement(module, name):
            return replacement
        try:
            found = super().find_class(module, name)
        except (ImportError, AttributeError) as error:
            return type(name, (_Missing,), {"label": f"{module}.{name}", "reason": str(error)})
        hook = getattr(self, f"_on{name}", None) if "cloudpickle" in module else None
        return (lambda *args: hook(found, *args)) if hook else found

    # cloudpickle rebuilds what `__main__` defined through the functions below.

    def _on_make_skeleton_class(self, make: Any, meta: Any, name: str, *args: Any) -> Any:
        return self._replacement("__main__", name) or make(meta, name, *args)

    def _on_class_setstate(self, fill: Any, cls: type, state: Any) -> Any:
        return cls if cls in self._classes.values() else fill(cls, state)

    def _on_builtin_type(self, lookup: Any, name: str) -> Any:
        return _native_code if name == "CodeType" else lookup(name)

    def _on_make_function(self, make: Any, code: Any, *args: Any) -> Any:
        return make(code, *args) if code else _foreign_function

    def _on_function_setstate(self, fill: Any, function: Any, state: Any) -> Any:
        return None if function is _foreign_function else fill(function, state)


def _native_code(*args: Any) -> types.CodeType | None:
    """The code object, unless another Python compiled it: running that would crash the process."""
    try:
        code = types.CodeType(*args)
        opcodes = [instruction.opname for instruction in dis.get_instructions(code)]
    except Exception:
        return None
    # The interpreter blanks the cache slots that it expects, so other layouts come back changed.
    intact = code.co_code == next(arg for arg in args if isinstance(arg, bytes))
    resumes = "RESUME" in opcodes or "RESUME" not in dis.opmap
    all_known = not any(opcode == "CACHE" or opcode.startswith("<") for opcode in opcodes)
    return code if intact and resumes and all_known else None


def _foreign_function(*args: object, **kwargs: object) -> NoReturn:
    raise CheckpointError(
        "the checkpoint holds code from `__main__` that another Python version compiled. Use that version, "
        "or pass the class itself: classes={'ClassName': YourClass}."
    )
