from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rl_preproc.features.readers import BATCH_BYTES, Source, recordings, window


class ParquetSource(Source):
    """A plain table, or one of RLlib's recordings: packed episodes, or columns of packed arrays."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        with self._open() as stream:
            metadata = (parquet := pq.ParquetFile(stream)).metadata
            groups = [metadata.row_group(i) for i in range(metadata.num_row_groups)]
            schema = parquet.schema_arrow
            maybe_packed = "eps_id" in schema.names or schema.names == ["item"]
            first = pa.table(next(parquet.iter_batches(1))) if maybe_packed and metadata.num_rows else None
        self._starts = list(itertools.accumulate((group.num_rows for group in groups), initial=0))
        # Dictionary pages can hide most of a table's size, so each value counts as at least four bytes.
        size = sum(
            max(column.total_uncompressed_size, 4 * column.num_values)
            for group in groups
            for column in map(group.column, range(group.num_columns))
        )
        self._batch_rows = int(np.clip(BATCH_BYTES * metadata.num_rows // max(size, 1), 1, 2**17))
        self._episodes = first is not None and recordings.holds_episodes(first)
        self._packed = [] if first is None else recordings.packed_columns(first)
        self.is_recording = self._episodes or bool(self._packed)
        if self._episodes:
            self.scan(map(recordings.unpack_episodes, self._batches(0, len(groups))))
        else:
            self.rows, self.size = metadata.num_rows, size
            self.schema = recordings.unpack_columns(first, self._packed).schema if self._packed else schema

    def _open(self) -> Any:
        return self.file.fs.open_input_file(self.file.path)

    def _batches(self, first: int, last: int) -> Iterator[pa.Table]:
        with self._open() as stream:
            parquet = pq.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
            for group in range(first, last):
                yield from map(pa.table, parquet.iter_batches(self._batch_rows, [group], use_threads=False))

    def breaks(self) -> list[int]:
        return [0] if self._episodes else self._starts[:-1]

    def read(self, start: int, stop: int, schema: pa.Schema) -> Iterator[pa.Table]:
        groups = len(self._starts) - 1
        if self._episodes:
            return window(map(recordings.unpack_episodes, self._batches(0, groups)), start, stop)
        first = int(np.searchsorted(self._starts, start, "right")) - 1
        tables = window(self._batches(first, groups), start, stop, self._starts[first])
        return (recordings.unpack_columns(table, self._packed) for table in tables)
