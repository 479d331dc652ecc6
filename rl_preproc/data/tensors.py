"""Give a table's observation and output columns the forms that `iter_torch_batches` turns into tensors."""

from __future__ import annotations

import math
from typing import Any

import pyarrow as pa

from rl_preproc.data import arrays
from rl_preproc.spaces import leaves


def tensor_shapes(stage: Any) -> dict[str, tuple[int, ...] | None]:
    """The shape of each column or struct field to convert; None where it is already right, or varies."""
    shapes: dict[str, tuple[int, ...] | None] = dict.fromkeys(stage.settings.added)
    settings = stage.settings
    for column, kind in ((settings.obs_column, "observation_space"), (settings.action_column, "action_space")):
        if isinstance(column, str):
            forms = [{x.name: x.space.shape for x in leaves(getattr(p, kind), column)} for p in stage.programs.values()]
            shapes |= {column: None} | (forms[0] if all(form == forms[0] for form in forms) else {})
    return shapes


def as_tensors(table: pa.Table, shapes: dict[str, tuple[int, ...] | None]) -> pa.Table:
    """Structs become a column for each field, named as in "obs.position", and lists become tensors."""
    columns = {}

    def add(name: str, column: Any, ours: bool) -> None:
        if ours and pa.types.is_struct(column.type):
            for field, part in zip(column.type, column.flatten()):
                add(f"{name}.{field.name}", part, True)
            return
        shape = shapes.get(name)
        if shape and (arrays.is_list(column.type) or arrays.is_text(column.type)):
            values, null = arrays.to_numpy(column, shape, f"column {name!r}")
            if math.prod(values.shape[1:]) == math.prod(shape):
                column = arrays.from_numpy(values.reshape(-1, *shape), null if null.any() else None)
        columns[name] = column

    for name, column in zip(table.column_names, table.columns):
        add(name, column, name in shapes)
    return pa.table(columns)
