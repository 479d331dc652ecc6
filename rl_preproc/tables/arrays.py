"""Arrow columns as NumPy arrays and back, without a Python loop over rows."""

from __future__ import annotations

import math
from typing import TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from gymnasium.spaces import Space

from rl_preproc.errors import InputError
from rl_preproc.spaces import Arrays, children, fits_shape, leaves

Column: TypeAlias = pa.Array | pa.ChunkedArray

NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"
# What str() puts around the numbers of a list, a tuple, an array or a tensor.
_WRAPPING = r"dtype=[\w.]+|(np\.\w+|array|tensor)\(|[\[\](),]"


def is_list(kind: pa.DataType) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def is_text(kind: pa.DataType) -> bool:
    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind) or pa.types.is_string_view(kind))


def is_binary(kind: pa.DataType) -> bool:
    tests = (pa.types.is_binary, pa.types.is_large_binary, pa.types.is_fixed_size_binary, pa.types.is_binary_view)
    return any(test(kind) for test in tests)


def holds_scalars(kind: pa.DataType) -> bool:
    if pa.types.is_dictionary(kind):
        return holds_scalars(kind.value_type)
    if isinstance(kind, pa.BaseExtensionType):
        return kind.extension_name.startswith("arrow.") and holds_scalars(kind.storage_type)
    tests = (_is_number, is_text, is_binary, pa.types.is_temporal, pa.types.is_decimal)
    return any(test(kind) for test in tests) and not pa.types.is_interval(kind)


def contiguous(column: Column) -> pa.Array:
    """One contiguous array, without dictionary encoding."""
    if pa.types.is_dictionary(column.type):  # First, since each chunk may have a dictionary of its own.
        column = column.cast(column.type.value_type)
    if isinstance(column, pa.ChunkedArray):
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    return column.cast(pa.large_string()) if pa.types.is_string_view(column.type) else column


def storage(column: Column) -> pa.Array:
    """`contiguous`, and without an extension type such as UUID or tensor."""
    array = contiguous(column)
    return array.storage if isinstance(array, pa.ExtensionArray) else array


def with_wide_dictionaries(schema: pa.Schema) -> pa.Schema:
    """pandas gives few categories a narrow index, which those of several tables together may overflow."""
    for index, field in enumerate(schema):
        if pa.types.is_dictionary(field.type) and field.type.index_type.bit_width < 32:
            wide = pa.dictionary(pa.int32(), field.type.value_type, field.type.ordered)
            schema = schema.set(index, field.with_type(wide))
    return schema


def no_rows(schema: pa.Schema) -> pa.Table:
    """`Schema.empty_table` fails on tensors in a struct, and on those that were made from NumPy arrays."""
    return pa.Table.from_arrays([pa.nulls(0, field.type) for field in schema], schema=schema)


def open_to_nulls(kind: pa.DataType) -> pa.DataType:
    """Plain lists in place of vectors of a fixed size, whose nulls pyarrow before 26 cannot read from Parquet."""
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(open_to_nulls(field.type)) for field in kind])
    is_vector = isinstance(kind, pa.FixedShapeTensorType) or pa.types.is_fixed_size_list(kind)
    return pa.large_list(kind.value_type) if is_vector and not _is_transposed(kind) else kind


def _is_transposed(kind: pa.DataType) -> bool:
    """Only the type says in which order such a tensor's numbers lie."""
    order = list(getattr(kind, "permutation", None) or [])
    return order != sorted(order)


