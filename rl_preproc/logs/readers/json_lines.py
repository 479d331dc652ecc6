from __future__ import annotations

import codecs
import io
import json
import re
from collections.abc import Iterator

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from rl_preproc.errors import InputError
from rl_preproc.logs.readers import BATCH_BYTES, Source, recordings, window
from rl_preproc.logs.readers.numbers import EXACT_IN_FLOAT, FieldPath, Span, is_number, leaf_columns, map_leaf_types

_IN_STRING = r'(?:[^"\\]|\\.)*'
_STRING_OR_NUMBER = rf'"({_IN_STRING})"|(-?(?:\d[\d.eE+-]*|Infinity))'
# Numbers that Arrow may refuse. This also matches inside text, so it serves only to find types.
_OUTSIZED = r"([:\[,]\s*)(?:(?:-\d{19}|\d{20})[\d.eE+-]*|-?Infinity)"


class JsonSource(Source):
    """One object a line: a row, or one of the old stack's SampleBatches."""

    def inspect(self) -> None:
        self._has_text_numbers = False
        if first := next(self._lines(1), [""])[0].strip():
            if not (first.startswith("{") and first.endswith("}")):
                raise InputError(
                    f"it starts with {first[:40]!r}; expected JSON Lines, one object on each line, as "
                    "DataFrame.to_json(orient='records', lines=True) writes. For another encoding pass --encoding."
                )
            self.is_packed = recordings.is_sample_batch(json.loads(first))
        self.scan(self._sample_batches() if self.is_packed else map(self._survey, self._blocks()))

    def _lines(self, size: int) -> Iterator[list[str]]:
        encoding = "utf-8-sig" if codecs.lookup(self.options.encoding).name == "utf-8" else self.options.encoding
        with io.TextIOWrapper(self.open(), encoding) as text:
            while lines := text.readlines(size):
                if filled := [line for line in lines if not line.isspace()]:
                    yield filled

    def _sample_batches(self) -> Iterator[pa.Table]:
        for lines in self._lines(BATCH_BYTES):
            yield from (recordings.unpack_sample_batch(json.loads(line)) for line in lines)

    def _blocks(self) -> Iterator[str]:
        return (_nan_as_null("".join(lines)) for lines in self._lines(BATCH_BYTES))

    def _survey(self, block: str) -> pa.Table:
        """Note the block's numbers, and give a table with its types and size."""
        table = _parse(_replace(block, _OUTSIZED, r"\11e19"))
        doubtful = set()
        for path, values in leaf_columns(table):
            if path[0] in self.numeric or not is_number(values.type):
                continue
            if pa.types.is_integer(values.type):
                self._note(path, Span.of_integers(values))
            elif pc.max(pc.abs(values)).as_py() < EXACT_IN_FLOAT:
                self._note(path, Span(has_floats=True))
            else:
                doubtful.add(path)
        if doubtful:  # Only their text shows whether these floats are rounded integers.
            for path, values in leaf_columns(_parse_as_text(block, table.schema)):
                if path in doubtful:
                    self._note(path, Span.of_text(values))
        # Arrow reads text that looks like a date as one, which would change it on the way through.
        return table.cast(map_leaf_types(table.schema, _date_as_text))

    def _note(self, path: FieldPath, span: Span) -> None:
        self.spans[path] = self.spans.get(path, span) | span

    def retype(self, spans: dict[FieldPath, Span]) -> None:
        super().retype(spans)
        self._has_text_numbers = any(pa.types.is_string(spans[path].type) for path in self.spans)

    def read(self, start: int, stop: int, schema: pa.Schema) -> Iterator[pa.Table]:
        return window(self._sample_batches() if self.is_packed else map(self._table, self._blocks()), start, stop)

    def _table(self, block: str) -> pa.Table:
        if self._has_text_numbers or "Infinity" in block:
            return _parse_as_text(block, self.schema).cast(self.schema)
        return _parse(pa.py_buffer(block.encode()), self.schema)


def _parse(content: pa.Buffer, schema: pa.Schema | None = None) -> pa.Table:
    whole = pyarrow.json.ReadOptions(block_size=len(content) + 1, use_threads=False)
    return pyarrow.json.read_json(pa.BufferReader(content), whole, pyarrow.json.ParseOptions(schema))


def _parse_as_text(block: str, schema: pa.Schema) -> pa.Table:
    """The block with each number as it is written."""

    def as_text(path: FieldPath, kind: pa.DataType) -> pa.DataType:
        return pa.string() if is_number(kind) else _date_as_text(path, kind)

    return _parse(_replace(block, _STRING_OR_NUMBER, r'"\1\2"'), map_leaf_types(schema, as_text))


def _replace(block: str, pattern: str, replacement: str) -> pa.Buffer:
    return pc.replace_substring_regex(pa.scalar(block, pa.string()), pattern, replacement).as_buffer()


def _nan_as_null(block: str) -> str:
    """Python's json module writes NaN for a missing value of any type, and JSON has none."""
    if "NaN" not in block:
        return block
    return re.sub(rf'("{_IN_STRING}")|NaN', lambda found: found[1] or "null", block)


def _date_as_text(_: FieldPath, kind: pa.DataType) -> pa.DataType:
    return pa.string() if pa.types.is_timestamp(kind) else kind
