"""Ray's `Chain` with a `PolicyPreprocessor` among its steps."""

from __future__ import annotations

from ray.data import Dataset, Preprocessor

from rl_preproc.data.datasource import read_logs
from rl_preproc.data.preprocessor import PolicyPreprocessor
from rl_preproc.errors import InputError
from rl_preproc.logs import recorded
from rl_preproc.logs.files import Paths, find_files
from rl_preproc.logs.logs import Logs
from rl_preproc.logs.readers import ReadOptions
from rl_preproc.tables.columns import POSITION
from rl_preproc.tables.options import ColumnOptions


def steps(preprocessor: Preprocessor) -> list[Preprocessor]:
    """A Chain's steps, with those of the Chains inside it. Any other preprocessor is its own only step."""
    if not hasattr(preprocessor, "preprocessors"):
        return [preprocessor]
    return [step for part in preprocessor.preprocessors for step in steps(part)]


def policy_steps(preprocessor: Preprocessor) -> list[PolicyPreprocessor]:
    return [step for step in steps(preprocessor) if isinstance(step, PolicyPreprocessor)]


def scan_for(preprocessor: Preprocessor, paths: Paths) -> Logs:
    first = steps(preprocessor)[0]
    if isinstance(first, PolicyPreprocessor):
        columns = first.options
    else:  # Its columns show a text file's header.
        columns = ColumnOptions(obs_column=first.get_input_columns(), outputs=[])
    return Logs.scan(find_files(paths, None), ReadOptions(), columns)


def read_through(preprocessor: Preprocessor, paths: Paths, concurrency: int | None) -> Dataset:
    """`PolicyPreprocessor.read`, for a Chain too."""
    if isinstance(preprocessor, PolicyPreprocessor):
        return preprocessor.read(paths, concurrency=concurrency, verbose=True)
    logs, policy = scan_for(preprocessor, paths), policy_steps(preprocessor)[0]
    for step in policy_steps(preprocessor):
        if recorded.fit_stage(step.stage, step.policies.values(), logs.sources, False).options != step.options:
            raise InputError(
                "the files are RLlib's recordings, whose actions are raw. In a Chain, pass raw_actions=True."
            )
    if not logs.rows:
        raise InputError(f"{logs.sources[0].file if logs.sources else 'the input'} has no rows to train on.")
    return preprocessor.transform(read_logs(logs, policy.stage).drop_columns([POSITION]), concurrency=concurrency)