def to_numpy(column: Column, shape: tuple[int, ...], label: str) -> tuple[np.ndarray, np.ndarray]:
    """The column's numbers, and a mask of the bad rows, whose numbers mean nothing.

    A row is bad if it has a null or does not fit `shape`, whatever rows lie beside it. Only where the type gives
    all rows one shape do the numbers come in that shape instead, for the caller to refuse as a whole.
    """
    array = contiguous(column)
    rows = len(array)
    if _is_transposed(array.type):
        raise InputError(f"{label} holds transposed tensors, which are not supported; store them in C order.")
    declared = _declared_shape(array.type)
    if declared is not None and (declared or array.null_count < rows):
        shape = declared
    flat, kept = _flatten(_as_lists(array, shape), shape)
    if pa.types.is_decimal(flat.type) or pa.types.is_null(flat.type):
        flat = flat.cast(pa.float64())
    if not _is_number(flat.type):
        raise InputError(f"{label} has the type {column.type!s:.200}; expected numbers, or lists or tensors of them.")
    if kept is None and not flat.null_count:
        return flat.to_numpy(zero_copy_only=False).reshape(rows, *shape), np.zeros(rows, bool)
    numbers = flat.fill_null(pa.scalar(0).cast(flat.type)).to_numpy(zero_copy_only=False)
    values, bad = np.zeros((rows, *shape), numbers.dtype), np.ones(rows, bool)
    if len(flat):
        kept = np.arange(rows) if kept is None else kept
        values[kept] = numbers.reshape(len(kept), *shape)
        bad[kept] = flat.is_null().to_numpy(zero_copy_only=False).reshape(len(kept), -1).any(1)
    return values, bad


def _declared_shape(kind: pa.DataType) -> tuple[int, ...] | None:
    """The shape that the type gives every row. Ray's tensor types give none, as Ray picks one for each block."""
    if isinstance(kind, pa.FixedShapeTensorType):
        return tuple(kind.shape)
    if pa.types.is_fixed_size_list(kind):
        inner = _declared_shape(kind.value_type)
        return None if inner is None else (kind.list_size, *inner)
    return () if _is_number(kind) or pa.types.is_decimal(kind) else None


def _as_lists(array: pa.Array, shape: tuple[int, ...]) -> pa.Array:
    """Lists in place of text and tensors. A tensor of another shape becomes null."""
    if is_text(array.type):
        return parse_lists(array)
    if not isinstance(array, pa.ExtensionArray):
        return array
    if not pa.types.is_struct(array.storage.type):
        fits = fits_shape(tuple(getattr(array.type, "shape", shape)), shape)
        return array.storage if fits else pa.nulls(len(array), array.storage.type)
    shapes = pc.struct_field(array.storage, "shape").to_pylist()  # Ray's tensors of varying shape.
    each_fits = pa.array([one is not None and fits_shape(tuple(one), shape) for one in shapes], pa.bool_())
    return pc.if_else(each_fits, pc.struct_field(array.storage, "data"), None)


def _flatten(array: pa.Array, shape: tuple[int, ...]) -> tuple[pa.Array, np.ndarray | None]:
    """The values of the rows whose lists are flat or nested as `shape` is, and those rows; None stands for all."""
    rows, levels = len(array), _list_levels(array.type)
    axes = [n for n in (shape if levels > 1 else [math.prod(shape)]) if n != 1]
    kept = None
    for left in range(levels, 0, -1):
        spare_level = left > len(axes)  # An axis of length 1 may stand anywhere.
        if pa.types.is_fixed_size_list(array.type) and not array.null_count and [array.type.list_size] == axes[:1]:
            axes, array = axes[1:], array.flatten()
            continue
        lengths = pc.list_value_length(array).fill_null(-1).to_numpy()
        length = axes.pop(0) if axes and not (spare_level and (lengths != axes[0]).all()) else 1
        if (lengths != length).any():
            kept = np.arange(rows) if kept is None else kept
            whole = (lengths == length).reshape(len(kept), -1).all(1)
            array, kept = array.filter(np.repeat(whole, len(array) // len(kept))), kept[whole]
        array = array.flatten()
    return (array[:0], np.empty(0, int)) if axes else (array, kept)


def _list_levels(kind: pa.DataType) -> int:
    return 1 + _list_levels(kind.value_type) if is_list(kind) else 0


def row_shape(column: Column, row: int) -> tuple[int, ...] | None:
    """The shape of one cell's numbers, or None if it is null or ragged."""
    cell = contiguous(column.slice(row, 1))
    value = (parse_lists(cell) if is_text(cell.type) else cell)[0].as_py()
    try:
        return None if value is None else np.shape(value)
    except ValueError:
        return None


def _is_number(kind: pa.DataType) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind))


