from __future__ import annotations

import functools
import io
import itertools
import re
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from rl_preproc.errors import InputError
from rl_preproc.features.readers import BATCH_BYTES, Source, csv_values, window
from rl_preproc.features.readers.csv_layout import find_layout


class CsvSource(Source):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        settings = self.settings
        with io.TextIOWrapper(self.open(), self.options.encoding) as text:
            lines = [line.lstrip("\ufeff") for line in itertools.islice(text, 101)]
        if not any(line.strip() for line in lines):
            return
        self._layout = find_layout(lines, settings.inputs, self.options.delimiter)
        self._names = [name or f"column_{i}" for i, name in enumerate(self._layout.names)]
        if twice := [name for name in self._names if self._names.count(name) > 1]:
            raise InputError(f"the header names two columns {twice[0]!r}; rename one.")
        evidence = {name: csv_values.Evidence() for name in self._names}
        last = ""
        for table in self._text() if len(lines) > self._layout.skip else ():
            self.rows, self.size = self.rows + len(table), self.size + table.nbytes
            for name, column in evidence.items():
                column.see(table[name])
            last = table[0][-1].as_py() if len(table) else last
        if re.fullmatch(r"(grand )?totals?:?|sum:?", last.strip().lower()):
            raise InputError(f"the last row starts with {last!r}, so it seems to sum up the others. Remove it.")
        ids = (settings.episode_column, settings.agent_column)
        self._numeric = [name for name in settings.inputs if name not in ids]
        needed = {name: evidence[name] for name in self._numeric}
        self._decimal = csv_values.decimal_mark(
            needed, list(evidence.values()), self._layout.delimiter, self.options.decimal
        )
        # A delimiter at the end of each line makes a column with no name and no values.
        kept = [name for name, given in zip(self._names, self._layout.names) if given or not evidence[name].blank]
        self.schema = pa.schema([(name, evidence[name].type(self._decimal, name in ids)) for name in kept])

    def _text(self) -> Iterator[pa.Table]:
        layout, ragged = self._layout, []

        def on_ragged(row: Any) -> str:
            if not row.text.strip(f" \t\x1a{layout.delimiter}"):
                return "skip"
            ragged.append(row)
            return "error"

        reading = pyarrow.csv.ReadOptions(
            use_threads=False,
            block_size=BATCH_BYTES,
            skip_rows=layout.skip,
            column_names=self._names,
            encoding=self.options.encoding,
        )
        parsing = pyarrow.csv.ParseOptions(
            delimiter=layout.delimiter, newlines_in_values=True, invalid_row_handler=on_ragged
        )
        as_text = pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(self._names, pa.string()))
        try:
            with self.open() as stream:
                for batch in pyarrow.csv.open_csv(stream, reading, parsing, as_text):
                    filled = (pc.not_equal(pc.ascii_trim_whitespace(column), "") for column in batch.columns)
                    yield pa.table(batch.filter(functools.reduce(pc.or_, filled)))
        except pa.ArrowInvalid as error:
            if not ragged:
                raise
            raise InputError(
                f"row {ragged[0].number} has {ragged[0].actual_columns} cells, but the header has {len(self._names)}: "
                f"{ragged[0].text[:80]!r}. Mend or remove that row, quote cells that hold {layout.delimiter!r}, or "
                "set --delimiter."
            ) from error

    def read(self, start: int, stop: int, schema: pa.Schema) -> Iterator[pa.Table]:
        for table in window(self._text(), start, stop):
            columns = {}
            for name in self.schema.names:
                kind = schema.field(name).type
                text = table[name]
                if name in self._numeric and self._decimal == "," and pa.types.is_string(kind):
                    text = pc.replace_substring_regex(text, r"^(\s*[+-]?\d*),(\d+([eE][+-]?\d+)?\s*)$", r"\1.\2")
                columns[name] = csv_values.convert(text, kind, self._decimal)
            yield pa.table(columns)
