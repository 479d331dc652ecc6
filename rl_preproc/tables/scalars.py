"""An output as a column for each of its numbers, which is what scalers and tree models take."""

from __future__ import annotations

import math

import numpy as np
import pyarrow as pa
from gymnasium.spaces import Space

from rl_preproc.spaces import Arrays, leaves
from rl_preproc.tables.arrays import ColumnFormat

# So few rows stay in the CPU's cache while their columns are taken apart.
_TILE_ROWS = 128


class ScalarColumns:
    """One output's columns, for the spaces that several agents give it.

    Where the spaces agree, a part is named by its path and a number by its place in C order, as in "action.move_1".
    Otherwise each agent's numbers fill "action_0", "action_1", ... from the left, and the rest are null.
    """

    def __init__(self, name: str, spaces: list[Space]) -> None:
        self._name = name
        self._flat_type = ColumnFormat(spaces).flat_type
        if self._flat_type is None:
            self.names = _names(name, spaces[0])
        else:
            width = max(len(_names(name, space)) for space in spaces)
            self.names = [f"{name}_{index}" for index in range(width)]

    def encode(self, space: Space, values: Arrays, bad: np.ndarray | None) -> list[pa.Array]:
        columns = []
        for leaf in leaves(space, self._name):
            matrix = values[leaf.name].reshape(-1, math.prod(leaf.space.shape))
            dtype = matrix.dtype if self._flat_type is None else self._flat_type
            columns += [pa.array(column, mask=bad) for column in _transposed(matrix, dtype)]
        padding = pa.nulls(len(columns[0]), columns[0].type)
        return columns + [padding] * (len(self.names) - len(columns))


def _names(name: str, space: Space) -> list[str]:
    names = []
    for leaf in leaves(space, name):
        if leaf.space.shape:
            names += [f"{leaf.name}_{index}" for index in range(math.prod(leaf.space.shape))]
        else:
            names.append(leaf.name)
    return names


def _transposed(matrix: np.ndarray, dtype: np.dtype) -> np.ndarray:
    result = np.empty(matrix.shape[::-1], dtype)
    for start in range(0, len(matrix), _TILE_ROWS):
        rows = slice(start, start + _TILE_ROWS)
        result[:, rows] = matrix[rows].T
    return result
