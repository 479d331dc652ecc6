"""What a `PolicyTorchTrainer` hands its workers, and how their loop gets at it."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from itertools import count

from ray.data import Preprocessor

from rl_preproc.cluster.calm import calm
from rl_preproc.data.chains import policy_steps, storable
from rl_preproc.errors import InputError
from rl_preproc.policy.policy import Policy
from rl_preproc.training.shards import Shard


@dataclass(frozen=True, kw_only=True)
class Job:
    preprocessor: Preprocessor
    shards: dict[str, Shard]
    verbose: bool
    epochs: dict[str, Iterator[int]] = field(default_factory=lambda: defaultdict(count))  # Of the unseeded loaders.


_in_this_worker: list[Job] = []


def with_job(loop: Callable[..., object], job: Job) -> Callable[..., object]:
    @functools.wraps(loop)  # Ray Train reads the signature to decide whether to pass a config.
    def run(*args: object) -> object:
        return _run(loop, job, args)

    return run


def _run(loop: Callable[..., object], job: Job, args: tuple[object, ...]) -> object:
    _in_this_worker[:] = [job]
    with nullcontext() if job.verbose else calm():
        return loop(*args)


def current_job() -> Job:
    if not _in_this_worker:
        raise InputError("get_loader, get_preprocessor and get_policy work only inside a PolicyTorchTrainer's loop.")
    return _in_this_worker[0]


def get_preprocessor() -> Preprocessor:
    """Inside a `PolicyTorchTrainer`'s loop, its preprocessor, as for storing it in a checkpoint."""
    return storable(current_job().preprocessor)


def get_policy() -> Policy | dict[str | None, Policy]:
    """Inside a `PolicyTorchTrainer`'s loop, its `Policy`, or a dict of them by agent id."""
    return policy_steps(current_job().preprocessor)[0].policy
