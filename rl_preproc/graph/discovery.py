"""Find steps and networks by scanning their folders, so that a new one is a single file."""

from __future__ import annotations

import functools
import importlib
import inspect
import pkgutil
from typing import Any

from rl_preproc.checkpoints.description import Part
from rl_preproc.errors import UnsupportedError
from rl_preproc.graph.parts import Component

USER_CODE = "user code"


def class_for(part: Part, package: str, kind: str) -> Any:
    """The `Component` in one of the package's files whose `rllib_names` hold the part's."""
    name = part.name
    if part.code and not part.is_torch_module:
        name = part.settings.get("adapter", USER_CODE)
    found = _classes(package).get(name)
    if found is None:
        raise UnsupportedError(f"the {kind} {part.name} is not supported; docs/checkpoints.md lists what is.")
    return found


@functools.cache
def _classes(package: str) -> dict[str, type[Component]]:
    found: dict[str, type[Component]] = {}
    for file in pkgutil.iter_modules(importlib.import_module(package).__path__, f"{package}."):
        for _, cls in inspect.getmembers(importlib.import_module(file.name), inspect.isclass):
            if issubclass(cls, Component):
                found |= dict.fromkeys(vars(cls).get("rllib_names", ()), cls)  # Its own, and not a base's.
    return found
