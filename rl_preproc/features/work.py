"""The tasks of a feature job. Each writes one file whole, so that it can be repeated or skipped."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rl_preproc.errors import RLPreprocError
from rl_preproc.features.folder import Claim
from rl_preproc.logs.logs import LogStage, read_piece
from rl_preproc.logs.pieces import Piece
from rl_preproc.storage import Location
from rl_preproc.tables import arrays
from rl_preproc.tables.columns import POSITION
from rl_preproc.tables.episodes import buckets
from rl_preproc.tables.stage import BLOCK_BYTES


class PolicyFailure(RLPreprocError, RuntimeError):
    """The policy or its device failed, through no fault of the input."""


@dataclass(frozen=True)
class ScorePiece:
    target: Location
    piece: Piece


@dataclass(frozen=True)
class DealPiece:
    """Sort a piece's rows into buckets by episode, as a file with a batch for each bucket."""

    target: Location
    piece: Piece
    buckets: int

    def is_done(self) -> bool:
        if not self.target.is_file():
            return False
        with self.target.open() as stream:
            try:
                pa.ipc.open_file(stream)
            except (pa.ArrowInvalid, OSError):  # A crash of the machine can leave it cut short.
                return False
        return True


@dataclass(frozen=True)
class ScoreBucket:
    target: Location
    bucket: int
    dealt: list[Location]


Task = ScorePiece | DealPiece | ScoreBucket


@dataclass(frozen=True)
class Worker:
    stage: LogStage
    schema: pa.Schema  # Of the input.
    claim: Claim

    def __call__(self, task: Task) -> int:
        """Do the task, and return the rows that it finished."""
        self.claim.require()
        if isinstance(task, DealPiece):
            self._deal(task)
            return 0
        tables = [_gather(task)] if isinstance(task, ScoreBucket) else read_piece(task.piece, self.schema)
        return self._write(task.target, (result for table in tables for result in self._score(table)))

    def _score(self, table: pa.Table) -> Iterator[pa.Table]:
        try:
            for result in self.stage.stream(table):
                yield result.drop_columns([POSITION])
        except RLPreprocError:
            raise
        except Exception as error:
            raise PolicyFailure(
                f"the policy failed ({type(error).__name__}: {str(error)[:500]}). The finished parts are kept: mend "
                "that, and run the same job again."
            ) from error

    def _deal(self, task: DealPiece) -> None:
        table = pa.concat_tables(read_piece(task.piece, self.schema)).combine_chunks()
        bucket = buckets(table, self.stage.stage.options, task.buckets)
        order = np.argsort(bucket, kind="stable")
        (batch,) = table.to_batches()
        with task.target.replacing() as stream, pa.ipc.new_file(stream, table.schema) as writer:
            for rows in np.split(order, np.searchsorted(bucket[order], np.arange(1, task.buckets))):
                writer.write_batch(batch.take(rows))

    def _write(self, target: Location, tables: Iterable[pa.Table]) -> int:
        schema, rows = self.stage.no_rows.schema, 0
        # Looking for repeats among floats costs a third of the writing time and finds none.
        repeating = [field.name for field in schema if arrays.holds_scalars(field.type) and not _is_float(field)]
        with target.replacing() as stream, pq.ParquetWriter(stream, schema, use_dictionary=repeating) as writer:
            for group in _row_groups(tables):
                writer.write_table(group)
                rows += len(group)
        return rows


def _is_float(field: pa.Field) -> bool:
    return bool(pa.types.is_floating(field.type))


def _gather(task: ScoreBucket) -> pa.Table:
    batches = []
    for file in task.dealt:
        with file.open() as stream:
            batches.append(pa.ipc.open_file(stream).get_batch(task.bucket))
    return pa.Table.from_batches(batches)


def _row_groups(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """The tables joined up to a block's size, since readers pay for each row group."""
    held, size = [], 0
    for table in tables:
        held.append(table)
        size += table.nbytes
        if size >= BLOCK_BYTES:
            yield pa.concat_tables(held)
            held, size = [], 0
    if held:
        yield pa.concat_tables(held)
