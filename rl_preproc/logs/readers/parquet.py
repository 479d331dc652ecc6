from __future__ import annotations

import contextlib
import functools
import itertools
import uuid
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rl_preproc.errors import InputError
from rl_preproc.logs.readers import BATCH_BYTES, Source, minari, parquet_sizes, recordings, window
from rl_preproc.logs.readers.numbers import leaf_columns
from rl_preproc.storage import Location

_BYTES_A_COLUMN = 2**14
_MOST_BATCH_ROWS = 2**17


@dataclass(frozen=True)
class _Scan:
    """Stands for a file as one scan saw it, in whatever process."""

    file: Location = field(compare=False)
    id: uuid.UUID = field(default_factory=uuid.uuid4)


@functools.lru_cache(maxsize=4)
def _footer(scan: _Scan) -> tuple[pq.FileMetaData, list[int]]:
    """The metadata, and the rows at which groups begin and end. Parsing it for each piece would be quadratic."""
    with scan.file.open() as stream:
        metadata = pq.read_metadata(stream)
    rows = (metadata.row_group(index).num_rows for index in range(metadata.num_row_groups))
    return metadata, list(itertools.accumulate(rows, initial=0))


class ParquetSource(Source):
    """A plain table, or one of RLlib's recordings: packed episodes, or columns of packed arrays."""

    def inspect(self) -> None:
        self._scan = _Scan(self.file)
        metadata, bounds = _footer(self._scan)
        self._breaks: list[int] | None = bounds[:-1]
        with self.file.open() as stream:
            self._int96_unit = _int96_unit(stream, metadata)
            parquet = self._reader(stream, metadata, pre_buffer=False)
            padding = minari.padding_rows(self.file, parquet)
            schema = parquet.schema_arrow.remove_metadata()
            maybe_packed = "eps_id" in schema.names or schema.names == ["item"]
            first = pa.table(next(parquet.iter_batches(1))) if maybe_packed and metadata.num_rows else None
            mean_bytes, most_bytes = parquet_sizes.row_bytes(stream, metadata)
        self._has_dictionaries = any(map(_has_dictionary, schema.types))
        self._episodes = first is not None and recordings.holds_episodes(first)
        self._packed = [] if first is None else recordings.packed_columns(first)
        self.is_packed = self._episodes or bool(self._packed)
        unpacked_bytes = 0
        if self._packed:
            unpacked = recordings.unpack_columns(first, self._packed)
            schema, unpacked_bytes = unpacked.schema, unpacked.select(self._packed).nbytes
        # Each batch costs time for each column, so a wide file gets larger ones.
        batch_bytes = np.clip(_BYTES_A_COLUMN * len(schema), BATCH_BYTES, 8 * BATCH_BYTES)
        self._batch_rows = int(np.clip(batch_bytes // (most_bytes + unpacked_bytes), 1, _MOST_BATCH_ROWS))
        if self._episodes:
            self.scan(self._unpacked_episodes())
        else:
            self.schema, self.rows = schema, metadata.num_rows - padding
            self.size = int(self.rows * (mean_bytes + unpacked_bytes))

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_breaks": None}  # Every task carries its source, which so must not grow with the file.

    def breaks(self) -> list[int]:
        if self._episodes:
            return [0]
        return self._breaks or _footer(self._scan)[1][:-1]

    def read(self, start: int, stop: int, schema: pa.Schema) -> Iterator[pa.Table]:
        if self._episodes:
            return window(self._unpacked_episodes(), start, stop)
        return (recordings.unpack_columns(table, self._packed) for table in self._stored_rows(start, stop))

    def _unpacked_episodes(self) -> Iterator[pa.Table]:
        metadata, _ = _footer(self._scan)
        return map(recordings.unpack_episodes, self._stored_rows(0, metadata.num_rows))

    def _stored_rows(self, start: int, stop: int) -> Iterator[pa.Table]:
        """Arrow cannot seek inside a row group, so the rows before `start` in its group are decoded and dropped."""
        _, bounds = _footer(self._scan)
        groups = range(bisect_right(bounds, start) - 1, bisect_left(bounds, stop))
        return _merged(window(self._batches(groups), start, stop, bounds[groups.start]), self._batch_rows)

    def _batches(self, groups: range) -> Iterator[pa.Table]:
        metadata, bounds = _footer(self._scan)
        with self.file.open() as stream:
            for _, neighbours in itertools.groupby(groups, lambda group: bounds[group] // self._batch_rows):
                run = list(neighbours)
                # Small groups come in one request. Fetching a huge one ahead would hold all of it in memory.
                is_small = bounds[run[-1] + 1] - bounds[run[0]] <= 4 * self._batch_rows
                parquet = self._reader(stream, metadata, pre_buffer=is_small and not self.file.is_local)
                # Each group has its own dictionaries, and Arrow fails on a nested column that spans two.
                reads = [[group] for group in run] if self._has_dictionaries else [run]
                for together in reads:
                    yield from map(pa.table, parquet.iter_batches(self._batch_rows, together, use_threads=False))

    def _reader(self, stream: pa.NativeFile, metadata: pq.FileMetaData, pre_buffer: bool) -> pq.ParquetFile:
        return pq.ParquetFile(
            stream,
            metadata=metadata,
            buffer_size=2**20,
            pre_buffer=pre_buffer,
            coerce_int96_timestamp_unit=self._int96_unit,
        )


def _has_dictionary(kind: pa.DataType) -> bool:
    kind = getattr(kind, "storage_type", kind)
    children = (kind.field(index).type for index in range(kind.num_fields))
    return pa.types.is_dictionary(kind) or any(map(_has_dictionary, children))


def _merged(tables: Iterable[pa.Table], most_rows: int) -> Iterator[pa.Table]:
    """Neighbouring tables as one, while they have at most so many rows together."""
    waiting: list[pa.Table] = []
    rows = 0
    for table in tables:
        if waiting and rows + len(table) > most_rows:
            yield _concatenated(waiting)
            waiting, rows = [], 0
        waiting.append(table)
        rows += len(table)
    if waiting:
        yield _concatenated(waiting)


def _concatenated(tables: list[pa.Table]) -> pa.Table:
    table = pa.concat_tables(tables)
    with contextlib.suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):  # Joined dictionaries may not fit.
        table = table.combine_chunks()
    return table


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
