"""What tells rows with equal observations apart, so that they draw different actions."""

from __future__ import annotations

import numpy as np
import pyarrow as pa

from rl_preproc.data import arrays
from rl_preproc.data.columns import Settings
from rl_preproc.spaces import Arrays


def row_identity(table: pa.Table, settings: Settings) -> Arrays:
    """The episode, step and agent if they are named, or else every scalar column, whatever type stores it."""
    import pandas as pd

    keyed = settings.episode_column and settings.step_column
    keys = (settings.episode_column, settings.step_column, settings.agent_column)
    identity = {}
    for name, column in zip(table.column_names, map(arrays.plain, table.columns)):
        if name in settings.obs_columns or (keyed and name not in keys):
            continue
        kind = column.type
        if pa.types.is_timestamp(kind):  # pandas and Parquet differ in their units.
            column = column.cast(pa.timestamp("us", kind.tz), safe=False).cast(pa.int64())
        elif pa.types.is_temporal(kind) or pa.types.is_boolean(kind) or pa.types.is_decimal(kind):
            column = column.cast(pa.string())
        if arrays.is_text(column.type):
            identity[name] = pd.util.hash_array(column.fill_null("").to_numpy(zero_copy_only=False))
        elif pa.types.is_integer(column.type) or pa.types.is_floating(column.type):
            wide = column.cast(pa.float64(), safe=False).fill_null(np.nan).to_numpy()
            identity[name] = np.nan_to_num(wide + 0.0, nan=np.pi).view(np.uint64)
    return identity
