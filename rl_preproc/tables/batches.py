"""DataFrames and dicts of arrays, to Arrow and back. Columns that the policy does not read are not touched."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import pyarrow as pa

from rl_preproc.errors import InputError
from rl_preproc.policy.values import as_array
from rl_preproc.tables import arrays
from rl_preproc.tables.stage import Stage

Batch: TypeAlias = pa.Table | pa.RecordBatch | pd.DataFrame | Mapping[Any, Any]

_UNREADABLE = (ValueError, TypeError, LookupError, NotImplementedError, OverflowError)


def apply(stage: Stage, batch: Batch) -> Batch:
    if isinstance(batch, pa.Table):
        return stage(batch)
    if isinstance(batch, pa.RecordBatch):
        return pa.RecordBatch.from_struct_array(arrays.contiguous(stage(pa.table(batch)).to_struct_array()))
    if not isinstance(batch, pd.DataFrame | Mapping):
        raise InputError(
            f"expected an Arrow table, a pandas DataFrame or a dict of arrays, but got {type(batch)}. Convert a "
            "Polars frame with .to_arrow(), pass a Ray Dataset to transform, and a bare array to Policy.predict."
        )
    stage.check_names(list(map(str, batch)))
    columns, needed = {}, set(stage.options.inputs)
    for label in batch:
        if str(label) in needed:
            try:
                columns[str(label)] = to_arrow(batch[label], arrays.from_rows)
            except _UNREADABLE as error:
                raise InputError(f"cannot read column {label!r} as numbers of one form: {error}") from error
        elif stage.draws:  # Other columns tell rows apart.
            with contextlib.suppress(*_UNREADABLE):
                columns[str(label)] = to_arrow(batch[label])
    _check_lengths(columns)
    added = dict(zip(stage.added, stage.compute(pa.table(columns))))
    if isinstance(batch, Mapping):
        return {**batch, **{name: to_numpy(column) for name, column in added.items()}}
    cells = {name: _cells(to_numpy(column)) for name, column in added.items()}
    return _beside(batch, cells) if stage.options.split_vectors else batch.assign(**cells)


def _beside(frame: pd.DataFrame, columns: dict[str, np.ndarray]) -> pd.DataFrame:
    """`assign` for hundreds of columns, which it would insert one by one, with a warning for each."""
    added = pd.DataFrame(columns, index=frame.index).rename_axis(columns=frame.columns.name)
    result = pd.concat([frame, added], axis=1)
    result.attrs = frame.attrs
    return result


def to_table(batch: Mapping[Any, Any]) -> pa.Table:
    """Every column of a dict of arrays or lists."""
    columns = {}
    for label, values in batch.items():
        try:
            columns[str(label)] = to_arrow(values)
        except _UNREADABLE as error:
            raise InputError(f"cannot read column {label!r} as values of one form, one a row: {error}") from error
    _check_lengths(columns)
    return pa.table(columns)


def to_dict(batch: Batch) -> dict[str, Any]:
    """A dict of arrays, in which a column of vectors has a second axis."""
    if isinstance(batch, pd.DataFrame):
        return {name: _stacked(np.asarray(column)) for name, column in batch.items()}
    if isinstance(batch, pa.Table):
        return {name: _values(arrays.contiguous(column)) for name, column in zip(batch.column_names, batch.columns)}
    return dict(batch)


def _values(column: pa.Array) -> Any:
    if pa.types.is_struct(column.type) or isinstance(column.type, pa.FixedShapeTensorType):
        return to_numpy(column)
    return _stacked(np.array(column.to_numpy(zero_copy_only=False)))


def _stacked(cells: np.ndarray) -> np.ndarray:
    if cells.dtype != object:
        return cells
    shapes = {getattr(cell, "shape", ()) for cell in cells}
    if len(shapes) != 1 or shapes == {()}:
        return cells
    return np.stack([np.asarray(cell) for cell in cells])


def _check_lengths(columns: Mapping[str, arrays.Column]) -> None:
    lengths = {name: len(column) for name, column in columns.items()}
    if len(set(lengths.values())) > 1:
        raise InputError(f"the columns differ in length: {lengths}.")


def to_arrow(values: Any, stack: Callable[[np.ndarray], pa.Array] = arrays.from_numpy) -> arrays.Column:
    """A column from any sequence of rows. `stack` makes it from rows that are arrays of one shape."""
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    if isinstance(values, Mapping | tuple):
        parts = values.items() if isinstance(values, Mapping) else enumerate(values)
        fields = {str(key): arrays.contiguous(to_arrow(part, stack)) for key, part in parts}
        return pa.StructArray.from_arrays(list(fields.values()), list(fields))
    if isinstance(values, pd.Series) and values.dtype != object:
        return pa.array(values)
    if not isinstance(values, list):
        values = as_array(values)
        if values.dtype != object:
            return arrays.from_numpy(values.astype(values.dtype.newbyteorder("="), copy=False))
    if any(hasattr(kind, "detach") or kind is np.ma.MaskedArray for kind in set(map(type, values))):
        values = [None if row is None else as_array(row).tolist() for row in values]
    first: Any = next((row for row in values if row is not None), None)
    if isinstance(first, Mapping):
        keys = dict.fromkeys(key for row in values for key in row or ())
        return to_arrow({key: [row and row.get(key) for row in values] for key in keys}, stack)
    if isinstance(first, tuple) and not all(map(np.isscalar, first)):
        return to_arrow(tuple([row and row[i] for row in values] for i in range(len(first))), stack)
    if getattr(first, "ndim", 1) != 1 or hasattr(first, "to_numpy"):
        if all(getattr(row, "shape", None) == np.shape(first) for row in values):
            return stack(np.stack([np.asarray(row) for row in values]))
        values = [None if row is None else np.asarray(row).tolist() for row in values]
    return pa.array(list(values), from_pandas=True)


def to_numpy(column: pa.Array) -> Any:
    """An array with a row axis, or a dict of them for a struct. Nulls are NaN."""
    if pa.types.is_struct(column.type):
        return {field.name: to_numpy(part) for field, part in zip(column.type, column.flatten())}
    if not isinstance(column, pa.ExtensionArray):
        return column.to_numpy(zero_copy_only=False, writable=True)
    values, null = arrays.to_numpy(column, (), "an output")
    return arrays.fill_rows(values, null, np.nan) if null.any() else values.copy()


def _cells(values: Any) -> np.ndarray:
    if isinstance(values, dict):
        rows = [dict(zip(values, row)) for row in zip(*map(_cells, values.values()))]
        return np.fromiter(rows, object, len(rows))
    return values if values.ndim == 1 else np.fromiter(values, object, len(values))
