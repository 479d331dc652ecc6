from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rl_preproc.errors import InputError
from rl_preproc.logs.readers import BATCH_BYTES, Source, minari, recordings, window
from rl_preproc.logs.readers.numbers import leaf_columns


class ParquetSource(Source):
    """A plain table, or one of RLlib's recordings: packed episodes, or columns of packed arrays."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        with self.file.open() as stream:
            metadata = pq.read_metadata(stream)
            self._int96_unit = _int96_unit(stream, metadata)
            parquet = pq.ParquetFile(stream, metadata=metadata, coerce_int96_timestamp_unit=self._int96_unit)
            padding = minari.padding_rows(self.file, parquet)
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
        self.is_packed = self._episodes or bool(self._packed)
        if self._episodes:
            self.scan(map(recordings.unpack_episodes, self._batches(0, len(groups))))
        else:
            self.rows, self.size = metadata.num_rows - padding, size
            self.schema = recordings.unpack_columns(first, self._packed).schema if self._packed else schema

    def _batches(self, first: int, last: int) -> Iterator[pa.Table]:
        with self.file.open() as stream:
            parquet = pq.ParquetFile(
                stream, buffer_size=2**20, pre_buffer=False, coerce_int96_timestamp_unit=self._int96_unit
            )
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


def _int96_unit(stream: pa.NativeFile, metadata: pq.FileMetaData) -> str:
    """Microseconds, which hold any year and which Spark reads, unless the file's INT96 times are finer."""
    columns = [column.path for column in metadata.schema if column.physical_type == "INT96"]
    if not columns or b"org.apache.spark.version" in (metadata.metadata or {}):  # Spark has no finer times.
        return "us"

    def times(unit: str) -> Iterator[np.ndarray]:
        parquet = pq.ParquetFile(stream, metadata=metadata, coerce_int96_timestamp_unit=unit)
        for batch in parquet.iter_batches(columns=columns):
            for _, values in leaf_columns(pa.table(batch)):
                if pa.types.is_timestamp(values.type):
                    yield values.drop_null().cast(pa.int64()).to_numpy()

    is_fine = is_far = False
    for micros, nanos in zip(times("us"), times("ns")):
        is_fine |= (nanos != micros * 1000).any()  # Where they overflow, both sides do so alike.
        is_far |= (np.abs(micros) > 2**63 // 1000).any()
    if is_fine and is_far:
        raise InputError(
            "its INT96 timestamps have both nanoseconds and years outside 1677 to 2262, and no Parquet type of today "
            "holds both. Save them in microseconds."
        )
    return "ns" if is_fine else "us"
