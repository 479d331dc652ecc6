"""What can be learned of a checkpoint, however little of it can be used."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from contextlib import suppress

from rl_preproc.checkpoints import decoding
from rl_preproc.errors import CheckpointError
from rl_preproc.storage import Location


def learn(questions: Mapping[str, Callable[[], object]]) -> dict[str, object]:
    """The answers that there are. One that fails is left out, since reading the policy will say why."""
    facts: dict[str, object] = {}
    for name, ask in questions.items():
        try:
            answer = ask()
        except Exception:
            continue
        if isinstance(answer, str | int | float):
            facts[name] = answer
    return facts


def ray_version(folder: Location) -> str | None:
    for name in ("rllib_checkpoint.json", "metadata.json", "rl_module_metadata.json"):
        with suppress(CheckpointError, OSError, ValueError, KeyError, TypeError):
            return str(json.loads(decoding.read_bytes(folder / name))["ray_version"])
    return None
