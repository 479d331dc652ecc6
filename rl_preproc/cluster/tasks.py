"""Run one function over many items on Ray's workers."""

from __future__ import annotations

from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

import ray

from rl_preproc.cluster import gpus
from rl_preproc.cluster.broadcast import Handle
from rl_preproc.cluster.failures import bounded_attempts, own_errors

Item = TypeVar("Item")
Result = TypeVar("Result")

_FEWEST_QUEUED = 100  # However small the cluster is now, so that an autoscaler sees the work.


def _call(work: Handle[Callable[[Item], Result]], items: list[Item]) -> list[Result]:
    with bounded_attempts():
        return [work.get()(item) for item in items]


class _GpuWorker:
    """An actor keeps its GPU, whereas a task's reused process may get another than the one that CUDA opened."""

    def call(self, work: Handle[Callable[[Item], Result]], items: list[Item]) -> list[Result]:
        return _call(work, items)


def run_tasks(
    work: Callable[[Item], Result],
    items: Sequence[Item],
    *,
    at_once: int | None = None,
    num_cpus: float = 1,
    num_gpus: float = 0,
) -> Generator[Result, None, None]:
    """Yield results as they come. `work` goes to each node once, and must be safe to repeat."""
    # "DEFAULT" leaves a calling Train worker's placement group, which has no room.
    options = {"num_cpus": num_cpus, "num_gpus": num_gpus, "scheduling_strategy": "DEFAULT"}
    task = ray.remote(max_retries=-1, **options)(_call)
    actor = ray.remote(max_restarts=-1, max_task_retries=-1, **options)(_GpuWorker)
    handle, waiting, left = Handle(work), list(reversed(items)), len(items)
    running: dict[ray.ObjectRef, Callable[..., ray.ObjectRef]] = {}  # Each call, and how to make the next in its place.
    actors: list[ray.actor.ActorHandle] = []
    try:
        while left:
            for _ in range(min(len(waiting), (at_once or _present_room(num_gpus)) - len(running))):
                if not num_gpus:
                    running[task.remote(handle, [waiting.pop()])] = task.remote
                elif len(actors) < len(items):  # It gets work only once it has answered, as it may never start.
                    actors.append(actor.remote())
                    running[actors[-1].call.remote(handle, [])] = actors[-1].call.remote
            for ref in ray.wait(list(running), timeout=1)[0]:  # The time-out lets Ctrl-C through.
                submit = running.pop(ref)
                with own_errors():
                    results = ray.get(ref)
                if waiting:
                    running[submit(handle, [waiting.pop()])] = submit
                left -= len(results)
                yield from results
    finally:
        for one in actors:
            ray.kill(one)
        if running and not actors:
            for ref in running:
                ray.cancel(ref)
            ray.wait(list(running), num_returns=len(running), timeout=10)  # So that none writes during the clean-up.


def _present_room(num_gpus: float) -> int:
    if num_gpus:
        return max(gpus.worker_count(num_gpus), 1)
    return max(2 * int(ray.cluster_resources().get("CPU", 0)), _FEWEST_QUEUED)
