"""Ray's `Chain` with a `PolicyPreprocessor` among its steps."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

from ray.data import Dataset, Preprocessor
from ray.data.preprocessors import Chain

from rl_preproc.checkpoints.sources import PathOrURI
from rl_preproc.cluster.calm import calm_dataset
from rl_preproc.data import stored
from rl_preproc.data.datasource import read_logs
from rl_preproc.data.preprocessor import PolicyPreprocessor
from rl_preproc.data.workers import with_own_context
from rl_preproc.errors import InputError, UnsupportedError
from rl_preproc.logs import recorded
from rl_preproc.logs.files import Paths, find_files
from rl_preproc.logs.logs import Logs
from rl_preproc.logs.readers import ReadOptions
from rl_preproc.storage import Location
from rl_preproc.tables import batches
from rl_preproc.tables.columns import POSITION
from rl_preproc.tables.options import ColumnOptions


class StorableChain(Chain):
    """A `Chain` with the `read` and `save` of a `PolicyPreprocessor`. It too answers a dict with a dict of arrays."""

    def read(self, paths: Paths, *, concurrency: int | None = None, verbose: bool = False, **options: Any) -> Dataset:
        """Files as a lazy Dataset that has been through every step. The options are `PolicyPreprocessor.read`'s."""
        return read_through(self, paths, concurrency, verbose, **options)

    def save(self, folder: PathOrURI) -> None:
        """Store the fitted steps for `PolicyPreprocessor.load`: policies as data, and any other step as a pickle."""
        stored.write(_stored_step(self), Location.of(folder))

    def _transform_batch(self, data: batches.Batch) -> batches.Batch:
        if not isinstance(data, Mapping):
            return super()._transform_batch(data)
        # Ray's steps refuse a dict of lists, and each answers in the kind of table that it prefers.
        return batches.to_dict(super()._transform_batch(batches.to_table(data)))


def storable(preprocessor: Preprocessor) -> PolicyPreprocessor | StorableChain:
    """The same steps, with `save` and `read`."""
    if isinstance(preprocessor, PolicyPreprocessor | StorableChain):
        return preprocessor
    if _is_plain_chain(preprocessor):
        return StorableChain(*_finished_parts(preprocessor))
    return StorableChain(preprocessor)


def _is_plain_chain(preprocessor: Preprocessor) -> bool:
    """A user's subclass may do more than its steps in turn, so it cannot be taken apart."""
    return type(preprocessor) in (Chain, StorableChain)


def _finished_parts(chain: Chain) -> tuple[Preprocessor, ...]:
    """Ray may put off a fit until the Chain is used or copied, and until then its steps lack their statistics."""
    return copy.copy(chain).preprocessors


def _stored_step(step: Preprocessor) -> stored.Step:
    if _is_plain_chain(step):
        return [_stored_step(part) for part in _finished_parts(step)]
    if type(step) is PolicyPreprocessor:
        return stored.PolicyStep(step.policies, step.options)
    label = type(step).__name__
    if policy_steps(step):
        raise UnsupportedError(
            f"{label} is a class of your own around a policy, and a stored policy holds no code. Use a plain Chain "
            "and PolicyPreprocessor, and give your code a step of its own."
        )
    if step.fit_status() in (Preprocessor.FitStatus.NOT_FITTED, Preprocessor.FitStatus.PARTIALLY_FITTED):
        raise InputError(f"the Chain's step {label} is not fitted. Call the Chain's fit(dataset) before saving it.")
    return step


def steps(preprocessor: Preprocessor) -> list[Preprocessor]:
    """A Chain's steps, with those of the Chains inside it. Any other preprocessor is its own only step."""
    if not hasattr(preprocessor, "preprocessors"):
        return [preprocessor]
    return [step for part in preprocessor.preprocessors for step in steps(part)]


def policy_steps(preprocessor: Preprocessor) -> list[PolicyPreprocessor]:
    return [step for step in steps(preprocessor) if isinstance(step, PolicyPreprocessor)]


def scan_for(preprocessor: Preprocessor, paths: Paths, **options: Any) -> Logs:
    first, reading = steps(preprocessor)[0], ReadOptions(**options)
    if isinstance(first, PolicyPreprocessor):
        columns = first.options
    else:  # Its columns show a text file's header. A user's own step may name none.
        columns = ColumnOptions(outputs=[])
        columns.obs_column = first.get_input_columns()
    return Logs.scan(find_files(paths, reading.format), reading, columns)


def read_through(
    preprocessor: Preprocessor, paths: Paths, concurrency: int | None, verbose: bool = True, **options: Any
) -> Dataset:
    """`PolicyPreprocessor.read`, for a Chain too."""
    first, *others = _finished_parts(preprocessor) if _is_plain_chain(preprocessor) else [preprocessor]
    if policy_steps(preprocessor) == [first]:  # Its own read is faster, and knows what recordings need.
        ds = first.read(paths, concurrency=concurrency, verbose=verbose, **options)
        return Chain(*others).transform(ds, concurrency=concurrency)
    ds = with_own_context(_read_for(preprocessor, paths, **options))
    if not verbose:
        calm_dataset(ds.context, announce=True)
    return preprocessor.transform(ds, concurrency=concurrency)


def _read_for(chain: Preprocessor, paths: Paths, raw_recording: bool = False, **options: Any) -> Dataset:
    """The files' own columns, once it is clear that they suit each of the Chain's policies."""
    logs, policies = scan_for(chain, paths, **options), policy_steps(chain)
    for step in policies:
        fitted = recorded.fit_stage(step.stage, step.policies.values(), logs.sources, raw_recording)
        if fitted.options != step.options:
            raise InputError(
                "the files are RLlib's recordings, whose actions are raw. In a Chain, pass raw_actions=True."
            )
    if not logs.rows:
        raise InputError(f"{logs.sources[0].file if logs.sources else 'the input'} has no rows for the Chain.")
    return read_logs(logs, policies[0].stage).drop_columns([POSITION])
