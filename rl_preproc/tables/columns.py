"""Which columns a policy reads and writes, and reading them as the leaves of a space."""

from __future__ import annotations

import difflib
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from gymnasium.spaces import Dict, Space

from rl_preproc.errors import InputError
from rl_preproc.policy.values import conform, expectation, wrong_shape
from rl_preproc.runtime.program import Program
from rl_preproc.spaces import Arrays, children, fits_shape, format_space, leaves
from rl_preproc.tables import arrays


@dataclass
class ColumnOptions:
    """`PolicyPreprocessor`'s options; its docstring explains them."""

    obs_column: Any = "obs"
    outputs: Any = ("action",)
    prefix: str = "policy_"
    episode_column: str | None = None
    step_column: str | None = None
    action_column: str | None = None
    reward_column: str | None = None
    agent_column: str | None = None
    seed: int = 0
    raw_actions: bool = False
    on_bad_rows: str = "error"

    def __post_init__(self) -> None:
        if isinstance(self.obs_column, set | frozenset):
            raise InputError("obs_column is a set, which has no order; list the columns in the observation's order.")
        # A DataFrame's labels may be numbers, which Arrow would take for positions.
        if isinstance(self.obs_column, str) or not isinstance(self.obs_column, Iterable):
            self.obs_column = str(self.obs_column)
        else:
            self.obs_column = list(map(str, self.obs_column))
        for name in ("episode_column", "step_column", "action_column", "reward_column", "agent_column"):
            if getattr(self, name) is not None:
                setattr(self, name, str(getattr(self, name)))
        self.outputs = [self.outputs] if isinstance(self.outputs, str) else list(dict.fromkeys(self.outputs))
        self.seed = int(self.seed)
        if not self.obs_column:
            raise InputError("obs_column is empty; name the column or columns that hold the observation.")
        if self.on_bad_rows not in ("error", "null"):
            raise InputError(f"on_bad_rows is {self.on_bad_rows!r}; expected 'error' or 'null'.")

    @property
    def obs_columns(self) -> list[str]:
        return [self.obs_column] if isinstance(self.obs_column, str) else self.obs_column

    @property
    def inputs(self) -> list[str]:
        others = [self.episode_column, self.step_column, self.action_column, self.reward_column, self.agent_column]
        return list(dict.fromkeys([*self.obs_columns, *filter(None, others)]))

    @property
    def added(self) -> list[str]:
        return [self.prefix + name for name in self.outputs]

    def check_names(self, present: list[str]) -> None:
        for name in self.inputs:
            if present.count(name) > 1:
                raise InputError(f"the table has {present.count(name)} columns named {name!r}; rename all but one.")
            if name not in present:
                near = difflib.get_close_matches(name, list(map(str, present)), 1)
                hint = f"Did you mean {near[0]!r}?" if near else "Name the right one in obs_column or its like."
                raise InputError(f"the table has no column {name!r}; it has {present[:40]}. {hint}")
        for name in self.added:
            if name in present:
                raise InputError(f"the table already has a column {name!r}. Choose another prefix, or drop it.")


@dataclass
class ColumnValues:
    """A value's leaves, the rows that hold none, and why."""

    values: Arrays
    bad: np.ndarray
    faults: list[tuple[np.ndarray, str, Any, Any]]  # Rows, label, column and space.

    def refuse(self, among: np.ndarray | bool = True) -> None:
        for rows, label, column, space in self.faults:
            if (found := rows & among).any():
                shape = None if pa.types.is_struct(column.type) else arrays.row_shape(column, int(found.argmax()))
                if shape is not None and not fits_shape(shape, space.shape) and found.all():
                    raise wrong_shape(shape, space, label)
                example = str(column[int(found.argmax())].as_py())[:120]
                raise InputError(
                    f"{label} has a null, NaN, infinite, wrongly sized or unfit value, such as {example}, in "
                    f"{found.sum():,} of a batch's {len(rows):,} rows. {format_space(space)} needs {expectation(space)}. "
                    "Mend or drop these rows, or keep them with null outputs: on_bad_rows='null' (--on-bad-rows null)."
                )


def read(table: pa.Table, columns: str | list[str], space: Space, name: str, program: Program) -> ColumnValues:
    """Read the leaves of `space` as the program's inputs that start with `name`."""
    reading = ColumnValues({}, np.zeros(len(table), bool), [])
    for leaf, sources in zip(leaves(space, name), _sources(table, columns, space)):
        if len(sources) == 1:
            label, column = sources[0]
            values, broken = arrays.to_numpy(column, leaf.space.shape, label)
        else:
            label, values, broken = _side_by_side(sources, leaf.space, reading)
            column = pa.StructArray.from_arrays(
                [arrays.contiguous(part) for _, part in sources], [n for n, _ in sources]
            )
        reading.values[leaf.name], unfit = conform(values, leaf.space, program.inputs[leaf.name].dtype, label)
        if (bad := broken if unfit is None else broken | unfit).any():
            reading.faults.append((bad, label, column, leaf.space))
            reading.bad |= bad
            blank = np.asarray(getattr(leaf.space, "start", 0), reading.values[leaf.name].dtype)
            rows = bad.reshape(-1, *[1] * len(leaf.space.shape))
            reading.values[leaf.name] = np.where(rows, blank, reading.values[leaf.name])
    return reading


def _side_by_side(sources: list[tuple[str, Any]], space: Any, reading: ColumnValues) -> tuple[str, Any, np.ndarray]:
    parts, broken = [], np.zeros_like(reading.bad)
    for label, column in sources:
        values, missing = arrays.to_numpy(column, (), label)
        if math.prod(values.shape[1:]) != 1:
            raise InputError(
                f"{label} has {math.prod(values.shape[1:])} values a row; a list of columns takes scalars."
            )
        parts.append(values.reshape(-1))
        if (bad := missing | ~np.isfinite(parts[-1])).any():
            reading.faults.append((bad, label, column, space))
            broken |= bad
    return f"{sources[0][0]} with the {len(sources) - 1} after it", np.stack(parts, 1), broken


def _sources(table: pa.Table, columns: str | list[str], space: Space) -> list[list[tuple[str, Any]]]:
    """For each leaf, the labelled columns that hold it."""
    names, parts = [columns] if isinstance(columns, str) else columns, children(space)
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


def _descend(column: Any, name: str, space: Space) -> list[tuple[str, Any]]:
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
