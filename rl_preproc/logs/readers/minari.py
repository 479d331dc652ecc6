"""Minari's Parquet files: an episode each, with a last row that has only the final observation."""

from __future__ import annotations

import json

import numpy as np
import pyarrow.parquet as pq

from rl_preproc.errors import InputError
from rl_preproc.storage import Location

_COLUMNS = {"observations", "actions", "rewards", "terminations", "truncations"}


def padding_rows(file: Location, parquet: pq.ParquetFile) -> int:
    """How many rows at the file's end are no steps."""
    names, rows = set(parquet.schema_arrow.names), parquet.metadata.num_rows
    if names - {"infos"} != _COLUMNS:
        return 0
    metadata = file.parent / "metadata.json"
    if metadata.is_file() and json.loads(metadata.read()).get("total_steps") == rows - 1:
        return 1
    if _ends_as_padded(parquet):
        raise InputError(
            "it looks like a Minari episode, whose last row is no step, but no metadata.json beside it says so. "
            "Read it in its dataset's folder, or remove that row."
        )
    return 0


def _ends_as_padded(parquet: pq.ParquetFile) -> bool:
    table = parquet.read(["rewards", "terminations", "truncations"])
    ends = np.flatnonzero(np.logical_or(table["terminations"].to_numpy(), table["truncations"].to_numpy()))
    return ends.tolist() == [len(table) - 2] and table["rewards"][-1].as_py() == 0
