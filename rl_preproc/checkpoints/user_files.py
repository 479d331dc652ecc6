"""The source files of a user's class, which other machines lack and which may be edited."""

from __future__ import annotations

import pickle
import sys
from collections.abc import Callable
from typing import Any

from rl_preproc.errors import CheckpointError


def ship(cls: type, fields: dict[str, Any]) -> bytes:
    """Pickle a user's class for other machines, with the code of its file unless that is installed."""
    from ray import cloudpickle

    module = sys.modules.get(cls.__module__)
    local = "-packages" not in (getattr(module, "__file__", None) or "-packages")
    if not local or cls.__module__ in cloudpickle.cloudpickle.list_registry_pickle_by_value():
        return cloudpickle.dumps(fields)
    cloudpickle.register_pickle_by_value(module)
    try:
        return cloudpickle.dumps(fields)
    finally:
        cloudpickle.unregister_pickle_by_value(module)


def unship(label: str, content: bytes, build: Callable[..., Any]) -> Any:
    try:
        return build(**pickle.loads(content))
    except ImportError as error:
        raise CheckpointError(
            f"{label} needs the module {error.name!r}, which this worker cannot import. Install it on every "
            "node, or ship it: ray.init(runtime_env={'py_modules': [the_module]})."
        ) from error
