"""Read a table's columns as the leaves of a space, and say which rows hold no valid value."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from gymnasium.spaces import Dict, Space

from rl_preproc.errors import InputError
from rl_preproc.policy.values import conform, expectation, wrong_shape
from rl_preproc.runtime.program import Program
from rl_preproc.spaces import Arrays, children, fits_shape, format_space, leaves
from rl_preproc.tables import arrays

# A column that a job adds for a while, to number the rows of its whole dataset.
POSITION = "_rl_preproc_position"

_Labelled = tuple[str, arrays.Column]


class BadRowError(InputError):
    position: int | None = None  # The row's number in its dataset, where the table has those.


def bad_row_error(message: object, table: pa.Table, rows: np.ndarray) -> BadRowError:
    error = BadRowError(str(message))
    if POSITION in table.column_names:
        error.position = table[POSITION][int(rows.argmax())].as_py()
    return error


@dataclass(frozen=True)
class _Fault:
    rows: np.ndarray
    label: str
    column: arrays.Column
    space: Space
    shape: tuple[int, ...]

    def explain(self, rows: np.ndarray) -> str:
        first = int(rows.argmax())
        found = None if pa.types.is_struct(self.column.type) else arrays.row_shape(self.column, first)
        if found is not None and not fits_shape(found, self.shape) and rows.all():
            return str(wrong_shape(found, self.space, self.label))
        return (
            f"{self.label} has a null, NaN, infinite, wrongly sized or unfit value, such as "
            f"{self.column[first].as_py()!s:.120}, in {rows.sum():,} of a batch's {len(rows):,} rows. "
            f"{format_space(self.space)} needs {expectation(self.space)}. Mend or drop these rows, or keep them with "
            "null outputs: on_bad_rows='null' (--on-bad-rows null)."
        )


@dataclass
class ColumnValues:
    """A program's inputs from a table. A bad row holds valid stand-ins, so that it can run with the others."""

    table: pa.Table
    program: Program
    values: Arrays = field(default_factory=dict)
    faults: list[_Fault] = field(default_factory=list)

    @property
    def bad(self) -> np.ndarray:
        bad = np.zeros(len(self.table), bool)
        for fault in self.faults:
            bad |= fault.rows
        return bad

    def refuse_bad_rows(self, among: np.ndarray | bool = True) -> None:
        for fault in self.faults:
            if (rows := fault.rows & among).any():
                raise bad_row_error(fault.explain(rows), self.table, rows)

    def read(self, columns: str | Sequence[str], space: Space, name: str) -> None:
        """Add the leaves of `space`, as the program's inputs that start with `name`."""
        for leaf, sources in zip(leaves(space, name), _sources(self.table, columns, space)):
            label, column = sources[0]
            if len(sources) == 1:
                values, bad = arrays.to_numpy(column, leaf.space.shape, label)
            else:
                label = f"{label} with the {len(sources) - 1} after it"
                values, bad = self._side_by_side(sources, leaf.space)
            values, unfit = conform(values, leaf.space, self.program.inputs[leaf.name].dtype, label)
            bad = bad if unfit is None else bad | unfit
            if bad.any():
                self.faults.append(_Fault(bad, label, _as_one(sources), leaf.space, leaf.space.shape))
                stand_in = np.asarray(getattr(leaf.space, "start", 0), values.dtype)
                values = arrays.fill_rows(values, bad, stand_in)
            self.values[leaf.name] = values

    def _side_by_side(self, sources: list[_Labelled], space: Space) -> tuple[np.ndarray, np.ndarray]:
        parts, any_bad = [], np.zeros(len(self.table), bool)
        for label, column in sources:
            values, missing = arrays.to_numpy(column, (), label)
            if (size := math.prod(values.shape[1:])) != 1:
                raise InputError(f"{label} has {size} values a row; a list of columns takes scalars.")
            parts.append(values.reshape(-1))
            if (bad := missing | ~np.isfinite(parts[-1])).any():
                self.faults.append(_Fault(bad, label, column, space, ()))
                any_bad |= bad
        return np.stack(parts, 1), any_bad


def _as_one(sources: list[_Labelled]) -> arrays.Column:
    labels, columns = zip(*sources)
    return (
        columns[0] if len(columns) == 1 else pa.StructArray.from_arrays(list(map(arrays.contiguous, columns)), labels)
    )


def _sources(table: pa.Table, columns: str | Sequence[str], space: Space) -> list[list[_Labelled]]:
    """For each leaf, the columns that hold it."""
    names = [columns] if isinstance(columns, str) else list(columns)
    parts = children(space)
    if len(names) == 1:
        return [[source] for source in _descend(table[names[0]], names[0], space)]
    if parts is None:
        return [[(f"column {name!r}", table[name]) for name in names]]
    if isinstance(space, Dict):
        names = [name for key, _ in parts for name in names if str(key) in (name, name.rpartition(".")[2])]
    if len(names) != len(parts) or len(names) != len(columns):
        raise InputError(
            f"the columns {columns} do not match {format_space(space)}; give one for each part, or a struct."
        )
    return [[source] for name, (_, part) in zip(names, parts) for source in _descend(table[name], name, part)]


def _descend(column: arrays.Column, name: str, space: Space) -> list[_Labelled]:
    parts = children(space)
    if parts is None:
        return [(f"column {name!r}", column)]
    column = arrays.storage(column)
    fields = [field.name for field in column.type] if pa.types.is_struct(column.type) else []
    found = []
    for key, part in parts:
        if str(key) in fields:
            child = pc.struct_field(column, [fields.index(str(key))])
        elif column.null_count == len(column) > 0 or pa.types.is_null(column.type):
            child = pa.nulls(len(column))
        elif arrays.is_list(column.type) and not isinstance(space, Dict):
            whole = pc.equal(pc.list_value_length(column), len(parts))
            child = pc.list_element(pc.if_else(whole, column, None), key)
        else:
            raise InputError(
                f"column {name!r} has the type {column.type!s:.200}, but {format_space(space)} needs a field {key!r}."
            )
        found += _descend(child, f"{name}.{key}", part)
    return found
