"""Give CSV text a type only where that changes no value, so that an id such as 007 stays as it is."""

from __future__ import annotations

import re

import pyarrow as pa
import pyarrow.compute as pc

from rl_preproc.errors import InputError
from rl_preproc.logs.readers.numbers import Span

_MISSING = pa.array(["", "NA", "N/A", "n/a", "#N/A", "null", "NULL", "None"])
_DIGITS = r"(0|[1-9]\d{0,14})"
_KINDS = {
    "int": r"^-?(0|[1-9]\d{0,17})$",
    "bool": r"^(?i:true|false)$",
    **{
        mark: rf"^-?({_DIGITS}([{mark}]\d*)?|[{mark}]\d+)([eE][+-]?\d{{1,3}})?$|^-?(?i:nan|inf|infinity)$"
        for mark in ".,"
    },
}
_FRACTION = {mark: rf"^[+-]?\d*[{mark}]\d+([eE][+-]?\d+)?$" for mark in ".,"}
_COULD_BE_THOUSANDS = r"^[+-]?[1-9]\d{0,2}[.,]\d{3}$"
_GROUPED = r"^[+-]?\d{1,3}([.,' \x{a0}\x{202f}]\d{3})+[.,]\d+$"
# No program writes a float so: more than 17 digits, or 12e3 for 1.2e4.
_NO_FLOAT = r"^-?[0.,]*[1-9]([.,]?\d){16}[\d.,]*[1-9]0*$|^-?\d{2,}[eE]\d+$"
_LONG_EXPONENT = r"[1-9].*[eE][+-]?\d{3}$"
_ID_WORDS = {"id", "ids", "uid", "uuid", "guid", "key", "code", "sku", "hash", "version"}
_REMEMBERED_CELLS = 2**12


def is_id_name(name: str) -> bool:
    """As in id, user_id, userId and Order ID."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)
    return bool(words) and (words[-1].lower() in _ID_WORDS or words[0].lower() == "id")


def cells(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """The text without padding, and null where it stands for no value."""
    column = pc.utf8_trim_whitespace(column)
    return pc.if_else(pc.is_in(column, _MISSING), None, column)


def _first(column: pa.ChunkedArray, pattern: str) -> str | None:
    found = column.filter(pc.match_substring_regex(column, pattern))
    return found[0].as_py() if len(found) else None


class ColumnProfile:
    """What all of a column's cells have in common, gathered a batch at a time."""

    def __init__(self, passes_through: bool, is_id: bool) -> None:
        self._passes_through, self._is_id = passes_through, is_id
        self._floats_change_it = False
        self._seen = pa.array([], pa.string())
        self.span = Span()
        self.kinds, self.empty, self.blank = list(_KINDS), True, True
        self.sure: dict[str, str] = {}  # For each decimal mark, a cell that can be read no other way.
        self.unsure: dict[str, str] = {}
        self.grouped: str | None = None

    def see(self, text: pa.ChunkedArray) -> None:
        self.blank = self.blank and not pc.any(pc.not_equal(text, "")).as_py()
        column = cells(text).drop_null()
        if not len(column):
            return
        self.empty = False
        if "int" in self.kinds and pc.all(pc.match_substring_regex(column, _KINDS["int"])).as_py():
            long = pc.max(pc.binary_length(column)).as_py() > 15  # A float would round these.
            if long:
                self.span |= Span.of_text(column)
            self.kinds = [kind for kind in self.kinds if kind == "int" or (kind in ".," and not long)]
            return
        self.kinds = [kind for kind in self.kinds if self._all(column, _KINDS[kind])]
        for mark in ".,":
            if mark not in self.sure and (mark in self.kinds or not self.kinds):
                fractions = column.filter(pc.match_substring_regex(column, _FRACTION[mark]))
                doubtful = pc.match_substring_regex(fractions, _COULD_BE_THOUSANDS)
                for found, rows in ((self.unsure, fractions), (self.sure, fractions.filter(pc.invert(doubtful)))):
                    if len(rows):
                        found.setdefault(mark, rows[0].as_py())
        if not self.kinds:
            self.grouped = self.grouped or _first(column, _GROUPED)
        elif self._passes_through and not self._floats_change_it and "bool" not in self.kinds:
            self._floats_change_it = _exceeds_floats(column) or self._merges_cells(column)

    def _merges_cells(self, column: pa.ChunkedArray) -> bool:
        """Whether it has both 1.1 and 1.10, in this batch or among the first cells."""
        near = pa.chunked_array([self._seen, *column.chunks])
        if len(self._seen) < _REMEMBERED_CELLS:
            self._seen = pc.unique(near)[:_REMEMBERED_CELLS]
        padded = near.filter(pc.ends_with(near, "0"))
        padded = padded.filter(pc.match_substring_regex(padded, r"[.,]\d*[1-9]0+$"))
        return bool(len(padded) and pc.any(pc.is_in(near, pc.unique(pc.ascii_rtrim(padded, "0")))).as_py())

    @staticmethod
    def _all(column: pa.ChunkedArray, pattern: str) -> bool:
        return all(pc.all(pc.match_substring_regex(part, pattern)).as_py() for part in (column[:16], column))

    def type(self, decimal: str) -> pa.DataType:
        if self.empty:
            return pa.null() if self.blank else pa.string()
        if "int" in self.kinds:
            return pa.int64()
        if self._is_id or self._floats_change_it:
            return pa.string()
        if decimal in self.kinds:
            return pa.float64()
        return pa.bool_() if "bool" in self.kinds else pa.string()


