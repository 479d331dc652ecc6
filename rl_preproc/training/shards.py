"""A worker's share of a dataset, as windows of NumPy arrays."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import ray.data
import ray.train

from rl_preproc.errors import InputError
from rl_preproc.training.tensors import Window, to_arrays

_PADDING = "_rl_preproc_padding"
_WINDOW_BYTES = 2**29
# Joining blocks needs room for a copy, and the model needs some too.
_SHARE_OF_MEMORY = 0.25


class Block(NamedTuple):
    ref: ray.ObjectRef
    rows: int
    size: int


class _Slice(NamedTuple):
    ref: ray.ObjectRef
    start: int
    stop: int
    size: float


def _place(is_split: bool) -> tuple[int, int]:
    """This worker's rank, and the number of those that share the dataset."""
    context = ray.train.get_context()
    return (context.get_world_rank(), context.get_world_size()) if is_split else (0, 1)


def _memory_budget() -> float:
    here = ray.get_runtime_context().get_node_id()
    memory = next(node["Resources"].get("memory", 0) for node in ray.nodes() if node["NodeID"] == here)
    return _SHARE_OF_MEMORY * memory / ray.train.get_context().get_local_world_size()


class StoredShard:
    """Rows of a materialized dataset. They are kept as one window if they fit in memory."""

    mixing_bytes = 0

    def __init__(self, blocks: list[Block], is_split: bool) -> None:
        self._blocks, self._is_split = blocks, is_split
        self._kept: dict[tuple[str, ...] | None, Window] = {}

    @classmethod
    def of(cls, ds: ray.data.dataset.MaterializedDataset, is_split: bool) -> StoredShard:
        blocks = [
            Block(ref, metadata.num_rows, metadata.size_bytes)
            for bundle in ds.iter_internal_ref_bundles()
            for ref, metadata in zip(bundle.block_refs, bundle.metadata)
        ]
        return cls(blocks, is_split)

    def row_bounds(self) -> tuple[int, int]:
        """The fewest and the most rows that any worker has."""
        share = sum(block.rows for block in self._blocks) / _place(self._is_split)[1]
        return math.floor(share), math.ceil(share)

    def windows(self, columns: tuple[str, ...] | None, rng: np.random.Generator | None) -> Iterator[Window]:
        if columns in self._kept:
            yield self._kept[columns]
            return
        slices, budget = self._slices(), _memory_budget()
        if sum(one.size for one in slices) <= budget:
            self._kept[columns] = _fetch(slices, columns)
            yield self._kept[columns]
            return
        if rng is not None:
            slices = [slices[index] for index in rng.permutation(len(slices))]
        at_once = max(int(min(budget / 2, _WINDOW_BYTES) / max(one.size for one in slices)), 1)
        for start in range(0, len(slices), at_once):
            yield _fetch(slices[start : start + at_once], columns)

    def _slices(self) -> list[_Slice]:
        rank, workers = _place(self._is_split)
        total = sum(block.rows for block in self._blocks)
        first, last = total * rank // workers, total * (rank + 1) // workers
        slices, at = [], 0
        for block in self._blocks:
            start, stop = max(first - at, 0), min(last - at, block.rows)
            if start < stop:
                slices.append(_Slice(block.ref, start, stop, block.size * (stop - start) / block.rows))
            at += block.rows
        return slices


def _fetch(slices: Sequence[_Slice], columns: tuple[str, ...] | None) -> Window:
    tables = ray.get([one.ref for one in slices])
    return to_arrays([table[one.start : one.stop] for table, one in zip(tables, slices)], columns)


@dataclass(frozen=True)
class StreamedShard:
    """Rows that Ray Train streams and splits, a block at a time.

    Its split drops the rows that do not divide among the workers. So the loader takes a twin of the dataset, padded
    until none is left over, and leaves the padding out.
    """

    name: str
    rows: int
    is_split: bool
    mixing_bytes = 2**26

    def padded_twins(self, ds: ray.data.Dataset, worker_counts: range) -> dict[str, ray.data.Dataset]:
        paddings = {self._padding(count) for count in worker_counts if self.is_split} - {0}
        return {self._key(rows): ds.union(ray.data.from_arrow(pa.table({_PADDING: [0] * rows}))) for rows in paddings}

    def _padding(self, workers: int) -> int:
        return -self.rows % workers

    def _key(self, padding: int) -> str:
        return f"{self.name}+{padding}" if padding else self.name

    def row_bounds(self) -> tuple[int, int]:
        workers = _place(self.is_split)[1]
        most = math.ceil(self.rows / workers)
        return most - self._padding(workers), most

    def windows(self, columns: tuple[str, ...] | None, rng: np.random.Generator | None) -> Iterator[Window]:
        shard = ray.train.get_dataset_shard(self._key(self._padding(_place(self.is_split)[1])))
        rows = 0
        for table in shard.iter_batches(batch_size=None, batch_format="pyarrow"):
            rows += len(table)
            if len(table) and _PADDING not in table.column_names:
                yield to_arrays([table], columns)
        if rows != self.row_bounds()[1]:
            raise InputError(
                f"dataset {self.name!r} had {self.rows:,} rows when it was counted, and has another number now. A "
                "stream must give the same rows in each epoch; otherwise use stream=False."
            )


Shard = StoredShard | StreamedShard
