"""One schema for all input files, in types that Parquet holds and that readers without Ray know."""

from __future__ import annotations

import contextlib
import json
import math

import pyarrow as pa

from rl_preproc.errors import InputError
from rl_preproc.logs.readers import Source
from rl_preproc.logs.readers.csv_source import CsvSource
from rl_preproc.logs.readers.numbers import FieldPath, Span
from rl_preproc.tables import arrays


def common_schema(sources: list[Source]) -> pa.Schema:
    _keep_integers_exact(sources)
    types: dict[str, tuple[pa.DataType, Source]] = {}
    seen: dict[str, list[pa.DataType]] = {}
    for source in sources:
        names = set(source.schema.names)
        if len(names) < len(source.schema):
            raise InputError(f"{source.file} has two columns of one name among {source.schema.names}; rename one.")
        partition = [pa.field(key, pa.string()) for key in source.partition if key not in names]
        for field in (*map(_portable, source.schema), *partition):
            seen.setdefault(field.name, []).append(field.type)
            known, origin = types.setdefault(field.name, (field.type, source))
            try:
                types[field.name] = _unified(known, field.type), origin
            except (pa.ArrowTypeError, pa.ArrowInvalid) as error:
                if not isinstance(source, CsvSource):
                    raise InputError(
                        f"column {field.name!r} is {known} in {origin.file} but {field.type} in {source.file}. "
                        "Store it alike in all files, or run them as separate jobs."
                    ) from error
                types[field.name] = pa.string(), origin
    # What a file lacks, be it a column or a struct's field, becomes nulls.
    return pa.schema(
        (name, kind if seen[name].count(kind) == len(sources) else arrays.open_to_nulls(kind))
        for name, (kind, _) in types.items()
    )


def _keep_integers_exact(sources: list[Source]) -> None:
    spans: dict[FieldPath, Span] = {}
    for source in sources:
        for path, span in source.spans.items():
            spans[path] = spans.get(path, span) | span
    for source in sources:
        source.retype(spans)


def _unified(first: pa.DataType, second: pa.DataType) -> pa.DataType:
    if first == second:
        return first
    pair = [pa.schema([("", kind)]) for kind in (first, second)]
    unified = pa.unify_schemas(pair, promote_options="permissive")[0].type
    if pa.types.is_floating(unified) and (pa.types.is_decimal(first) or pa.types.is_decimal(second)):
        raise pa.ArrowTypeError("a float would round decimals")
    return unified


def _portable(field: pa.Field) -> pa.Field:
    kind, metadata = field.type, field.metadata or {}
    shape = None
    if getattr(kind, "extension_name", "").startswith(("ray.", "pandas.")):
        kind, shape = kind.storage_type, getattr(kind, "shape", None)
    elif metadata.get(b"ARROW:extension:name", b"").startswith(b"ray.data.arrow_tensor"):
        with contextlib.suppress(ValueError):  # Some Ray versions pickled the shape; those stay lists.
            shape = json.loads(metadata[b"ARROW:extension:metadata"])
    if shape and arrays.is_list(kind) and math.prod(shape):
        kind = pa.fixed_shape_tensor(kind.value_type, shape)
    elif pa.types.is_struct(kind):
        kind = pa.struct(map(_portable, kind)) if kind.num_fields else pa.null()  # Parquet has no empty struct.
    elif pa.types.is_list(kind) and pa.types.is_struct(kind.value_type):
        kind = pa.list_(_portable(kind.value_field))
    return pa.field(field.name, kind)


def conformed(table: pa.Table, schema: pa.Schema, partition: dict[str, str | None]) -> pa.Table:
    if table.schema == schema:  # But for its metadata.
        return pa.Table.from_arrays(table.columns, schema=schema)
    columns, present = [], set(table.column_names)
    for field in schema:
        if field.name in present:
            try:
                columns.append(_cast(table[field.name], field.type))
            except pa.ArrowInvalid as error:
                raise InputError(
                    f"column {field.name!r} is {table[field.name].type} here, and does not fit the {field.type} that "
                    f"other files need ({error}). Store it alike in all files, or run them as separate jobs."
                ) from error
        else:
            columns.append(_cast(pa.repeat(partition.get(field.name), len(table)), field.type))
    return pa.Table.from_arrays(columns, schema=schema)


def _cast(column: pa.Array | pa.ChunkedArray, kind: pa.DataType) -> pa.Array | pa.ChunkedArray:
    if column.type == kind:
        return column
    if pa.types.is_null(kind) or pa.types.is_null(column.type):
        return pa.nulls(len(column), kind)
    column = arrays.contiguous(column)
    column = column.storage if isinstance(column, pa.ExtensionArray) else column
    if isinstance(kind, pa.BaseExtensionType):
        return pa.ExtensionArray.from_storage(kind, column.cast(kind.storage_type))
    if pa.types.is_struct(kind):
        if column.type.num_fields:
            fields = conformed(pa.Table.from_struct_array(column), pa.schema(kind), {})
            parts = [arrays.contiguous(part) for part in fields.columns]
        else:
            parts = [pa.nulls(len(column), part.type) for part in kind]
        return pa.StructArray.from_arrays(parts, fields=list(kind), mask=column.is_null())
    return column.cast(kind)
