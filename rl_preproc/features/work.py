"""What one task of a feature job does. Each writes one file whole, so that it can be repeated or skipped."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rl_preproc.errors import InputError, OutputError, RLPreprocError
from rl_preproc.features.plan import Piece, Task
from rl_preproc.logs.readers import naming_file
from rl_preproc.logs.schemas import conformed
from rl_preproc.storage import Location
from rl_preproc.tables import arrays
from rl_preproc.tables.episodes import buckets
from rl_preproc.tables.stage import Stage


class PolicyFailure(RLPreprocError, RuntimeError):
    """The policy or its device failed, through no fault of the input."""


def is_dealt(file: Location) -> bool:
    """Whether a dealing task's file is there, and whole."""
    if not file.is_file():
        return False
    with file.open() as stream:
        try:
            pa.ipc.open_file(stream)
        except (pa.ArrowInvalid, OSError):
            return False
    return True


@dataclass(frozen=True)
class Worker:
    stage: Stage
    schema: pa.Schema
    claim: Location

    def __call__(self, task: Task) -> int:
        """Do the task, and return the rows that it finished."""
        if not self.claim.is_file():
            raise OutputError(
                f"a worker cannot see {self.claim}. Either another job has taken the output folder, or the nodes "
                "share no disk: on a cluster, input and output must be URIs or lie on a shared mount."
            )
        if task.deal_into:
            self._deal(task)
            return 0
        if task.gather:
            return self._write(task.target, [self.apply(self._gather(*task.gather))])
        return self._write(task.target, self._applied(task.pieces))

    def apply(self, table: pa.Table, positions: np.ndarray | None = None) -> pa.Table:
        try:
            result = self.stage(table, positions)
        except RLPreprocError:
            raise
        except Exception as error:
            raise PolicyFailure(
                f"the policy failed ({type(error).__name__}: {str(error)[:500]}). The finished parts are kept: mend "
                "that, and run the same job again."
            ) from error
        name, *others = self.stage.settings.obs_columns
        if not others and arrays.is_text(table[name].type):
            # Observations that a cell holds as text go out as lists, which Ray Train turns into tensors.
            lists = arrays.parse_lists(arrays.contiguous(table[name]))
            return result.set_column(table.column_names.index(name), name, lists)
        return result

    def _read(self, piece: Piece) -> Iterator[pa.Table]:
        with naming_file(piece.source.file), piece.source.stamp.unchanged():
            for table in piece.source.read(piece.start, piece.stop, self.schema):
                yield conformed(table, self.schema, piece.source.partition)

    def _applied(self, pieces: list[Piece]) -> Iterator[pa.Table]:
        for piece in pieces:
            position = piece.position
            batches = (rows for table in self._read(piece) for rows in table.to_batches(self.stage.most_rows))
            for rows in batches:
                positions = np.arange(position, position + len(rows)) if self.stage.needs_positions else None
                position += len(rows)
                try:
                    yield self.apply(pa.table(rows), positions)
                except InputError as error:
                    raise InputError(f"{piece.source.file}: {error}") from error

    def _deal(self, task: Task) -> None:
        tables = [table for piece in task.pieces for table in self._read(piece)]
        table = pa.concat_tables(tables).combine_chunks()
        bucket = buckets(table[self.stage.settings.episode_column], task.deal_into)
        order = np.argsort(bucket, kind="stable")
        with task.target.replacing() as stream, pa.ipc.new_file(stream, self.schema) as writer:
            (batch,) = table.to_batches()
            for rows in np.split(order, np.searchsorted(bucket[order], np.arange(1, task.deal_into))):
                writer.write_batch(batch.take(rows))

    def _gather(self, bucket: int, files: list[Location]) -> pa.Table:
        batches = []
        for file in files:
            with file.open() as stream:
                batches.append(pa.ipc.open_file(stream).get_batch(bucket))
        return pa.Table.from_batches(batches)

    def _write(self, target: Location, tables: Iterable[pa.Table]) -> int:
        schema, rows = self.apply(arrays.no_rows(self.schema)).schema, 0
        # Looking for repeats among floats costs a third of the writing time and finds none.
        repeating = [field.name for field in schema if arrays.is_text(field.type) or pa.types.is_integer(field.type)]
        with target.replacing() as stream, pq.ParquetWriter(stream, schema, use_dictionary=repeating) as writer:
            for table in tables:
                writer.write_table(table)
                rows += len(table)
        return rows
