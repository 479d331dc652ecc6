"""Tell what a source holds, and open it with the right reader."""

from __future__ import annotations

import logging

from rl_preproc.checkpoints import decoding, ranking, saved, trials
from rl_preproc.checkpoints.components import CTOR
from rl_preproc.checkpoints.description import Reader
from rl_preproc.checkpoints.new_stack import NewStackReader
from rl_preproc.checkpoints.old_stack import OldStackReader
from rl_preproc.checkpoints.sources import CheckpointSource
from rl_preproc.checkpoints.trusted import Trust
from rl_preproc.errors import CheckpointError
from rl_preproc.storage import Location

logger = logging.getLogger("rl_preproc")


def rllib_reader(folder: Location) -> type[OldStackReader | NewStackReader] | None:
    """The reader for what RLlib wrote in the folder, if it wrote anything."""
    if decoding.find(folder, "policy_state") or (folder / "policies").is_dir():
        return OldStackReader
    stems = (CTOR, "module_state", "algorithm_state")
    if (folder / "learner_group").is_dir() or any(decoding.find(folder, stem) for stem in stems):
        return NewStackReader
    return None


def open_source(source: CheckpointSource, trust: Trust | None) -> Reader:
    folder = Location.of(source)
    with decoding.reading(folder):
        if folder.is_file():
            raise CheckpointError(f"{folder} is a file; pass the checkpoint's folder, such as {folder.parent}.")
        if not folder.is_dir():
            raise CheckpointError(f"{folder} does not exist; pass the folder that `algo.save()` wrote.")
        if (folder / saved.DESCRIPTION).is_file():
            return saved.SavedReader(folder)
        if reader := rllib_reader(folder):
            return reader(folder, trust)
        if trials.trial_folders(folder):
            best = ranking.best_checkpoint(folder)
            # At this level it shows without any logging set-up.
            logger.warning("Using %s, the run's best checkpoint: %s is %g.", best.path, best.metric, best.score)
            return open_source(best, trust)
    found = ", ".join(entry.base_name for entry in folder.entries()[:8]) or "nothing"
    raise CheckpointError(
        f"{folder} is not an RLlib checkpoint, a saved policy or a Tune run; it holds: {found}. "
        "Pass the folder that `algo.save()` wrote."
    )
