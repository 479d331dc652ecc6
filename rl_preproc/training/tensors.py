"""Give a table's columns the forms that become tensors in a training loop."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from ray.data.extensions import ArrowTensorArray

from rl_preproc.errors import InputError
from rl_preproc.spaces import leaves
from rl_preproc.tables import arrays
from rl_preproc.tables.stage import Stage


class TensorColumns:
    """Structs become a column for each field, named as in "obs.position", and vectors become Ray's tensors."""

    def __init__(self, stages: Sequence[Stage]) -> None:
        # The columns and struct fields to convert, with a shape for those that may be stored as lists or text.
        self.shapes: dict[str, tuple[int, ...] | None] = {}
        self.nullable = {name for one in stages if one.options.on_bad_rows == "null" for name in one.options.added}
        for stage in stages:
            settings, programs = stage.options, stage.programs.values()
            for column, spaces in (
                (settings.obs_column, [p.observation_space for p in programs]),
                (settings.action_column, [p.action_space for p in programs]),
                *((settings.prefix + name, [p.outputs[name] for p in programs]) for name in settings.outputs),
            ):
                if isinstance(column, str):
                    forms = [{x.name: x.space.shape for x in leaves(space, column)} for space in spaces]
                    self.shapes |= {column: None} | (forms[0] if all(form == forms[0] for form in forms) else {})

    def convert(self, table: pa.Table) -> pa.Table:
        columns: dict[str, Any] = {}
        for name, column in zip(table.column_names, table.columns):
            columns |= self._parts(name, column, name in self.nullable) if name in self.shapes else {name: column}
        return pa.table(columns)

    def _parts(self, name: str, column: Any, nullable: bool) -> dict[str, Any]:
        kind = column.type
        if pa.types.is_struct(kind):
            parts = (self._parts(f"{name}.{field.name}", x, nullable) for field, x in zip(kind, column.flatten()))
            return {key: x for part in parts for key, x in part.items()}
        is_tensor = isinstance(kind, pa.FixedShapeTensorType)
        shape = self.shapes.get(name) or (tuple(kind.shape) if is_tensor else None)
        if not shape or not (is_tensor or arrays.is_list(kind) or arrays.is_text(kind)):
            return {name: column}
        values, null = arrays.to_numpy(column, shape, f"column {name!r}")
        if math.prod(values.shape[1:]) != math.prod(shape):
            return {name: column}
        values = values.reshape(-1, *shape)
        if nullable or null.any():  # Ray's tensors have no null.
            blank = np.nan if nullable or values.dtype.kind == "f" else values.dtype.type(0)
            values = arrays.fill_rows(values, null, blank)
        return {name: ArrowTensorArray.from_numpy(values)}


class WideRows:
    """A column of large rows that stay in their blocks, since joining those would take longer than an epoch."""

    def __init__(self, blocks: list[np.ndarray]) -> None:
        self._rows = [row for block in blocks for row in block]
        self.shape, self.dtype = (len(self._rows), *blocks[0].shape[1:]), blocks[0].dtype

    def take(self, rows: np.ndarray, axis: int) -> np.ndarray:
        return np.array([self._rows[row] for row in rows.tolist()], self.dtype).reshape(-1, *self.shape[1:])


Window = Mapping[str, np.ndarray | WideRows]
_WIDE_ROW_BYTES = 2**12


def to_arrays(tables: Sequence[pa.Table], columns: Sequence[str] | None) -> Window:
    """The tables' rows with an array for each column, and for each field of a struct."""
    tables = [_selected(table, columns) for table in tables]
    try:
        table = pa.concat_tables(tables, promote_options="permissive")
    except (pa.ArrowInvalid, pa.ArrowTypeError) as error:
        raise InputError(
            f"the dataset's blocks differ in their types ({error}). Cast or leave out that column."
        ) from error
    return {name: _to_array(name, column) for name, column in zip(table.column_names, table.columns)}


def _selected(table: pa.Table, columns: Sequence[str] | None) -> pa.Table:
    while any(pa.types.is_struct(kind) for kind in table.schema.types):
        table = table.flatten()
    present, chosen = table.column_names, []
    for wanted in columns or ():
        parts = [wanted] if wanted in present else [name for name in present if name.startswith(f"{wanted}.")]
        if not parts:
            raise InputError(f"the dataset has no column {wanted!r}; it has {present[:40]}.")
        chosen += parts
    return table.select(list(dict.fromkeys(chosen))) if chosen else table


def _to_array(name: str, column: pa.ChunkedArray) -> np.ndarray | WideRows:
    """Numbers, with NaN for nulls. Text, times and lists of several lengths stay what NumPy makes of them."""
    kind = column.type.value_type if pa.types.is_dictionary(column.type) else column.type
    if _holds_numbers(kind):
        shape = _first_shape(column)
        if column.nbytes >= _WIDE_ROW_BYTES * len(column):
            blocks = [arrays.to_numpy(chunk, shape, f"column {name!r}") for chunk in column.chunks]
            if not any(bad.any() for _, bad in blocks):
                return WideRows([values for values, _ in blocks])
        values, bad = arrays.to_numpy(column, shape, f"column {name!r}")
        if not bad.any():
            return values
        if shape == () or bad.sum() == column.null_count:
            return arrays.fill_rows(values, bad, np.nan)
    if isinstance(kind, pa.BaseExtensionType):
        return np.fromiter(column.to_pylist(), object, len(column))
    return column.cast(kind).to_numpy()


def _holds_numbers(kind: pa.DataType) -> bool:
    if isinstance(kind, pa.BaseExtensionType):
        return hasattr(kind, "shape") and _holds_numbers(kind.storage_type)
    if arrays.is_list(kind):
        return _holds_numbers(kind.value_type)
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind))


def _first_shape(column: pa.ChunkedArray) -> tuple[int, ...]:
    declared = tuple(getattr(column.type, "shape", [None]))
    if None not in declared:
        return declared
    return arrays.row_shape(column, max(pc.index(column.is_valid(), True).as_py(), 0)) or ()
