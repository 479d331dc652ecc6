"""Find a CSV file's header and delimiter: the line and the mark that give the columns asked for."""

from __future__ import annotations

import csv
from dataclasses import dataclass

from rl_preproc.errors import InputError

_DELIMITERS = (",", ";", "\t", "|")
_TITLE_LINES = 100


@dataclass(frozen=True)
class Layout:
    skip: int  # Lines up to and including the header.
    delimiter: str
    names: list[str]


def find_layout(lines: list[str], needed: list[str], delimiter: str | None) -> Layout:
    candidates = [
        Layout(
            number,
            mark,
            [
                name.strip()
                for name in next(csv.reader([line[: csv.field_size_limit()]], delimiter=mark, skipinitialspace=True))
            ],
        )
        for number, line in enumerate(lines[:_TITLE_LINES], 1)
        for mark in ([delimiter] if delimiter else _DELIMITERS)
    ]
    best = max(candidates, key=lambda one: (len(set(needed) & set(one.names)), sum(map(bool, one.names))))
    if missing := [name for name in needed if name not in best.names]:
        raise InputError(
            f"no header has the column {missing[0]!r}; the likeliest, line {best.skip}, has {best.names[:40]}. Name "
            "the columns with --obs and its like, or set --delimiter or --encoding."
        )
    return best
