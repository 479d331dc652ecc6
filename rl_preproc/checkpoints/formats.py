"""Tell what a source holds, and open it with the right reader."""

from __future__ import annotations

import logging

from rl_preproc.checkpoints import decoding, foreign, ranking, saved, single_file, stored_index, trials
from rl_preproc.checkpoints.components import CTOR
from rl_preproc.checkpoints.description import Reader
from rl_preproc.checkpoints.given import Given
from rl_preproc.checkpoints.new_stack import NewStackReader
from rl_preproc.checkpoints.old_stack import OldStackReader
from rl_preproc.checkpoints.sources import CheckpointSource
from rl_preproc.checkpoints.trusted import Trust
from rl_preproc.errors import CheckpointError, UnsupportedError
from rl_preproc.storage import Location

logger = logging.getLogger("rl_preproc")

_NO_CHECKPOINT = (
    "{} is a file that holds no RLlib policy. Pass what `algo.save()` wrote: a folder or, until Ray 2.0, "
    "a file named checkpoint-N."
)


def rllib_reader(folder: Location) -> type[OldStackReader | NewStackReader] | None:
    """The reader for what RLlib wrote in the folder, if it wrote anything."""
    if decoding.find(folder, "policy_state") or (folder / "policies").is_dir():
        return OldStackReader
    stems = (CTOR, "module_state", "algorithm_state")
    if (folder / "learner_group").is_dir() or any(decoding.find(folder, stem) for stem in stems):
        return NewStackReader
    return None


def open_source(source: CheckpointSource, trust: Trust | None, given: Given | None = None) -> Reader:
    place, given = Location.of(source), given or Given()
    with decoding.reading(place):
        if place.is_file():
            return _open_file(place, trust, given)
        if not place.is_dir():
            raise CheckpointError(f"{place} does not exist; pass the folder that `algo.save()` wrote.")
        return _open_folder(place, trust, given)


def _open_folder(folder: Location, trust: Trust | None, given: Given) -> Reader:
    if (folder / saved.DESCRIPTION).is_file():
        return saved.SavedReader(folder)
    if refusing := foreign.for_folder(folder):
        return refusing
    if reader := rllib_reader(folder):
        return OldStackReader(folder, trust, given) if reader is OldStackReader else reader(folder, trust)
    if (folder / stored_index.INDEX).is_file():
        return stored_index.StoredReader(folder)
    if len(files := single_file.find(folder)) == 1:
        return _open_file(files[0], trust, given)
    if trials.trial_folders(folder):
        return _open_run(folder, trust, given)
    return _open_only_checkpoint(folder, trust, given)


def _open_run(folder: Location, trust: Trust | None, given: Given) -> Reader:
    if not any(trial.results for trial in trials.read_trials(folder)):  # It was saved before any iteration.
        return _open_only_checkpoint(folder, trust, given)
    best = ranking.best_checkpoint(folder)
    # At this level it shows without any logging set-up.
    logger.warning("Using %s, the run's best checkpoint: %s is %g.", best.path, best.metric, best.score)
    return open_source(best, trust, given)


def _open_only_checkpoint(folder: Location, trust: Trust | None, given: Given) -> Reader:
    """With no log to rank them by, a folder stands for a checkpoint in it only if there is no other."""
    inner = [sub for sub in folder.folders() if rllib_reader(sub) or single_file.find(sub)]
    inner += single_file.find(folder)
    if len(inner) == 1 and inner[0].name.startswith("checkpoint"):
        return open_source(inner[0], trust, given)
    if inner:
        raise CheckpointError(
            f"{folder} holds checkpoints, but no result.json or progress.csv with scores to rank them by. "
            f"Pass one of them: {', '.join(sub.name for sub in inner[:8])}."
        )
    names = [entry.base_name for entry in folder.entries()]
    if metadata := next((name for name in names if name.endswith(single_file.METADATA)), None):
        raise CheckpointError(
            f"{folder} holds Tune's {metadata}, but not the checkpoint that it describes. Copy the whole folder."
        )
    for name in names:
        if name.endswith(".zip") and (folder / name).is_file() and (refusing := foreign.for_archive(folder / name)):
            return refusing
    raise CheckpointError(
        f"{folder} is not an RLlib checkpoint, a saved policy or a Tune run; it holds: "
        f"{', '.join(names[:8]) or 'nothing'}. Pass the folder that `algo.save()` wrote."
    )


def _open_file(file: Location, trust: Trust | None, given: Given) -> Reader:
    folder = file.parent
    described = folder / file.name.removesuffix(single_file.METADATA)
    if file.name.endswith(single_file.METADATA) and described.is_file():
        file = described
    if not single_file.is_named(file.name):
        if rllib_reader(folder) or any((folder / name).is_file() for name in (saved.DESCRIPTION, stored_index.INDEX)):
            raise CheckpointError(f"{file} is a file; pass the checkpoint's folder, {folder}.")
        if refusing := foreign.for_archive(file):
            return refusing
        if not _is_pickle(file):
            raise CheckpointError(_NO_CHECKPOINT.format(file))
    content = decoding.load_file(file)
    if isinstance(content, dict) and "worker" in content:
        return single_file.SingleFileReader(file, content, trust, given)
    if refusing := foreign.for_flat_weights(file, content):
        return refusing
    if isinstance(content, dict) and "evaluator" in content:
        raise UnsupportedError(f"{file} is a checkpoint from Ray 0.7 or earlier; those from Ray 0.8 on are supported.")
    raise CheckpointError(_NO_CHECKPOINT.format(file))


def _is_pickle(file: Location) -> bool:
    with file.open() as stream:
        return stream.read(1) == b"\x80"
