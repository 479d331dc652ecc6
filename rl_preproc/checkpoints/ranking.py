"""Rank the checkpoints of a Tune run by what its trials logged."""

from __future__ import annotations

import csv
import difflib
import io
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from rl_preproc.checkpoints import decoding
from rl_preproc.errors import CheckpointError, InputError
from rl_preproc.storage import Location

DEFAULT_METRIC = "env_runners/episode_return_mean"
# Each Ray version and API stack has its own name for the mean return.
_RETURN_NAMES = (
    DEFAULT_METRIC,
    "env_runners/episode_reward_mean",
    "sampler_results/episode_reward_mean",
    "episode_reward_mean",
    "episode_return_mean",
)
_LOGS = ("result.json", "progress.csv")


@dataclass(frozen=True)
class RankedCheckpoint:
    """A checkpoint with its trial's score at the iteration that it was saved in."""

    path: str
    score: float
    trial: str
    iteration: int
    metric: str
    filesystem: Any = field(default=None, repr=False, compare=False)


@dataclass(frozen=True, repr=False)
class Trial:
    name: str
    results: dict[int, dict[str, Any]]  # By iteration, with nested keys joined by "/".
    checkpoints: list[tuple[Location, int, dict[str, Any]]]  # Each with its iteration and its result.

    def scores(self, metric: str) -> dict[int, float]:
        """The finite values of the metric, by iteration."""
        return {i: score for i, result in self.results.items() if (score := _score(result, metric)) is not None}


def _score(result: dict[str, Any], metric: str) -> float | None:
    names = [metric]
    prefix = "evaluation/" if metric.startswith("evaluation/") else ""
    if metric.removeprefix(prefix) in _RETURN_NAMES:
        names += [prefix + name for name in _RETURN_NAMES]
    value = next((result[name] for name in names if name in result), None)
    return float(value) if isinstance(value, int | float) and math.isfinite(value) else None


def best_checkpoint(run: Any, metric: str = DEFAULT_METRIC, mode: str = "max") -> RankedCheckpoint:
    """The first of `rank_checkpoints`. `Policy.from_checkpoint` takes the result as it is."""
    return rank_checkpoints(run, metric, mode)[0]


def rank_checkpoints(run: Any, metric: str = DEFAULT_METRIC, mode: str = "max") -> list[RankedCheckpoint]:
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
        RankedCheckpoint(str(folder), score, trial.name, iteration, metric, folder.fs)
        for trial in trials
        for folder, iteration, result in trial.checkpoints
        if (score := _score(result, metric)) is not None
    ]
    if not ranked:
        raise _why_none(trials, metric)
    return sorted(ranked, key=lambda one: (one.score if mode == "min" else -one.score, -one.iteration))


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


def trial_folders(run: Location) -> list[Location]:
    def is_trial(folder: Location) -> bool:
        return any((folder / log).is_file() for log in _LOGS)

    return [run] if is_trial(run) else list(filter(is_trial, run.folders()))


def read_trials(run: Any) -> list[Trial]:
    if hasattr(run, "experiment_path"):
        folder = Location.on(run.filesystem, run.experiment_path)
    else:  # A Result's own path is its trial's, whereas Location.of would take its checkpoint.
        folder = Location.on(run.filesystem, run.path) if hasattr(run, "metrics") else Location.of(run)
    with decoding.reading(folder):
        trials = [_read_trial(trial) for trial in (trial_folders(folder) if folder.is_dir() else [])]
    if not trials:
        raise CheckpointError(f"{folder} is not a Tune run: neither it nor a folder in it has a result.json.")
    return trials


def _read_trial(folder: Location) -> Trial:
    logged: dict[int, list[dict[str, Any]]] = {}
    for row in _log(folder):
        if isinstance(row.get("training_iteration"), int | float):
            logged.setdefault(int(row["training_iteration"]), []).append(row)
    results = {iteration: rows[-1] for iteration, rows in logged.items()}
    named = {row.get("checkpoint_dir_name"): iteration for iteration, rows in logged.items() for row in rows}
    checkpoints = []
    # A restore or PBT makes a trial log an iteration again. Newest checkpoint goes with newest result.
    for sub in reversed(folder.folders()):
        if sub.name.startswith("checkpoint_") and (iteration := _saved_iteration(sub, named)) is not None:
            rows = logged.get(iteration) or [{}]
            checkpoints.append((sub, iteration, rows.pop() if len(rows) > 1 else rows[0]))
    return Trial(folder.name, results, checkpoints)


def _saved_iteration(folder: Location, named: dict[Any, int]) -> int | None:
    """The iteration that the checkpoint itself records; None if it is still being written."""
    modules = [*(folder / "learner_group/learner/rl_module").folders(), *(folder / "policies").folders()]
    if not modules or not all(decoding.find(m, "module_state") or decoding.find(m, "policy_state") for m in modules):
        return None
    try:
        iteration = decoding.load(folder, "algorithm_state").get("training_iteration")
    except CheckpointError:
        return None
    # A function that calls tune.report counts its reports, not the algorithm's iterations.
    return named.get(folder.name, iteration and int(iteration))


def _log(folder: Location) -> Iterator[dict[str, Any]]:
    if (folder / "result.json").is_file():
        for line in (folder / "result.json").read().splitlines():
            try:
                yield dict(_flat(json.loads(line)))
            except ValueError:  # A run that is going on, or was killed, ends in half a line.
                continue
    else:
        text = (folder / "progress.csv").read().decode("utf-8-sig")
        for row in csv.DictReader(io.StringIO(text[: text.rfind("\n") + 1], newline="")):
            yield {key: _number(value) for key, value in row.items()}


def _flat(result: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in result.items():
        if not isinstance(value, dict):
            yield prefix + key, value
        elif prefix or key != "config":
            yield from _flat(value, f"{prefix}{key}/")


def _number(text: Any) -> Any:
    try:
        return float(text)
    except (TypeError, ValueError):
        return text
