from __future__ import annotations

import functools
import io
import itertools
import math
import re
from collections import Counter
from collections.abc import Iterator

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from rl_preproc.errors import InputError
from rl_preproc.logs.readers import BATCH_BYTES, Source, csv_values, window
from rl_preproc.logs.readers.csv_layout import find_layout
from rl_preproc.logs.readers.csv_quotes import QuoteCheck
from rl_preproc.logs.readers.numbers import Span, is_number


class CsvSource(Source):
    def inspect(self) -> None:
        with io.TextIOWrapper(self.open(), self.options.encoding) as text:
            lines = [line.lstrip("\ufeff") for line in itertools.islice(text, 101)]
        if not any(line.strip() for line in lines):
            return
        self._layout = find_layout(lines, self.settings.inputs, self.options.delimiter)
        self._names = [name or f"column_{i}" for i, name in enumerate(self._layout.names)]
        if twice := [name for name, count in Counter(self._names).items() if count > 1]:
            raise InputError(f"the header names two columns {twice[0]!r}; rename one.")
        inputs = set(self.settings.inputs)
        profiles = {name: self._new_profile(name, name in inputs) for name in self._names}
        last_row = self._survey(profiles) if len(lines) > self._layout.skip else None
        needed = {name: profiles[name] for name in self.numeric}
        self._decimal = csv_values.decimal_mark(
            needed, list(profiles.values()), self._layout.delimiter, self.options.decimal
        )
        if last_row is not None:
            self._refuse_totals(last_row)
        # A delimiter at the end of each line makes a column with no name and no values.
        kept = [name for name, given in zip(self._names, self._layout.names) if given or not profiles[name].blank]
        self.schema = pa.schema([(name, profiles[name].type(self._decimal)) for name in kept])
        for field in self.schema:
            if is_number(field.type) and field.name not in self.numeric:
                self.spans[field.name,] = profiles[field.name].span | Span(has_floats=pa.types.is_floating(field.type))

    def _new_profile(self, name: str, is_input: bool) -> csv_values.ColumnProfile:
        if name in self.numeric:
            return csv_values.ColumnProfile(passes_through=False, is_id=False)
        is_id = is_input or csv_values.is_id_name(name)
        return csv_values.ColumnProfile(passes_through=True, is_id=is_id)

    def _survey(self, profiles: dict[str, csv_values.ColumnProfile]) -> pa.Table | None:
        """Look at every row, and give the last."""
        if self.options.quoting != "none":
            with io.TextIOWrapper(self.open(), self.options.encoding) as text:
                QuoteCheck(self._layout, list(self.numeric), trust_pairs=self.options.quoting == "strict").run(text)
        last_row = None
        for table in self._text():
            self.rows, self.size = self.rows + len(table), self.size + table.nbytes
            for name, column in profiles.items():
                column.see(table[name])
            if len(table):
                last_row = table.slice(len(table) - 1)
        return last_row

    def _refuse_totals(self, last_row: pa.Table) -> None:
        """A row of totals has such a label, and the sums of the rows above in most of the policy's columns."""
        label = last_row[0][0].as_py()
        if not re.fullmatch(r"(grand )?totals?:?|sum:?", label.strip().lower()):
            return
        sums = dict.fromkeys(self.numeric, 0.0)
        for table in window(self._text(), 0, self.rows - 1):
            for name in sums:
                sums[name] += pc.sum(csv_values.as_floats(table[name], self._decimal)).as_py() or 0
        is_sum = []
        for name, total in sums.items():
            value = csv_values.as_floats(last_row[name], self._decimal)[0].as_py()
            if total and value is not None:
                is_sum.append(math.isclose(value, total, rel_tol=0.01, abs_tol=0.005))  # Totals are often rounded.
        if 2 * sum(is_sum) > len(is_sum):
            raise InputError(f"the last row starts with {label!r} and holds the sums of the others. Remove it.")

    def _text(self) -> Iterator[pa.Table]:
        layout, ragged = self._layout, []

        def on_ragged(row: pyarrow.csv.InvalidRow) -> str:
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
            delimiter=layout.delimiter,
            quote_char=False if self.options.quoting == "none" else '"',
            newlines_in_values=True,
            invalid_row_handler=on_ragged,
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
                if name in self.numeric and self._decimal == "," and pa.types.is_string(kind):
                    text = pc.replace_substring_regex(text, r"^(\s*[+-]?\d*),(\d+([eE][+-]?\d+)?\s*)$", r"\1.\2")
                columns[name] = csv_values.convert(text, kind, self._decimal)
            yield pa.table(columns)