def parse_lists(text: pa.Array) -> pa.Array:
    """Numbers written out, as in "[0.1, 0.2]". A word that is no number becomes null."""
    words = pc.ascii_split_whitespace(pc.ascii_trim_whitespace(pc.replace_substring_regex(text, _WRAPPING, " ")))
    # One number in round brackets is no tuple: accountants write negative numbers so.
    blank = pc.fill_null(pc.match_substring_regex(text, r"^\s*(\([^,]*\))?\s*$"), True)
    flat = pc.if_else(pc.match_substring_regex(words.values, NUMBER), words.values, None).cast(pa.float64())
    return pa.ListArray.from_arrays(words.offsets.cast(pa.int32()), flat, mask=blank)


def from_numpy(values: np.ndarray, bad: np.ndarray | None = None) -> pa.Array:
    """A scalar column, or Arrow's own tensor type, which readers without Ray see as lists.

    A bad row's scalar is null. Its vector keeps its size, and holds NaN, or nulls in place of whole numbers.
    """
    if values.ndim == 1:
        return pa.array(values, mask=bad)
    size, mask = math.prod(values.shape[1:]), None
    if bad is not None and values.dtype.kind == "f":
        values = fill_rows(values, bad, np.nan)
    elif bad is not None:
        mask = np.repeat(bad, size)
    flat = pa.array(values.reshape(-1), mask=mask)
    lists = pa.FixedSizeListArray.from_arrays(flat, size)
    return pa.ExtensionArray.from_storage(pa.fixed_shape_tensor(flat.type, values.shape[1:]), lists)


def fill_rows(values: np.ndarray, rows: np.ndarray, filler: float | np.ndarray) -> np.ndarray:
    return np.where(rows.reshape(-1, *[1] * (values.ndim - 1)), filler, values)


def count_bad(output: pa.Array) -> int:
    """The bad rows of an output. Each is null or NaN throughout, so its first number tells."""
    values = storage(output)
    if pa.types.is_struct(values.type):
        return count_bad(values.field(0))
    if is_list(values.type):
        return count_bad(pc.list_element(values, 0))
    return int(values.is_null(nan_is_null=True).true_count)


def from_rows(values: np.ndarray) -> pa.Array:
    """A column of arrays that happen to share a shape, in a type that does not declare it."""
    array = pa.array(values.reshape(-1))
    for size in values.shape[:0:-1]:
        is_outermost = len(array) == len(values) * size
        array = pa.FixedSizeListArray.from_arrays(array, size)
        array = array.cast(pa.large_list(array.type.value_type)) if is_outermost else array
    return array


def from_leaves(space: Space, name: str, values: Arrays, bad: np.ndarray | None = None) -> pa.Array:
    """A column for any space: a Dict is a struct, and a Tuple a struct with the fields "0", "1", ..."""
    parts = children(space)
    if parts is None:
        return from_numpy(values[name], bad)
    fields = [from_leaves(part, f"{name}.{key}", values, bad) for key, part in parts]
    return pa.StructArray.from_arrays(fields, [str(key) for key, _ in parts])


def with_null_numbers(kind: pa.DataType) -> pa.DataType:
    """Lists in place of tensors of whole numbers, in which readers would take a null for a zero."""
    if pa.types.is_struct(kind):
        return pa.struct([field.with_type(with_null_numbers(field.type)) for field in kind])
    if isinstance(kind, pa.FixedShapeTensorType) and not pa.types.is_floating(kind.value_type):
        return pa.large_list(kind.value_type)
    return kind


class ColumnFormat:
    """One column type for the spaces of several agents: their own if they agree, else flat lists."""

    def __init__(self, spaces: list[Space]) -> None:
        forms = {tuple((x.name, x.space.shape, x.space.dtype) for x in leaves(space, "")) for space in spaces}
        self.flat_type = np.result_type(*(dtype for form in forms for *_, dtype in form)) if len(forms) > 1 else None

    def encode(self, space: Space, name: str, values: Arrays, bad: np.ndarray | None = None) -> pa.Array:
        if self.flat_type is None:
            return from_leaves(space, name, values, bad)
        parts = [values[x.name].reshape(-1, math.prod(x.space.shape)) for x in leaves(space, name)]
        lists = from_numpy(np.concatenate(parts, 1).astype(self.flat_type), bad).storage
        return lists.cast(pa.list_(lists.type.value_type))
