"""Arrow columns as NumPy arrays and back, without a Python loop over rows."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from gymnasium.spaces import Space

from rl_preproc.errors import InputError
from rl_preproc.spaces import Arrays, children, leaves

NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"
# What str() puts around the numbers of a list, a tuple, an array or a tensor.
_WRAPPING = r"dtype=[\w.]+|(np\.\w+|array|tensor)\(|[\[\](),]"


def is_list(kind: pa.DataType) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def is_text(kind: pa.DataType) -> bool:
    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind) or pa.types.is_string_view(kind))


def plain(column: Any) -> pa.Array:
    """One contiguous array, without dictionary encoding."""
    if isinstance(column, pa.ChunkedArray):
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    return column.cast(pa.large_string()) if pa.types.is_string_view(column.type) else column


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


def to_numpy(column: Any, shape: tuple[int, ...], label: str) -> tuple[np.ndarray, np.ndarray]:
    """The column's numbers, and a mask of the rows that have a null or a list of another length.

    `shape` is what the caller hopes for; it only decides which rows are the odd ones.
    """
    array, declared = plain(column), None
    rows = len(array)
    if isinstance(array, pa.ExtensionArray):
        kind, array = array.type, array.storage
        if _is_transposed(kind):
            raise InputError(f"{label} holds transposed tensors, which are not supported; store them in C order.")
        if pa.types.is_struct(array.type):  # Ray's tensors of varying shape.
            array = pc.struct_field(array, "data")
        elif hasattr(kind, "shape"):
            declared = list(kind.shape)
    if is_text(array.type):
        array = parse_lists(array)
    broken, dims = np.zeros(rows, bool), list[int]()
    while is_list(array.type):
        if array.null_count or not pa.types.is_fixed_size_list(array.type):
            lengths = pc.list_value_length(array).fill_null(-1).to_numpy()
            if not (lengths >= 0).any():
                return np.zeros((rows, *(declared or shape)), _number_type(array.type)), ~broken
            hoped = shape[len(dims) :]
            fitting = lengths == (hoped[0] if hoped and is_list(array.type.value_type) else math.prod(hoped))
            model = int(fitting.argmax() if fitting.any() else lengths.argmax())
            if (odd := lengths != lengths[model]).any():
                broken |= odd.reshape(rows, -1).any(1)
                array = array.take(np.where(odd, model, np.arange(len(array))))
            dims.append(int(lengths[model]))
        else:
            dims.append(array.type.list_size)
        array = array.flatten()
    if pa.types.is_null(array.type) and not dims:
        return np.zeros((rows, *shape)), ~broken
    if pa.types.is_decimal(array.type) or pa.types.is_null(array.type):
        array = array.cast(pa.float64())
    if not _is_number(array.type):
        raise InputError(f"{label} has the type {column.type!s:.200}; expected numbers, or lists or tensors of them.")
    if array.null_count:
        broken |= array.is_null().to_numpy(zero_copy_only=False).reshape(rows, -1).any(1)
        array = array.fill_null(pa.scalar(0).cast(array.type))
    return array.to_numpy(zero_copy_only=False).reshape(rows, *(declared or dims)), broken


def _number_type(kind: pa.DataType) -> Any:
    """The type of the numbers in nested lists, so that a block of nulls has the type of the other blocks."""
    while is_list(kind):
        kind = kind.value_type
    return kind.to_pandas_dtype() if _is_number(kind) else np.float64


def _is_number(kind: pa.DataType) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind))


def parse_lists(text: pa.Array) -> pa.Array:
    """Numbers written out, as in "[0.1, 0.2]". A word that is no number becomes null."""
    words = pc.ascii_split_whitespace(pc.ascii_trim_whitespace(pc.replace_substring_regex(text, _WRAPPING, " ")))
    # One number in round brackets is no tuple: accountants write negative numbers so.
    blank = pc.fill_null(pc.match_substring_regex(text, r"^\s*(\([^,]*\))?\s*$"), True)
    flat = pc.if_else(pc.match_substring_regex(words.values, NUMBER), words.values, None).cast(pa.float64())
    return pa.ListArray.from_arrays(words.offsets.cast(pa.int32()), flat, mask=blank)


def from_numpy(values: np.ndarray, null: np.ndarray | None = None) -> pa.Array:
    """A scalar column, or Arrow's own tensor type, which readers without Ray see as lists."""
    if values.ndim == 1:
        return pa.array(values, mask=null)
    flat, mask = pa.array(values.reshape(-1)), None if null is None else pa.array(null)
    lists = pa.FixedSizeListArray.from_arrays(flat, math.prod(values.shape[1:]), mask=mask)
    return pa.ExtensionArray.from_storage(pa.fixed_shape_tensor(flat.type, values.shape[1:]), lists)


def from_leaves(space: Space, name: str, values: Arrays, null: np.ndarray | None = None) -> pa.Array:
    """A column for any space: a Dict is a struct, and a Tuple a struct with the fields "0", "1", ..."""
    parts = children(space)
    if parts is None:
        return from_numpy(values[name], null)
    fields = [from_leaves(part, f"{name}.{key}", values, null) for key, part in parts]
    mask = None if null is None else pa.array(null)
    return pa.StructArray.from_arrays(fields, [str(key) for key, _ in parts], mask=mask)


class ColumnFormat:
    """One column type for the spaces of several agents: their own if they agree, else flat lists."""

    def __init__(self, spaces: list[Space]) -> None:
        forms = {tuple((x.name, x.space.shape, x.space.dtype) for x in leaves(space, "")) for space in spaces}
        self.flat_type = np.result_type(*(dtype for form in forms for *_, dtype in form)) if len(forms) > 1 else None

    def encode(self, space: Space, name: str, values: Arrays, null: np.ndarray | None = None) -> pa.Array:
        if self.flat_type is None:
            return from_leaves(space, name, values, null)
        parts = [values[x.name].reshape(-1, math.prod(x.space.shape)) for x in leaves(space, name)]
        lists = from_numpy(np.concatenate(parts, 1).astype(self.flat_type), null).storage
        return lists.cast(pa.list_(lists.type.value_type))
