"""Shape a Dataset's blocks, so that all cores get work and no episode is cut."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa
import ray

from rl_preproc.tables.columns import ColumnOptions
from rl_preproc.tables.episodes import buckets

_PIECE = "_rl_preproc_piece"
_BUCKET = "_rl_preproc_bucket"


def map_tables(ds: ray.data.Dataset, function: Any, **options: Any) -> ray.data.Dataset:
    # Unless the row count may change, Ray moves a later limit() before the function, which would cut episodes.
    ds = ds.map_batches(
        function, batch_size=None, batch_format="pyarrow", zero_copy_batch=True, udf_modifying_row_count=True, **options
    )
    ds.context.raise_original_map_exception = True  # Else an InputError arrives as a UserCodeException.
    return ds


def pieces(ds: ray.data.Dataset, rows: int) -> ray.data.Dataset:
    """Split blocks to at most `rows` rows, and never join them.

    Ray 2.53's repartition joins blocks up to its target however wide their rows are, so each piece travels as one row.
    """
    packed = map_tables(ds, _pack, fn_args=(rows,))
    # Straight after a map_batches, Ray 2.61 would fuse the repartition and the policy into that map's one task.
    return packed.select_columns([_PIECE]).repartition(target_num_rows_per_block=1)


def whole_episodes(ds: ray.data.Dataset, settings: ColumnOptions) -> ray.data.Dataset:
    """Blocks that each hold whole episodes. Sorting on a hash needs no sampling pass, and no actors."""
    count = int(np.clip(8 * ray.cluster_resources().get("CPU", 1), 16, 512))
    return map_tables(ds, _mark, fn_args=(settings, count)).sort(_BUCKET, boundaries=list(range(1, count)))


def rows_of(block: pa.Table) -> pa.Table:
    """The user's table in a block of `pieces` or `whole_episodes`."""
    if _BUCKET in block.column_names:
        return block.drop_columns([_BUCKET])
    return pa.concat_tables(pa.ipc.open_stream(piece.as_buffer()).read_all() for piece in block[_PIECE])


def _pack(table: pa.Table, rows: int) -> pa.Table:
    sink, ends = pa.BufferOutputStream(), [0]
    for start in range(0, len(table), rows):
        with pa.ipc.new_stream(sink, table.schema) as writer:
            writer.write_table(table.slice(start, rows))
        ends.append(sink.tell())
    buffers = [None, pa.py_buffer(np.array(ends, np.int64)), sink.getvalue()]
    return pa.table({_PIECE: pa.Array.from_buffers(pa.large_binary(), len(ends) - 1, buffers)})


def _mark(table: pa.Table, settings: ColumnOptions, count: int) -> pa.Table:
    settings.check_names(table.column_names)
    return table.append_column(_BUCKET, pa.array(buckets(table[settings.episode_column], count)))
