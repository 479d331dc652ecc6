"""Users' files as one table, and a `Stage` fitted to them. `read`, the trainer and `features` all start here."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import pyarrow as pa

from rl_preproc.errors import InputError
from rl_preproc.logs.files import InputFile
from rl_preproc.logs.pieces import Piece
from rl_preproc.logs.readers import ReadOptions, Source, naming_file
from rl_preproc.logs.schemas import common_schema, conformed
from rl_preproc.tables import arrays
from rl_preproc.tables.columns import POSITION, BadRowError
from rl_preproc.tables.options import ColumnOptions
from rl_preproc.tables.stage import Stage


@dataclass(frozen=True, repr=False)
class Logs:
    sources: list[Source]
    schema: pa.Schema

    @classmethod
    def scan(cls, files: list[InputFile], reading: ReadOptions, columns: ColumnOptions) -> Logs:
        sources = [source for file in files if (source := file.scan(reading, columns)).schema]
        for source in sources:
            with naming_file(source.file):
                columns.check_names(list(dict.fromkeys([*source.schema.names, *source.partition])))
        if not sources:
            return cls([], pa.schema(dict.fromkeys(columns.inputs, pa.null())))
        return cls(sources, arrays.with_wide_dictionaries(common_schema(sources)))

    @property
    def rows(self) -> int:
        return sum(source.rows for source in self.sources)

    @property
    def size(self) -> int:
        """In bytes, once decoded."""
        return sum(source.size for source in self.sources)


def read_piece(piece: Piece, schema: pa.Schema) -> Iterator[pa.Table]:
    """The piece's rows in the schema of all files, with their positions."""
    for rows in piece:
        source, position = rows.source, rows.position
        with naming_file(source.file), source.stamp.unchanged():
            for table in source.read(rows.start, rows.stop, schema):
                positions = pa.array(np.arange(position, position + len(table)))
                yield conformed(table, schema, source.partition).append_column(POSITION, positions)
                position += len(table)


class LogStage:
    """A `Stage` for the tables of `read_piece`. Whatever the schema can show to be wrong fails when it is built."""

    def __init__(self, stage: Stage, logs: Logs) -> None:
        self.stage = stage
        self._files = [str(source.file) for source in logs.sources]
        self._starts = list(accumulate((source.rows for source in logs.sources), initial=0))
        (self.no_rows,) = self.stream(arrays.no_rows(logs.schema))

    def stream(self, table: pa.Table) -> Iterator[pa.Table]:
        try:
            yield from map(self._with_lists, self.stage.stream(table))
        except BadRowError as error:
            if error.position is None:
                raise
            index = bisect_right(self._starts, error.position) - 1
            row = error.position - self._starts[index] + 1
            raise InputError(f"{self._files[index]}: {error} The first is the file's row {row:,}.") from None

    def _with_lists(self, table: pa.Table) -> pa.Table:
        """Observations that a cell holds as text go out as lists, which become tensors in training."""
        name, *others = self.stage.options.obs_columns
        if others or not arrays.is_text(table[name].type):
            return table
        lists = arrays.parse_lists(arrays.contiguous(table[name]))
        return table.set_column(table.schema.get_field_index(name), name, lists)
