"""Find the stray quotes at which a CSV parser would join rows or drop characters, and say nothing."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import TextIO

import pyarrow as pa
import pyarrow.compute as pc

from rl_preproc.errors import InputError
from rl_preproc.logs.readers.csv_layout import Layout

_BLOCK_CHARACTERS = 2**16
_OPEN_CELL = r'"[^"\n]*(?:""[^"\n]*)*'
_VALUE = re.compile(r'[\s"]*([+-]?[\d.,]*([eE][+-]?\d+)?|[\[(].*[\])]|(?i:nan?|n/a|null|none|true|false))[\s"]*')
_OPENS_LIST = re.compile(r'"\s*(\w*\(|[\[{])')
_CLOSES_LIST = re.compile(r'[^"]*[\])}]"')
_FIX = (
    'Put such a cell in quotes and double the quotes in it ("5"" nail"), or pass --quoting none if this file\'s '
    "quotes are ordinary characters."
)


@dataclass
class _LongRow:
    """A row that goes on over several lines, and how many of its later lines look like rows themselves."""

    line: int
    first_line_is_full: bool
    opens_list: bool
    row_lines: int = 0
    text_lines: int = 0


class QuoteCheck:
    """`numeric` names the columns whose numbers tell a swallowed row from a line of text."""

    def __init__(self, layout: Layout, numeric: list[str], trust_pairs: bool) -> None:
        self._layout, self._trust_pairs = layout, trust_pairs
        positions = {name: index for index, name in enumerate(layout.names)}
        self._numeric = [positions[name] for name in numeric]
        mark = rf"\x{ord(layout.delimiter):02x}"
        # A quote that is not a cell's first character, such as an inch mark, is ordinary text.
        cell = rf'(?:{_OPEN_CELL}"[ \x1a]*|[^"{mark}\n][^{mark}\n]*|)'
        self._whole_lines = rf"^{cell}(?:[{mark}\n]{cell})*$"
        self._closed = re.compile(rf"{cell}(?:{mark}{cell})*")
        self._open = re.compile(rf"(?:{cell}{mark})*({_OPEN_CELL})")
        self._row: _LongRow | None = None

    def run(self, text: TextIO) -> None:
        for _ in range(self._layout.skip):
            text.readline()
        first = self._layout.skip + 1
        while block := text.read(_BLOCK_CHARACTERS) + text.readline():
            if self._row or not self._is_plain(block):
                for number, line in enumerate(block.split("\n"), first):
                    self._see(number, line)
            first += block.count("\n")
        if self._row:
            raise InputError(f"line {self._row.line} opens a quote that is never closed. {_FIX}")

    def _is_plain(self, block: str) -> bool:
        return '"' not in block or pc.match_substring_regex(pa.scalar(block, pa.string()), self._whole_lines).as_py()

    def _see(self, number: int, line: str) -> None:
        row = self._row
        text = f'"{line}' if row else line
        if '"' not in text:
            return
        closed = self._closed.fullmatch(text)
        opened = None if closed else self._open.fullmatch(text)
        if not closed and not opened:
            where = f"line {row.line} opens a quote, and line {number}" if row else f"line {number}"
            raise InputError(f"{where} has a quote that closes in the middle of a cell: {line[:80]!r}. {_FIX}")
        if row:
            self._count(row, line)
            if closed:
                self._close(row, number, line)
        elif opened:
            is_full = line.count(self._layout.delimiter) + 1 >= len(self._layout.names)
            self._row = _LongRow(number, is_full, opens_list=bool(_OPENS_LIST.match(opened[1])))

    def _count(self, row: _LongRow, line: str) -> None:
        if not line.strip(f" {self._layout.delimiter}"):
            return
        # The line that closes a cell has the rest of its row, and so may look like a whole one.
        may_be_rest = '"' in line and not row.first_line_is_full
        if self._looks_like_row(line) and not may_be_rest:
            row.row_lines += 1
        elif not may_be_rest:
            row.text_lines += 1

    def _looks_like_row(self, line: str) -> bool:
        cells = line.split(self._layout.delimiter)
        if len(cells) != len(self._layout.names):
            return False
        values = [cells[index] for index in self._numeric]
        return all(map(_VALUE.fullmatch, values)) and any(value.strip('" ') for value in values)

    def _close(self, row: _LongRow, number: int, line: str) -> None:
        self._row = None
        is_list = row.opens_list and _CLOSES_LIST.match(line)
        if row.row_lines > row.text_lines and not is_list and not self._trust_pairs:
            raise InputError(
                f"line {row.line} opens a quote that closes only on line {number}, and the lines between look like "
                f"rows. {_FIX} If they really are one cell, pass --quoting strict."
            )
