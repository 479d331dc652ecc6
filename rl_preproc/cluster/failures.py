"""Bring a worker's failure back as the package's own error."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import ray

from rl_preproc.errors import RLPreprocError, SchedulingError

# Ray Data's own default is to retry for ever, also a batch that kills every worker.
MAX_RETRIES = 5


@contextmanager
def own_errors() -> Iterator[None]:
    try:
        yield
    except ray.exceptions.WorkerCrashedError as error:
        raise SchedulingError(
            f"one batch killed its worker {MAX_RETRIES + 1} times. Look for a crash in your own code, or for "
            "too little memory, in the workers' logs."
        ) from error
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, RLPreprocError):
            raise error.cause from None
        raise
