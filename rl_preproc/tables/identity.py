"""Hashes of ids, which are the same in every process and for every type that may store an id."""

from __future__ import annotations

import numpy as np
import pyarrow as pa

from rl_preproc.tables import arrays
from rl_preproc.tables.columns import POSITION
from rl_preproc.tables.options import ColumnOptions


def hash_ids(column: arrays.Column) -> np.ndarray:
    """64 bits for each row of a column of scalars."""
    ids = arrays.storage(column)
    if pa.types.is_timestamp(ids.type):  # pandas and Parquet differ in their units.
        ids = ids.cast(pa.timestamp("ns", ids.type.tz), safe=False).cast(pa.int64())
    if pa.types.is_integer(ids.type):
        return ids.fill_null(0).to_numpy().astype(np.uint64)
    if pa.types.is_floating(ids.type):  # pandas makes floats of whole numbers beside a null.
        values = np.nan_to_num(ids.cast(pa.float64()).to_numpy(zero_copy_only=False))
        whole = (values == np.floor(values)) & (np.abs(values) < 2**63)
        return np.where(whole, np.where(whole, values, 0).astype(np.int64).view(np.uint64), values.view(np.uint64))
    import pandas as pd

    encoded = ids.dictionary_encode(null_encoding="encode")
    distinct = encoded.dictionary if arrays.is_binary(ids.type) else encoded.dictionary.cast(pa.large_string())
    as_bytes = distinct.cast(pa.large_binary()).fill_null(b"").to_numpy(zero_copy_only=False)
    return pd.util.hash_array(as_bytes, categorize=False)[encoded.indices.to_numpy()]


def row_identity(table: pa.Table, options: ColumnOptions) -> list[np.ndarray]:
    """What tells rows with equal observations apart, so that they draw independently.

    That is the episode, step and agent where those are named. Otherwise it is the row's position, in its whole
    dataset where that is known. Its other scalars count too, so that two batches do not repeat each other.
    """
    if options.names_steps:
        names = (options.episode_column, options.step_column, options.agent_column)
        return [hash_ids(table[name]) for name in names if name is not None]
    observed = set(options.obs_columns)
    others = [column for name, column in zip(table.column_names, table.columns) if name not in observed]
    scalars = [hash_ids(column) for column in others if arrays.holds_scalars(column.type)]
    return scalars if POSITION in table.column_names else [np.arange(len(table)), *scalars]
