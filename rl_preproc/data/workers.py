"""The Ray Data workers that run a policy: tasks on CPUs, and long-lived actors on GPUs."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import ray.data
from ray.data import ActorPoolStrategy, Dataset, TaskPoolStrategy

from rl_preproc.cluster import capacity, gpus
from rl_preproc.cluster.broadcast import Handle
from rl_preproc.cluster.connection import is_client
from rl_preproc.cluster.failures import bounded_attempts
from rl_preproc.errors import SchedulingError

Work = Callable[[Any, pa.Table], Iterator[pa.Table]]  # Takes the broadcast value and a block.


@dataclass(frozen=True, kw_only=True)
class Workers:
    """What each worker takes, and how many there may be."""

    num_gpus: float = 0
    num_cpus: float | None = None
    memory: float | None = None
    concurrency: int | None = None

    def map_blocks(self, ds: Dataset, work: Work, handle: Handle[Any], gpu_batch_rows: int) -> Dataset:
        # Ray asks a GPU stage for a batch size. Without one, a CPU stage fuses with the read before it.
        batch_size = gpu_batch_rows if self.num_gpus else None
        return ds.map_batches(batch_size=batch_size, udf_modifying_row_count=True, **self._arguments(work, handle))

    def map_groups(self, groups: ray.data.grouped_data.GroupedData, work: Work, handle: Handle[Any]) -> Dataset:
        return groups.map_groups(**self._arguments(work, handle))

    def _arguments(self, work: Work, handle: Handle[Any]) -> dict[str, object]:
        shared = {"fn_args": (work, handle), "batch_format": "pyarrow", "zero_copy_batch": True, "memory": self.memory}
        if not self.num_gpus:
            capacity.refuse_impossible([capacity.Need("the policy", {"CPU": self.num_cpus or 1})], "Give Ray a CPU.")
            # Tasks give their CPU back after each block, whereas a pool of actors can starve its own read.
            tasks = TaskPoolStrategy(size=self.concurrency)
            return shared | {"fn": apply_policy, "compute": tasks, "num_cpus": self.num_cpus}
        need = capacity.Need("the policy", {"GPU": self.num_gpus})
        capacity.refuse_impossible([need], "Add a GPU, or use device='cpu'.")
        size = self.concurrency or gpus.worker_count(self.num_gpus)
        actors = ActorPoolStrategy(min_size=1, max_size=size or None, initial_size=size or 1)
        return shared | {
            "fn": ApplyPolicy,
            "compute": actors,
            "num_gpus": self.num_gpus,
            "num_cpus": self.num_cpus or 0,
        }


def with_own_context(ds: Dataset) -> Dataset:
    """A Dataset shares its context with those that it was made from, which must not change."""
    if is_client():
        raise SchedulingError(
            "Ray Data cannot run over ray://. Submit the program with `ray job submit`, or make this call inside a "
            "Ray task. generate_features and evaluate do work over ray://."
        )
    ds = Dataset.copy(ds, _deep_copy=True)
    ds.context.raise_original_map_exception = True  # Else an InputError arrives as a UserCodeException.
    return ds


def apply_policy(table: pa.Table, work: Work, handle: Handle[Any]) -> Iterator[pa.Table]:
    with bounded_attempts():
        yield from work(handle.get(), table)


class ApplyPolicy:
    def __call__(self, table: pa.Table, work: Work, handle: Handle[Any]) -> Iterator[pa.Table]:
        yield from apply_policy(table, work, handle)
