"""Types for the numbers in text files that round no integer, whichever file or field it lies in."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

EXACT_IN_FLOAT = 2**53
FieldPath = tuple[str, ...]  # A column's name, and those of the struct fields below it.


@dataclass(frozen=True)
class Span:
    """Bounds on a field's integers, and whether it also has floats."""

    low: int = 0
    high: int = 0
    has_floats: bool = False

    @classmethod
    def of_integers(cls, values: pa.ChunkedArray) -> Span:
        bounds = pc.min_max(values).as_py()
        return cls(int(bounds["min"] or 0), int(bounds["max"] or 0))

    @classmethod
    def of_text(cls, numbers: pa.ChunkedArray) -> Span:
        is_integer = pc.match_substring_regex(numbers, r"^-?\d+$")
        # The first 30 digits show that a longer integer fits no type.
        integers = pc.utf8_slice_codeunits(numbers.filter(is_integer), 0, 30).cast(pa.decimal128(38))
        return cls.of_integers(integers) | cls(has_floats=pc.all(is_integer).as_py() is False)

    def __or__(self, other: Span) -> Span:
        return Span(min(self.low, other.low), max(self.high, other.high), self.has_floats or other.has_floats)

    @property
    def type(self) -> pa.DataType:
        if self.has_floats:
            return pa.float64() if max(-self.low, self.high) <= EXACT_IN_FLOAT else pa.string()
        if self.low >= -(2**63) and self.high < 2**63:
            return pa.int64()
        return pa.uint64() if self.low >= 0 and self.high < 2**64 else pa.string()


def is_number(kind: pa.DataType) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind))


def leaf_columns(table: pa.Table) -> Iterator[tuple[FieldPath, pa.ChunkedArray]]:
    """Each field's values, taken out of their structs and lists."""

    def descend(path: FieldPath, column: pa.ChunkedArray) -> Iterator[tuple[FieldPath, pa.ChunkedArray]]:
        if pa.types.is_struct(column.type):
            for field, child in zip(column.type, column.flatten()):
                yield from descend((*path, field.name), child)
        elif pa.types.is_list(column.type):
            yield from descend(path, pc.list_flatten(column))
        else:
            yield path, column

    for name, column in zip(table.column_names, table.columns):
        yield from descend((name,), column)


def map_leaf_types(schema: pa.Schema, choose: Callable[[FieldPath, pa.DataType], pa.DataType]) -> pa.Schema:
    def descend(path: FieldPath, kind: pa.DataType) -> pa.DataType:
        if pa.types.is_struct(kind):
            return pa.struct([field.with_type(descend((*path, field.name), field.type)) for field in kind])
        if pa.types.is_list(kind):
            return pa.list_(descend(path, kind.value_type))
        return choose(path, kind)

    return pa.schema([field.with_type(descend((field.name,), field.type)) for field in schema])