def _exceeds_floats(column: pa.ChunkedArray) -> bool:
    odd = column.filter(pc.match_substring_regex(column, f"{_NO_FLOAT}|{_LONG_EXPONENT}"))
    if _first(odd, _NO_FLOAT):
        return True
    values = pc.replace_substring(odd, ",", ".").cast(pa.float64())
    return bool(pc.any(pc.or_(pc.is_inf(values), pc.equal(values, 0))).as_py())


def as_floats(text: pa.ChunkedArray, decimal: str) -> pa.ChunkedArray:
    """Null for each cell that is no number."""
    column = cells(text)
    return convert(pc.if_else(pc.match_substring_regex(column, _KINDS[decimal]), column, None), pa.float64(), decimal)


def decimal_mark(
    needed: dict[str, ColumnProfile], others: list[ColumnProfile], delimiter: str, given: str | None
) -> str:
    """The file's decimal mark, which the columns that the policy reads must agree with."""
    voters = list(needed.values())
    if delimiter != "," and not any(one.sure for one in voters):
        voters += [one for one in others if one.kinds]
    sure = {mark for one in voters for mark in one.sure}
    mark = given or (sure.pop() if len(sure) == 1 else None)
    for name, column in needed.items():
        doubt = column.unsure.get(",") or (column.unsure.get(".") if delimiter == ";" else None)
        if mark is None and doubt:
            raise InputError(
                f"column {name!r} has {doubt!r}, and the file does not show whether that mark is for decimals or "
                "for thousands. Pass --decimal , or --decimal . to say which is the decimal mark."
            )
        if odd := column.grouped or column.unsure.get("." if mark == "," else ","):
            raise InputError(
                f"column {name!r} has {odd!r}, but the decimal mark is {mark or '.'!r}. Save the numbers without "
                "thousands separators, or set --decimal."
            )
    return mark or "."


def convert(text: pa.ChunkedArray, kind: pa.DataType, decimal: str) -> pa.ChunkedArray:
    if pa.types.is_null(kind):
        return pa.nulls(len(text))
    if pa.types.is_string(kind):
        return pc.if_else(pc.equal(text, ""), None, text)
    column = cells(text)
    if decimal == ",":
        column = pc.replace_substring(column, ",", ".")
    return column.cast(kind)
