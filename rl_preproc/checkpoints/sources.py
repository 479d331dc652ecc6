"""The types that users may pass to name a file, a checkpoint or a Tune run."""

from __future__ import annotations

import os
from typing import Protocol

from rl_preproc.storage import Location


class HasPath(Protocol):
    """A Ray `Checkpoint` or `Result`, or what `best_checkpoint` returns."""

    @property
    def path(self) -> str: ...


class HasCheckpoint(Protocol):
    """What `Algorithm.save` returns."""

    @property
    def checkpoint(self) -> HasPath: ...


class HasExperimentPath(Protocol):
    """Tune's `ResultGrid`."""

    @property
    def experiment_path(self) -> str: ...


PathOrURI = str | os.PathLike[str] | Location
CheckpointSource = PathOrURI | HasPath | HasCheckpoint
RunSource = PathOrURI | HasPath | HasExperimentPath
