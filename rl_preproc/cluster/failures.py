"""Bound the retries of work that kills its worker, and bring failures back as the package's own errors."""

from __future__ import annotations

import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import ray

from rl_preproc.errors import RLPreprocError, SchedulingError

MAX_ATTEMPTS = 4
_calls: Counter[str] = Counter()


@contextmanager
def bounded_attempts() -> Iterator[None]:
    """Inside a Ray task that is retried without limit, fail once this spot has killed several workers.

    Each attempt leaves a mark on the node's disk, which only a killed worker fails to remove. So lost nodes
    do not count, and memory kills do. Ray's own `max_retries` has it the other way round, and also keeps
    Ray Data from fusing the stage with the next.
    """
    context = ray.get_runtime_context()
    task = f"{context.get_node_id()}-{context.get_task_id()}"  # Task ids alone repeat from one Ray to the next.
    if task not in _calls:
        _calls.clear()
    _calls[task] += 1
    marks = Path(tempfile.gettempdir(), f"rl-preproc-{task}-{_calls[task]}")
    try:
        if marks.exists() and marks.stat().st_size >= MAX_ATTEMPTS:
            raise SchedulingError(
                f"one batch killed its worker {MAX_ATTEMPTS} times. Look in the workers' logs for a crash in your "
                "own code, or for too little memory."
            )
        with marks.open("ab") as file:
            file.write(b".")
        yield
    finally:
        marks.unlink(missing_ok=True)


@contextmanager
def own_errors() -> Iterator[None]:
    try:
        yield
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, RLPreprocError):
            raise error.cause from None
        raise
