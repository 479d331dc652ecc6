"""Give a table's observation and output columns the forms that `iter_torch_batches` turns into tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from ray.data.extensions import ArrowTensorArray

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
        # Ray 2.53 reads Arrow's own tensors row by row, and loses their shape.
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
