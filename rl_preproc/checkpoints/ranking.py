"""Rank the checkpoints of a Tune run by what its trials logged."""

from __future__ import annotations

import difflib
from dataclasses import dataclass, field

from pyarrow.fs import FileSystem

from rl_preproc.checkpoints.sources import RunSource
from rl_preproc.checkpoints.trials import Trial, read_trials, score_of
from rl_preproc.defaults import METRIC
from rl_preproc.errors import CheckpointError, InputError
from rl_preproc.storage import Location


@dataclass(frozen=True)
class RankedCheckpoint:
    """A checkpoint with its trial's score at the iteration that it was saved in."""

    path: str
    score: float
    trial: str
    iteration: int
    metric: str
    filesystem: FileSystem | None = field(default=None, repr=False, compare=False)
    location: Location | None = field(default=None, repr=False, compare=False)  # `path` has no credentials.


def best_checkpoint(run: RunSource, metric: str = METRIC, mode: str = "max") -> RankedCheckpoint:
    """The first of `rank_checkpoints`. `Policy.from_checkpoint` takes the result as it is."""
    return rank_checkpoints(run, metric, mode)[0]


def rank_checkpoints(run: RunSource, metric: str = METRIC, mode: str = "max") -> list[RankedCheckpoint]:
    """Every whole checkpoint that has a score, best first; of equals, the later first. No pickled code runs.

    Args:
        run: A Tune experiment or trial: its folder, its URI, a `ResultGrid` or a `Result`.
        metric: A logged key, with "/" between levels.
        mode: "max" or "min".
    """
    if mode not in ("max", "min"):
        raise InputError(f"mode is {mode!r}; expected 'max' or 'min'.")
    trials = read_trials(run)
    ranked = [
        RankedCheckpoint(str(folder), score, trial.name, iteration, metric, folder.fs, folder)
        for trial in trials
        for folder, iteration, result in trial.checkpoints
        if (score := score_of(result, metric)) is not None
    ]
    if not ranked:
        raise _why_none(trials, metric)
    sign = 1 if mode == "min" else -1
    return sorted(ranked, key=lambda one: (sign * one.score, -one.iteration))


def _why_none(trials: list[Trial], metric: str) -> Exception:
    keys = {key for trial in trials for result in trial.results.values() for key in result}
    if keys and metric not in keys and not any(trial.scores(metric) for trial in trials):
        same_end = [key for key in sorted(keys) if key.endswith("/" + metric.rpartition("/")[2])]
        near = dict.fromkeys(same_end + difflib.get_close_matches(metric, keys, 5, cutoff=0))
        return InputError(f"the run logged no metric {metric!r}. The nearest keys are: {', '.join(near)}.")
    if not any(trial.checkpoints for trial in trials):
        return CheckpointError(
            "the run has no whole checkpoint. Train with tune.CheckpointConfig(checkpoint_frequency=1)."
        )
    return CheckpointError(f"no checkpoint was saved in an iteration with a finite {metric}; choose another metric.")
