"""Find a CSV file's header and delimiter: the line and the mark that give the columns asked for."""

from __future__ import annotations

import csv
import re
from dataclasses import dataclass

from rl_preproc.errors import InputError
from rl_preproc.tables.arrays import NUMBER

_DELIMITERS = (",", ";", "\t", "|")
_TITLE_LINES = 100


@dataclass(frozen=True)
class Layout:
    skip: int  # Lines up to and including the header.
    delimiter: str
    names: list[str]


def find_layout(lines: list[str], needed: list[str], delimiter: str | None) -> Layout:
    marks = [delimiter] if delimiter else _DELIMITERS
    candidates = [
        Layout(number, mark, _cells(line, mark))
        for number, line in enumerate(lines[:_TITLE_LINES], 1)
        for mark in marks
    ]

    # Where columns are numbered, a row of data can look like the header, which is then the first that fits.
    numbered = all(re.match(NUMBER, name) for name in needed)

    def fit(one: Layout) -> tuple[int, int]:
        words = [name for name in one.names if name and not re.match(NUMBER, name)]
        return len(set(needed) & set(one.names)), 0 if numbered else len(words)

    best = max(candidates, key=fit)
    present = set(best.names)
    if missing := [name for name in needed if name not in present]:
        raise InputError(
            f"no header has the column {missing[0]!r}; the likeliest, line {best.skip}, has {best.names[:40]}. Name "
            "the columns with --obs and its like, or set --delimiter or --encoding."
        )
    return best


def _cells(line: str, delimiter: str) -> list[str]:
    (row,) = csv.reader([line[: csv.field_size_limit()]], delimiter=delimiter, skipinitialspace=True)
    return [cell.strip() for cell in row]
