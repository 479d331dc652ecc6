"""What a Tune run's trials logged, and the iteration that each of their checkpoints belongs to."""

from __future__ import annotations

import csv
import io
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from rl_preproc.checkpoints import decoding
from rl_preproc.defaults import METRIC
from rl_preproc.errors import CheckpointError
from rl_preproc.storage import Location

# Each Ray version and API stack has its own name for the mean return.
_RETURN_NAMES = (
    METRIC,
    "env_runners/episode_reward_mean",
    "sampler_results/episode_reward_mean",
    "episode_reward_mean",
    "episode_return_mean",
)
_LOGS = ("result.json", "progress.csv")


@dataclass(frozen=True, repr=False)
class Trial:
    name: str
    results: dict[int, dict[str, Any]]  # By iteration, with nested keys joined by "/".
    checkpoints: list[tuple[Location, int, dict[str, Any]]]  # Each with its iteration and its result.

    def scores(self, metric: str) -> dict[int, float]:
        """The finite values of the metric, by iteration."""
        return {i: score for i, result in self.results.items() if (score := score_of(result, metric)) is not None}


def score_of(result: dict[str, Any], metric: str) -> float | None:
    names = [metric]
    prefix = "evaluation/" if metric.startswith("evaluation/") else ""
    if metric.removeprefix(prefix) in _RETURN_NAMES:
        names += [prefix + name for name in _RETURN_NAMES]
    value = next((result[name] for name in names if name in result), None)
    return float(value) if isinstance(value, int | float) and math.isfinite(value) else None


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
