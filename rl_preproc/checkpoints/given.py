"""What a user says of a checkpoint whose files lack its config or its spaces."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from gymnasium.spaces import Space

from rl_preproc.checkpoints import decoding
from rl_preproc.checkpoints.description import Description, Settings
from rl_preproc.errors import InputError

_SPACES = ("observation_space", "action_space")


@dataclass(frozen=True)
class Given:
    config: Mapping[str, object] | None = None
    observation_space: Space | None = None
    action_space: Space | None = None

    def __post_init__(self) -> None:
        if self.config is not None and not isinstance(self.config, Mapping):
            raise InputError(
                f"config is a {type(self.config).__name__}; expected the dict of settings that training was given, "
                "or {} for RLlib's defaults."
            )
        for name in _SPACES:
            space = getattr(self, name)
            if space is not None and not isinstance(space, Space):
                raise InputError(f"{name} is {space!r}; expected a gymnasium space, such as env.{name}.")

    def require_same_spaces(self, policy: Description) -> None:
        for name in _SPACES:
            given, saved = getattr(self, name), getattr(policy, name)
            if given is not None and given != saved:
                raise InputError(f"{name} is {given}, but the checkpoint was trained with {saved}; leave it out.")

    def require_same_config(self, saved: Settings) -> None:
        """Beside a whole saved config, a given one can only repeat it."""
        _require_same(self.config or {}, saved, "config")


def _require_same(given: Mapping[str, object], saved: Settings, path: str) -> None:
    for key, value in given.items():
        if key not in saved:
            continue
        if isinstance(value, Mapping) and isinstance(saved[key], dict):
            _require_same(value, saved[key], f"{path}[{key!r}]")
            continue
        found, expected = decoding.to_json_types(value), decoding.to_json_types(saved[key])
        is_object = "<" in f"{found}{expected}"  # Classes and functions are known by name only.
        if found != expected and not is_object:
            raise InputError(
                f"{path}[{key!r}] is {found!r}, but the checkpoint was trained with {expected!r}. "
                "It holds its whole config; leave config out."
            )
