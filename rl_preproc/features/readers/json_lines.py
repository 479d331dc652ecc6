from __future__ import annotations

import codecs
import io
import json
import re
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.json

from rl_preproc.errors import InputError
from rl_preproc.features.readers import BATCH_BYTES, Source, recordings, window


class JsonSource(Source):
    """One object a line: a row, or one of the old stack's SampleBatches."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        if first := next(self._lines(1), [""])[0].strip():
            if not (first.startswith("{") and first.endswith("}")):
                raise InputError(
                    f"it starts with {first[:40]!r}; expected JSON Lines, one object on each line, as "
                    "DataFrame.to_json(orient='records', lines=True) writes. For another encoding pass --encoding."
                )
            self.is_recording = recordings.is_sample_batch(json.loads(first))
        self.scan(self._tables(None))

    def _lines(self, size: int) -> Iterator[list[str]]:
        encoding = "utf-8-sig" if codecs.lookup(self.options.encoding).name == "utf-8" else self.options.encoding
        with io.TextIOWrapper(self.open(), encoding) as text:
            while lines := text.readlines(size):
                if filled := [line for line in lines if not line.isspace()]:
                    yield filled

    def _tables(self, schema: pa.Schema | None) -> Iterator[pa.Table]:
        for lines in self._lines(BATCH_BYTES):
            if self.is_recording:
                yield from (recordings.unpack_sample_batch(json.loads(line)) for line in lines)
                continue
            content = "".join(map(_nan_as_null, lines)).encode()
            whole = pyarrow.json.ReadOptions(block_size=len(content) + 1, use_threads=False)
            table = pyarrow.json.read_json(pa.BufferReader(content), whole, pyarrow.json.ParseOptions(schema))
            # The scan must not let a chunk of dates clash with a chunk of other text.
            yield (
                table if schema else table.cast(pa.schema([f.with_type(_dates_as_text(f.type)) for f in table.schema]))
            )

    def read(self, start: int, stop: int, schema: pa.Schema) -> Iterator[pa.Table]:
        return window(self._tables(self.schema), start, stop)


def _nan_as_null(line: str) -> str:
    """Python's json module writes NaN and Infinity, which JSON does not have."""
    if "NaN" not in line and "Infinity" not in line:
        return line
    return re.sub(r'("(?:[^"\\]|\\.)*")|NaN|-?Infinity', lambda found: found[1] or "null", line)


def _dates_as_text(kind: pa.DataType) -> pa.DataType:
    """Arrow reads text that looks like a date as one, which would change it on the way through."""
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(_dates_as_text(field.type)) for field in kind])
    if pa.types.is_list(kind):
        return pa.list_(_dates_as_text(kind.value_type))
    return pa.string() if pa.types.is_timestamp(kind) else kind
