"""Find the classes that an old-stack config names as its `custom_model`."""

from __future__ import annotations

import hashlib
import json
import pkgutil
import re
from collections.abc import Callable
from typing import Any

from rl_preproc.checkpoints import audit, decoding
from rl_preproc.checkpoints.description import Settings, UserCode
from rl_preproc.checkpoints.inert import Record
from rl_preproc.checkpoints.trusted import Trust, require_class
from rl_preproc.checkpoints.user_files import source_of
from rl_preproc.errors import CheckpointError, UnsupportedError

# SAC has a model config for its actor and one for its critics, beside the usual one.
MODEL_KEYS = ("model", "policy_model_config", "q_model_config")
_IMPORT_PATH = re.compile(r"[^\W\d]\w*(\.[^\W\d]\w*)+")


def read_custom_models(
    config: Settings, settings: Settings, trust: Trust | None, trusted_config: Callable[[Trust], Settings]
) -> UserCode | None:
    """The user's models, if there are any. The result's `kwargs` hold what to put into each model config."""
    models = {key: decoding.fields(config.get(key)) for key in MODEL_KEYS}
    models = {key: model for key, model in models.items() if model.get("custom_model")}
    if not models:
        return None
    label = audit.class_path(next(iter(models.values()))["custom_model"])
    content = json.dumps(decoding.to_json_types(settings), sort_keys=True).encode()
    if not trust:
        return UserCode(label, hashlib.sha256(content).hexdigest())

    def unpickled(key: str, option: str) -> object:
        return decoding.fields(trusted_config(trust)[key])[option]

    found: dict[str, object] = {}
    classes = []
    for key, model in models.items():
        saved, options = model["custom_model"], model.get("custom_model_config") or {}
        name = audit.class_path(saved)
        cls: Any = trust.classes.get(name) or trust.classes.get(name.rpartition(".")[2])
        if cls is None and isinstance(saved, str):
            cls = _named_class(name)
        elif cls is None:
            cls = unpickled(key, "custom_model") if isinstance(saved, Record) else saved
        _require_torch_model(require_class(cls, name), name)
        if _holds_objects(options):
            options = unpickled(key, "custom_model_config")
        by_path = key == "model" and isinstance(saved, str) and bool(_IMPORT_PATH.fullmatch(saved))
        found[key] = {"custom_model": cls, "custom_model_config": options, "named_by_path": by_path}
        classes.append(cls)
    return UserCode(label, hashlib.sha256(content + source_of(*classes)).hexdigest(), classes[0], kwargs=found)


def _named_class(name: str) -> type:
    # RLlib has no public way to read what ModelCatalog.register_custom_model wrote.
    from ray.tune.registry import RLLIB_MODEL, _global_registry

    if _global_registry.contains(RLLIB_MODEL, name):
        return _global_registry.get(RLLIB_MODEL, name)
    advice = f"Pass it: classes={{{name!r}: YourModel}} (--class {name}=module:YourModel)"
    if not _IMPORT_PATH.fullmatch(name):
        raise CheckpointError(
            f"the checkpoint holds only the name of its custom_model {name!r}, and no class is registered under it. "
            f"{advice}, or call ModelCatalog.register_custom_model first."
        )
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise CheckpointError(f"the custom_model {name} cannot be imported: {error}. {advice}.") from error


def _require_torch_model(cls: object, name: str) -> None:
    from ray.rllib.models.torch.torch_modelv2 import TorchModelV2

    if not isinstance(cls, type) or not issubclass(cls, TorchModelV2):
        raise UnsupportedError(
            f"the custom_model {name!r} is {cls!r}, which is not supported. Expected the subclass of TorchModelV2 "
            "that the policy was trained with."
        )


def _holds_objects(value: object) -> bool:
    """Whether reading it as data has left something out."""
    if isinstance(value, dict):
        return _holds_objects([*value, *value.values()])
    if isinstance(value, list | tuple):
        return any(map(_holds_objects, value))
    return isinstance(value, Record)
