"""The source files of a user's class, which other machines lack and which may be edited."""

from __future__ import annotations

import contextlib
import inspect
import pickle
import sys
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

from rl_preproc.errors import CheckpointError

_LIBRARIES = {"ray", "torch", "rl_preproc", *sys.stdlib_module_names}


def _is_local(module: ModuleType | None) -> bool:
    return "-packages" not in (getattr(module, "__file__", None) or "-packages")


def source_of(*classes: type | None) -> bytes:
    """The files that define these classes and their bases, with the local files that those use."""
    bases = [base for cls in classes for base in getattr(cls, "__mro__", ())]
    # A class that was pickled by value has its code in the checkpoint, and not in the module that it names.
    homes = {base: inspect.getmodule(base) for base in bases}
    waiting = [home for base, home in homes.items() if getattr(home, base.__name__, None) is base]
    texts: dict[str, str] = {}
    while waiting:
        module: Any = waiting.pop()
        if module.__name__ in texts or module.__name__.partition(".")[0] in _LIBRARIES:
            continue
        texts[module.__name__] = ""
        with contextlib.suppress(OSError, TypeError):  # A notebook or a compiled module has no file to read.
            texts[module.__name__] = inspect.getsource(module)
        used = [x for x in vars(module).values() if isinstance(x, ModuleType | FunctionType | type)]
        waiting += filter(_is_local, map(inspect.getmodule, used))
    return "".join(text for _, text in sorted(texts.items())).encode()


def ship(cls: type, fields: dict[str, object]) -> bytes:
    """Pickle a user's class for other machines, with the code of its file unless that is installed."""
    from ray import cloudpickle

    module = sys.modules.get(cls.__module__)
    if not _is_local(module) or cls.__module__ in cloudpickle.cloudpickle.list_registry_pickle_by_value():
        return cloudpickle.dumps(fields)
    cloudpickle.register_pickle_by_value(module)
    try:
        return cloudpickle.dumps(fields)
    finally:
        cloudpickle.unregister_pickle_by_value(module)


def unship(label: str, content: bytes, build: Callable[..., object]) -> object:
    try:
        return build(**pickle.loads(content))
    except ImportError as error:
        raise CheckpointError(
            f"{label} needs the module {error.name!r}, which this worker cannot import. Install it on every "
            "node, or ship it: ray.init(runtime_env={'py_modules': [the_module]})."
        ) from error
