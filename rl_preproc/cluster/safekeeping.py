"""Keep a trainer's data where a lost node cannot take it, if Ray would have no CPU to make it again."""

from __future__ import annotations

import ray


def could_be_stranded(worker_cpus: float) -> bool:
    """Whether Train workers can still run after a node is lost or replaced, and then hold every CPU."""
    here = ray.get_runtime_context().get_node_id()
    others = [node["Resources"].get("CPU", 0) for node in ray.nodes() if node["Alive"] and node["NodeID"] != here]
    spare = ray.cluster_resources().get("CPU", 0) - worker_cpus
    return any(others) and any(0 <= spare - lost < 1 for lost in (0, *others))


def on_this_node(ds: ray.data.Dataset) -> ray.data.Dataset:
    """A materialized dataset's blocks, moved one at a time to the node that the job cannot outlive anyway."""
    return ray.data.from_arrow_refs([ray.put(ray.get(block)) for block in ds.to_arrow_refs()])
