"""Make a trainer's data survive a lost node when its workers would leave Ray no CPU to compute it again."""

from __future__ import annotations

import uuid

import pyarrow as pa
import ray.data

from rl_preproc.storage import Location


def could_be_stranded(worker_cpus: float) -> bool:
    """Whether Train workers can still run after a node is lost or replaced, and then hold every CPU."""
    here = ray.get_runtime_context().get_node_id()
    others = [node["Resources"].get("CPU", 0) for node in ray.nodes() if node["Alive"] and node["NodeID"] != here]
    spare = ray.cluster_resources().get("CPU", 0) - worker_cpus
    return any(others) and any(0 <= spare - lost < 1 for lost in (0, *others))


def through_storage(ds: ray.data.Dataset, folder: Location) -> ray.data.Dataset:
    """The same blocks, read back from shared storage by tasks that need no CPU, so that Ray can always redo them."""
    files = ds.map_batches(_store, fn_args=(folder,), batch_size=None, batch_format="pyarrow").take_all()
    bare_nodes = [node["NodeID"] for node in ray.nodes() if not node["Resources"].get("CPU")]
    return (
        ray.data.from_items(files, override_num_blocks=len(files))
        .map_batches(
            _load,
            fn_args=(folder,),
            batch_size=None,
            batch_format="pyarrow",
            num_cpus=0,
            compute=ray.data.TaskPoolStrategy(size=min(len(files), int(ray.cluster_resources()["CPU"]))),
            label_selector={"ray.io/node-id": f"!in({','.join(bare_nodes)})"} if bare_nodes else None,
        )
        .materialize()
    )


def _store(table: pa.Table, folder: Location) -> pa.Table:
    file = folder / f"{uuid.uuid4().hex}.arrow"
    with file.replacing() as stream, pa.ipc.new_stream(stream, table.schema) as writer:
        writer.write_table(table)
    return pa.table({"name": [file.name]})


def _load(files: pa.Table, folder: Location) -> pa.Table:
    return pa.concat_tables(pa.ipc.open_stream((folder / name).read()).read_all() for name in files["name"].to_pylist())
