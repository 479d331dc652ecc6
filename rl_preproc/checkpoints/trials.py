"""What a Tune run's trials logged, and the iteration that each of their checkpoints belongs to."""

from __future__ import annotations

import csv
import io
import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from rl_preproc.checkpoints import decoding, single_file
from rl_preproc.checkpoints.description import Settings
from rl_preproc.checkpoints.sources import RunSource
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

Result = dict[str, Any]  # What one iteration logged, with nested keys joined by "/".


@dataclass(frozen=True, repr=False)
class Trial:
    name: str
    results: dict[int, Result]  # By iteration.
    checkpoints: list[tuple[Location, int, Result]]  # Each with its iteration and its result.

    def scores(self, metric: str) -> dict[int, float]:
        """The finite values of the metric, by iteration."""
        return {i: score for i, result in self.results.items() if (score := score_of(result, metric)) is not None}


def score_of(result: Result, metric: str) -> float | None:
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


def _run_folder(run: RunSource) -> Location:
    filesystem = getattr(run, "filesystem", None)
    if hasattr(run, "experiment_path"):
        return Location.on(filesystem, run.experiment_path)
    # A Result's own path is its trial's, whereas Location.of would take its checkpoint.
    if hasattr(run, "metrics") and hasattr(run, "path"):
        return Location.on(filesystem, run.path)
    return Location.of(run)


def read_trials(run: RunSource) -> list[Trial]:
    folder = _run_folder(run)
    with decoding.reading(folder):
        folders = trial_folders(folder) if folder.is_dir() else []
        trials = [_read_trial(trial) for trial in folders]
    if not trials:
        raise CheckpointError(f"{folder} is not a Tune run: neither it nor a folder in it has a result.json.")
    return trials


def _read_trial(folder: Location) -> Trial:
    logged: dict[int, list[Result]] = {}
    log = [row for row in _log(folder) if isinstance(row.get("training_iteration"), int | float)]
    for row in log:
        logged.setdefault(int(row["training_iteration"]), []).append(row)
    results = {iteration: rows[-1] for iteration, rows in logged.items()}
    reports = _reports_by_checkpoint(log)
    checkpoints = []
    for sub in reversed(folder.folders()):
        state = _whole_state(sub) if sub.name.startswith("checkpoint_") else None
        if state is None:
            continue
        if report := reports.get(sub.name):
            checkpoints.append((sub, int(report["training_iteration"]), report))
        elif not reports and (iteration := state.get("training_iteration")) is not None:
            # A restore or PBT makes a trial log an iteration again. Newest checkpoint goes with newest result.
            candidates = logged.get(int(iteration)) or [{}]
            result = candidates.pop() if len(candidates) > 1 else candidates[0]
            checkpoints.append((sub, int(iteration), result))
    return Trial(folder.name, results, checkpoints)


def _reports_by_checkpoint(log: list[Result]) -> dict[str, Result]:
    """The result that a function passed to `tune.report` with each checkpoint; empty for an Algorithm's log.

    A function's log counts its reports, so a checkpoint's own counter says nothing there. In an Algorithm's log,
    `checkpoint_dir_name` is a callback's guess. Only a function's names each come with `should_checkpoint`.
    """
    named = [row for row in log if row.get("checkpoint_dir_name")]
    all_flagged = all(row.get("should_checkpoint") in (True, "True") for row in named)
    # progress.csv has only the columns of the first report, which lacks the flag if it had no checkpoint.
    flag_was_dropped = bool(log) and log[0].get("checkpoint_dir_name") == "" and "should_checkpoint" not in log[0]
    if not all_flagged and not flag_was_dropped:
        return {}
    return {row["checkpoint_dir_name"]: row for row in named}


def _whole_state(folder: Location) -> Settings | None:
    """The algorithm's saved state; None if the checkpoint is still being written."""
    if files := single_file.find(folder):
        return _single_file_state(files[0])
    modules = [*(folder / "learner_group/learner/rl_module").folders(), *(folder / "policies").folders()]
    if not modules or not all(decoding.find(m, "module_state") or decoding.find(m, "policy_state") for m in modules):
        return None
    try:
        state = decoding.load(folder, "algorithm_state")
        if "training_iteration" not in state:  # In early folders only Tune noted it.
            state["training_iteration"] = _early_iteration(folder / "algorithm_state.pkl")
    except CheckpointError:
        return None
    return state


def _single_file_state(file: Location) -> Settings | None:
    try:
        with file.open() as stream:
            stream.seek(max(stream.size() - 1, 0))
            if stream.read(1) != b".":  # Every pickle ends so.
                return None
        return {"training_iteration": _early_iteration(file)}
    except CheckpointError:
        return None


def _early_iteration(file: Location) -> int | None:
    """From Tune's metadata or else from the name, which then counted iterations."""
    if (iteration := single_file.read_metadata(file).get("iteration")) is not None:
        return iteration
    name = file.name if single_file.is_named(file.name) else file.parent.name
    number = name[len("checkpoint_") :]
    is_early = single_file.is_named(file.name) or (file.parent / ".is_checkpoint").is_file()
    return int(number) if is_early and number.isdecimal() else None


def _log(folder: Location) -> Iterator[Result]:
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


def _flat(result: Result, prefix: str = "") -> Iterator[tuple[str, object]]:
    for key, value in result.items():
        if not isinstance(value, dict):
            yield prefix + key, value
        elif prefix or key != "config":
            yield from _flat(value, f"{prefix}{key}/")


def _number(text: str) -> float | str:
    try:
        return float(text)
    except (TypeError, ValueError):
        return text
