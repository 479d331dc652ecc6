"""The Ray Data plan that brings a `Stage` its blocks, from a user's Dataset or from files."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial

import pyarrow as pa
import ray.data
from ray.data import Dataset
from ray.data.context import ShuffleStrategy
from ray.data.dataset import MaterializedDataset
from ray.data.expressions import monotonically_increasing_id

from rl_preproc.cluster.broadcast import Broadcast, Handle
from rl_preproc.cluster.calm import calm_dataset
from rl_preproc.data.datasource import read_logs
from rl_preproc.data.workers import Workers, with_own_context
from rl_preproc.logs.logs import Logs, LogStage
from rl_preproc.tables.arrays import no_rows, with_wide_dictionaries
from rl_preproc.tables.columns import POSITION
from rl_preproc.tables.episodes import buckets
from rl_preproc.tables.options import ColumnOptions
from rl_preproc.tables.stage import BLOCK_BYTES, Stage

_BUCKET = "_rl_preproc_bucket"
# Ray hashes the buckets again, which fills its partitions evenly only if each gets several.
_BUCKETS_IN_A_PARTITION = 4


def transform(ds: Dataset, broadcast: Broadcast[Stage], workers: Workers, batch_size: int | None) -> Dataset:
    stage = broadcast.value
    if schema := ds.schema(fetch_if_missing=False):
        stage.options.check_names(schema.names)
        if isinstance(schema.base_schema, pa.Schema):
            stage(no_rows(schema.base_schema))
    # Only a materialized Dataset tells its size without running.
    rows, size = (ds.count(), ds.size_bytes()) if isinstance(ds, MaterializedDataset) else (None, 0)
    ds = with_own_context(ds)
    if stage.needs_positions or _restores_order(ds, stage):
        ds = ds.with_column(POSITION, monotonically_increasing_id())
    if stage.needs_episodes:
        partitions = None if rows is None else stage.partitions(rows, size)
        return _map_episodes(ds, stage, broadcast.handle(), workers, partitions)
    # Ray often reads many files as one block, which would leave all the work to one core.
    block_rows = batch_size or _block_rows(stage, rows)
    ds = ds.repartition(target_num_rows_per_block=block_rows)
    return workers.map_blocks(ds, _apply, broadcast.handle(), block_rows)


def read(logs: Logs, stage: Stage, workers: Workers, verbose: bool) -> Dataset:
    log_stage = LogStage(stage, logs)
    if not logs.rows:  # Ray calls no function on an empty block, so it would never learn the new columns.
        return ray.data.from_arrow(log_stage.no_rows)
    ds, handle = with_own_context(read_logs(logs, stage)), Handle(log_stage)
    if not verbose:
        calm_dataset(ds.context, announce=True)
    if stage.needs_episodes:
        return _map_episodes(ds, stage, handle, workers, stage.partitions(logs.rows, logs.size))
    return workers.map_blocks(ds, _apply, handle, min(stage.task_rows, stage.block_rows(logs.size / logs.rows)))


def _block_rows(stage: Stage, total: int | None) -> int:
    # Ray Data leaves a worker idle for 0.2 s between blocks, so its blocks are larger than a plain task's.
    rows = min(3 * stage.task_rows, stage.block_rows())
    if total is None:
        return rows
    share = math.ceil(total / max(ray.cluster_resources().get("CPU", 0), 1))
    return min(rows, max(share, rows // 64, 1))


def _restores_order(ds: Dataset, stage: Stage) -> bool:
    return stage.needs_episodes and ds.context.execution_options.preserve_order


def _map_episodes(
    ds: Dataset, stage: Stage, handle: Handle[Stage] | Handle[LogStage], workers: Workers, partitions: int | None
) -> Dataset:
    context = ds.context
    # A sort cuts its blocks in the middle of a group, and the older hash shuffle's actors can starve a stream.
    context.shuffle_strategy = ShuffleStrategy.SHUFFLE_V2
    context.shuffle_input_batch_bytes = BLOCK_BYTES  # By default, one task splits a whole gigabyte.
    if partitions is None:
        partitions = count = context.default_hash_shuffle_parallelism
    else:
        count = partitions * _BUCKETS_IN_A_PARTITION
    ds = ds.map_batches(add_buckets, fn_args=(stage.options, count), batch_size=None, batch_format="pyarrow")
    ordered = _restores_order(ds, stage)
    ds = workers.map_groups(ds.groupby(_BUCKET, partitions), partial(_apply, keep_positions=ordered), handle)
    return ds.sort(POSITION).drop_columns([POSITION]) if ordered else ds


def add_buckets(table: pa.Table, options: ColumnOptions, count: int) -> pa.Table:
    options.check_names(table.column_names)
    if (wide := with_wide_dictionaries(table.schema)) != table.schema:
        table = table.cast(wide)
    return table.append_column(_BUCKET, pa.array(buckets(table, options, count)))


def _apply(stage: Stage | LogStage, table: pa.Table, keep_positions: bool = False) -> Iterator[pa.Table]:
    if _BUCKET in table.column_names:
        table = table.drop_columns([_BUCKET])
    for result in stage.stream(table):
        yield result if keep_positions or POSITION not in table.column_names else result.drop_columns([POSITION])
