"""Spaces from their two saved forms, a pickled object and RLlib's dict, and back to that dict."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces

from rl_preproc.checkpoints import decoding, limits
from rl_preproc.checkpoints.inert import Record
from rl_preproc.checkpoints.trusted import UnsupportedUntrusted, require_class
from rl_preproc.errors import UnsupportedError

_BASES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary, spaces.Dict, spaces.Tuple)


def read_space(saved: Any, unpickled: Callable[[], object] | None = None) -> spaces.Space:
    """`unpickled` loads the same space for real, which shows what a class of the user's derives from."""
    try:
        return _read_space(saved)
    except UnsupportedUntrusted:
        if unpickled is None:
            raise
        return _read_space(unpickled())


def dict_parts(saved: Any) -> dict[Any, Any] | None:
    """A saved Dict's parts, still unread. None for any other space."""
    state = saved.state if isinstance(saved, Record) else saved
    parts = state.get("spaces") if isinstance(state, dict) else None
    return parts if isinstance(parts, dict) else None


def _kind_and_state(saved: Any) -> tuple[str, Any]:
    if isinstance(saved, dict):
        return saved["space"].replace("-", ""), saved
    if not isinstance(saved, Record):
        require_class(type(saved), type(saved).__name__)
        base = next((base for base in _BASES if isinstance(saved, base)), None)
        return base.__name__.lower() if base else type(saved).__name__, vars(saved)
    if saved.name.startswith(("gymnasium.spaces.", "gym.spaces.")):
        return saved.name.rpartition(".")[2].lower(), saved.state
    if saved.name.startswith("ray.rllib.utils.spaces."):
        return saved.label, saved.state
    raise UnsupportedUntrusted(
        f"the space {saved.label} is its author's class, and loading that runs code. If it is a subclass of Box, "
        "Discrete or another supported space, and you trust the checkpoint, pass trust_code=True (--trust-code)."
    )


def _read_space(saved: Any) -> spaces.Space:
    seen = itertools.count()

    def read(saved: Any, depth: int) -> spaces.Space:
        limits.require(depth, limits.NESTING, "the nesting of a space")
        limits.require(next(seen), limits.SETTING_VALUES, "the number of parts in a space")
        kind, state = _kind_and_state(saved)
        if kind == "dict":
            return spaces.Dict([(key, read(part, depth + 1)) for key, part in state["spaces"].items()])
        if kind == "tuple":
            return spaces.Tuple([read(part, depth + 1) for part in state["spaces"]])
        return _leaf(kind, state)

    return read(saved, 0)


def _leaf(kind: str, state: dict[str, Any]) -> spaces.Space:
    if kind == "box":
        low, high = decoding.array(state["low"]), decoding.array(state["high"])
        return spaces.Box(low, high, dtype=low.dtype.type)
    if kind not in ("discrete", "multidiscrete", "multibinary"):
        raise UnsupportedError(
            f"the space {kind} is not supported; Box, Discrete, MultiDiscrete, MultiBinary, Dict and Tuple are."
        )
    sizes = decoding.array(state["nvec"]) if kind == "multidiscrete" else np.array(decoding.to_json_types(state["n"]))
    total = sizes.prod(dtype=float) if kind == "multibinary" else sizes.sum(dtype=float)
    limits.require(int(total), limits.SPACE_VALUES, "the size of a space")
    if kind == "discrete":
        return spaces.Discrete(int(sizes), start=int(state.get("start", 0)))
    if kind == "multidiscrete":
        start = state.get("start")
        return spaces.MultiDiscrete(sizes, start=None if start is None else decoding.array(start))
    return spaces.MultiBinary(sizes.tolist())


def space_as_dict(space: Any) -> dict[str, Any]:
    kind = type(space).__name__.lower()
    if kind == "dict":
        return {"space": kind, "spaces": {key: space_as_dict(part) for key, part in space.spaces.items()}}
    if kind == "tuple":
        return {"space": kind, "spaces": [space_as_dict(part) for part in space.spaces]}
    names = {"box": "low high", "discrete": "n start", "multidiscrete": "nvec start", "multibinary": "n"}
    return {"space": kind, **{name: getattr(space, name) for name in names[kind].split()}}
