"""What the new stack's modules and connectors share: a folder that names a class and its arguments."""

from __future__ import annotations

import hashlib

from rl_preproc.checkpoints import decoding
from rl_preproc.checkpoints.inert import Record
from rl_preproc.checkpoints.user_files import source_of
from rl_preproc.storage import Location

CTOR = "class_and_ctor_args"
CONTAINER = "MultiRLModule"
RANDOM_MODULE = "RandomRLModule"


def built_in(cls: Record | None) -> str | None:
    """The short name of one of RLlib's own classes; its examples count as users' code."""
    if cls and cls.name.startswith(("ray.rllib.algorithms.", "ray.rllib.connectors.", "ray.rllib.core.")):
        return cls.name.rpartition(".")[2].lstrip("_")
    return None


def digest(folder: Location, *classes: type | None) -> str:
    """A hash of a user's component: its saved files, and the source of the classes that were loaded for it."""
    files = [Location(folder.fs, entry.path) for entry in folder.entries(recursive=True) if entry.is_file]
    return hashlib.sha256(b"".join(map(decoding.read_bytes, files)) + source_of(*classes)).hexdigest()
