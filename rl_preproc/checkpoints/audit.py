"""Refuse, by name, the settings and classes that may have made a policy act in a way that is not reproduced."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import re
from collections.abc import Collection

from rl_preproc.checkpoints import decoding, known_settings
from rl_preproc.checkpoints.description import Settings
from rl_preproc.checkpoints.inert import Record
from rl_preproc.checkpoints.trusted import Trust
from rl_preproc.errors import UnsupportedError

_ALGORITHMS = ("APPO", "BC", "CQL", "DQN", "IMPALA", "IQL", "MARWIL", "PPO", "SAC", "TQC")
_NIGHTLY = (3, 0)
# RLlib's own classes for each role. Any other may change observations or actions, and leaves no trace of how.
_STOCK = {
    "env_runner_cls": (
        "SingleAgentEnvRunner",
        "MultiAgentEnvRunner",
        "OfflineSingleAgentEnvRunner",
        "RolloutWorker",
    ),
    "multi_rl_module_class": ("MultiRLModule", "MultiAgentRLModule"),
    "sample_collector": ("SimpleListCollector",),
    "connector pipeline": ("EnvToModulePipeline", "ModuleToEnvPipeline"),
}


def class_path(saved: object) -> str:
    """A class's dotted name, whether it was saved as a class, as a pickle's record of one, or as text."""
    if isinstance(saved, Record):
        return saved.label
    if isinstance(saved, type):
        return f"{saved.__module__}.{saved.__name__}"
    if isinstance(saved, str):
        return saved.removeprefix("<class '").removesuffix("'>")
    return f"<{type(saved).__name__}>"


def is_rllibs(path: str) -> bool:
    return path.startswith("ray.rllib.") and not path.startswith("ray.rllib.examples.")


def is_stock_class(role: str, saved: object, trust: Trust | None) -> bool:
    """Whether RLlib's own class fills the role. With `classes`, the user can say that theirs acts like it."""
    if saved is None:
        return True
    path = class_path(saved)
    if trust and (replacement := trust.classes.get(path) or trust.classes.get(path.rpartition(".")[2])):
        path = class_path(replacement)
    return is_rllibs(path) and path.rpartition(".")[2] in _STOCK[role]


def require_stock_class(role: str, saved: object, trust: Trust | None) -> None:
    if is_stock_class(role, saved, trust):
        return
    name = class_path(saved).rpartition(".")[2]
    stock = _STOCK[role][0]
    raise UnsupportedError(
        f"the checkpoint's {role} is {class_path(saved)}, which is not supported: it may change what the policy sees "
        f"or does. Expected RLlib's own {stock}. If it changes neither, say so with trust_code=True and "
        f"classes={{{name!r}: {stock}}}; otherwise train with those changes in a connector or an RLModule."
    )


def require_known(kind: str, settings: Settings, known: Collection[str], ray_version: str | None) -> None:
    """Refuse a setting in use that a Ray newer than `known_settings` brought.

    Up to that version, an unlisted key is one that Ray has dropped or that a user added. RLlib does not act on the
    latter, and the user's code that could is itself refused or run.
    """
    writer = _release(ray_version)
    if writer <= known_settings.NEWEST_RAY or writer == _NIGHTLY:
        return
    for key, value in settings.items():
        if key not in known and not _is_idle(key, value, writer):
            raise UnsupportedError(
                f"the checkpoint is from Ray {ray_version} and sets the {kind} setting {key!r}, whose effect on the "
                f"policy is not known to this release. Upgrade rl-preproc, and use Ray {ray_version} or later."
            )


def _is_idle(key: str, value: object, writer: tuple[int, ...]) -> bool:
    found = decoding.to_json_types(value)
    if _release(importlib.metadata.version("ray")) < writer:
        return not found
    defaults = [decoding.to_json_types(settings[key]) for settings in installed_defaults() if key in settings]
    is_the_users = not defaults
    return is_the_users or found in defaults


def installed_defaults() -> list[Settings]:
    """The installed Ray's default settings: each supported algorithm's, and those of both stacks' models."""
    from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
    from ray.rllib.models.catalog import MODEL_DEFAULTS

    found: list[Settings] = [MODEL_DEFAULTS, vars(DefaultModelConfig())]
    for name in _ALGORITHMS:
        module = f"ray.rllib.algorithms.{name.lower()}"
        if importlib.util.find_spec(module):
            config = getattr(importlib.import_module(module), f"{name}Config")()
            found += [{**config.to_dict(), **vars(config)}, config.model_config]
    return found


def _release(version: str | None) -> tuple[int, ...]:
    return tuple(int(number) for number in re.findall(r"\d+", version or "")[:2])
