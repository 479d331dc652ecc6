"""How many cores the caller may use, and work spread over threads that share them."""

from __future__ import annotations

import math
import os
import threading
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from functools import cache
from itertools import chain, islice
from pathlib import Path, PurePosixPath
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

_this_thread = threading.local()


def usable_cores() -> int:
    """The cores that this process may keep busy or, inside `in_threads`, this thread's share of them."""
    if hasattr(_this_thread, "cores"):
        return _this_thread.cores
    cores = min(_visible_cores(), cgroup_quota())
    limit = os.environ.get("OMP_NUM_THREADS", "")  # Ray sets it to each worker's share.
    if limit.isdecimal():
        cores = min(cores, int(limit))
    return max(math.ceil(cores), 1)


def _visible_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


@cache
def cgroup_quota(membership: Path = Path("/proc/self/cgroup"), mount: Path = Path("/sys/fs/cgroup")) -> float:
    """The lowest CPU quota, in cores, of this process's cgroups and their parents. Infinite if there is none."""
    try:
        lines = os.fsdecode(membership.read_bytes()).splitlines()
    except OSError:
        return math.inf
    quotas = []
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):  # Version 2 names no controller.
            continue
        # A container may see its own group at the top of the mount, which this walk reaches last.
        group = PurePosixPath(path.lstrip("/"))
        quotas += [_quota_of(mount / controllers / folder) for folder in (group, *group.parents)]
    return min(quotas, default=math.inf)


def _quota_of(group: Path) -> float:
    try:
        if (group / "cpu.max").exists():
            quota, period = (group / "cpu.max").read_text().split()
        else:
            quota = (group / "cpu.cfs_quota_us").read_text()
            period = (group / "cpu.cfs_period_us").read_text()
        cores = int(quota) / int(period)
    except (OSError, ValueError):  # Version 2 writes "max" for no quota.
        return math.inf
    return cores if cores > 0 else math.inf  # Version 1 writes -1.


def in_threads(work: Callable[[Item], Result], items: Iterable[Item], count: int) -> Generator[Result, None, None]:
    """Do `work` on each item on at most `count` threads, and yield the results as they finish.

    Where one thread is enough, it is the caller's. An error, Ctrl-C or `close()` starts no further item, and waits
    for those that are running.
    """
    waiting = iter(items)
    first = list(islice(waiting, max(count, 1)))
    if len(first) <= 1:
        for item in chain(first, waiting):
            yield work(item)
        return
    share = max(usable_cores() // len(first), 1)
    with ThreadPoolExecutor(len(first), initializer=_take_share, initargs=(share,)) as pool:
        # Only a free thread is handed an item, so nothing is left queued when the loop stops.
        running = {pool.submit(work, item) for item in first}
        del first
        while running:
            finished, running = wait(running, return_when=FIRST_COMPLETED)
            if not any(future.exception() for future in finished):
                running |= {pool.submit(work, item) for item in islice(waiting, len(finished))}
            for future in finished:
                yield future.result()


def _take_share(cores: int) -> None:
    _this_thread.cores = cores
