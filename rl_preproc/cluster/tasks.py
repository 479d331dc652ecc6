"""Run one function over many items as Ray tasks, a bounded number at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import ray

from rl_preproc.cluster.broadcast import Handle
from rl_preproc.cluster.failures import bounded_attempts, own_errors


def _call(work: Handle[Callable[[Any], Any]], item: Any) -> Any:
    with bounded_attempts():
        return work.get()(item)


def run_tasks(work: Callable[[Any], Any], items: Sequence[Any], at_once: int, **resources: float) -> Iterator[Any]:
    """Yield results as they come. `work` goes to each node once, and must be safe to repeat."""
    # "DEFAULT" leaves a calling Train worker's placement group, which has no room. GPU workers are kept warm.
    task = ray.remote(max_retries=-1, max_calls=0, scheduling_strategy="DEFAULT", **resources)(_call)
    handle, waiting, running = Handle(work), list(reversed(items)), list[Any]()
    try:
        while waiting or running:
            while waiting and len(running) < at_once:
                running.append(task.remote(handle, waiting.pop()))
            done, running = ray.wait(running, timeout=1)  # The time-out lets Ctrl-C through.
            with own_errors():
                results = ray.get(done)
            yield from results
    finally:
        for ref in running:
            ray.cancel(ref, force=True)
        if running:  # So that none is still writing when the caller cleans up.
            ray.wait(running, num_returns=len(running), timeout=5)
