"""The Ray Data plan for a `Stage`."""

from __future__ import annotations

from typing import Any

import pyarrow as pa
import ray

from rl_preproc.cluster import capacity
from rl_preproc.cluster.broadcast import Broadcast, Handle
from rl_preproc.cluster.failures import bounded_attempts
from rl_preproc.data.blocks import map_tables, pieces, rows_of, whole_episodes
from rl_preproc.errors import InputError
from rl_preproc.tables.arrays import no_rows
from rl_preproc.tables.stage import Stage

_POSITION = "_rl_preproc_position"


def plan(ds: ray.data.Dataset, broadcast: Broadcast[Stage], num_gpus: float, **options: Any) -> ray.data.Dataset:
    if not isinstance(ds, ray.data.Dataset):
        raise InputError(
            f"expected a Ray Dataset, but got {type(ds).__name__}. Make one with ray.data.read_parquet or "
            "ray.data.from_pandas, or pass a table in memory to transform_batch."
        )
    stage = broadcast.value
    if schema := ds.schema(fetch_if_missing=False):
        stage.settings.check_names(schema.names)
        if isinstance(schema.base_schema, pa.Schema):
            stage(no_rows(schema.base_schema))
    handle = broadcast.handle()
    batch_size, concurrency = options.pop("batch_size"), options.pop("concurrency")
    if batch_size and (isinstance(batch_size, str) or batch_size < 0):
        raise InputError(f"batch_size is {batch_size!r}; expected a positive number of rows, or None.")
    size = max(concurrency) if isinstance(concurrency, tuple) else concurrency
    if stage.needs_positions:
        ds = ds.with_column(_POSITION, ray.data.expressions.monotonically_increasing_id())
    if stage.has_memory:
        ds = whole_episodes(ds, stage.settings)
    else:
        ds = pieces(ds, batch_size or _block_rows(ds, stage, num_gpus))
    if not num_gpus:
        # Tasks give their CPU back after each block, whereas a pool of actors can starve its own read.
        return map_tables(ds, apply_policy, fn_args=(handle,), compute=ray.data.TaskPoolStrategy(size=size), **options)
    need = capacity.Need("the policy", {"GPU": num_gpus})
    capacity.require([need], "Add a GPU, or use device='cpu'.", wait=False)
    size = size or max(1, int(ray.cluster_resources().get("GPU", 1)))
    return map_tables(
        ds,
        ApplyPolicy,
        fn_constructor_args=(handle,),
        compute=ray.data.ActorPoolStrategy(min_size=1, max_size=size),
        num_gpus=num_gpus,
        **{**options, "num_cpus": options["num_cpus"] or 0},
    )


def _block_rows(ds: ray.data.Dataset, stage: Stage, num_gpus: float) -> int:
    # Ray Data leaves a worker idle for 0.2 s between blocks, so its blocks are larger than a plain task's.
    rows = min(stage.task_rows * (64 if num_gpus else 3), stage.most_rows)
    if isinstance(ds, ray.data.dataset.MaterializedDataset):  # Only then is counting free.
        share = -(-ds.count() // max(int(ray.cluster_resources().get("CPU", 1)), 1))
        return min(rows, max(share, rows // 64))
    return rows


def apply_policy(table: pa.Table, handle: Handle[Stage]) -> pa.Table:
    with bounded_attempts():
        stage, table = handle.get(), rows_of(table)
        if stage.needs_positions:
            return stage(table.drop_columns([_POSITION]), table[_POSITION].to_numpy())
        return stage(table)


class ApplyPolicy:
    def __init__(self, handle: Handle[Stage]) -> None:
        self.handle = handle

    def __call__(self, table: pa.Table) -> pa.Table:
        return apply_policy(table, self.handle)
