"""Tell a cluster that may grow from a fixed one."""

from __future__ import annotations

import psutil
import ray


def may_grow() -> bool:
    """Ray has no call for this. A fixed cluster runs the autoscaler's monitor without a config."""
    on_head = ray.remote(_monitor_is_idle).options(
        num_cpus=0, resources={"node:__internal_head__": 0.001}, scheduling_strategy="DEFAULT"
    )
    try:
        return not ray.get(on_head.remote(), timeout=20)
    except ray.exceptions.RayError:
        return True


def _monitor_is_idle() -> bool:
    port = ":" + ray.get_runtime_context().gcs_address.rpartition(":")[2]
    for process in psutil.process_iter(["cmdline"]):
        arguments = process.info["cmdline"] or []
        is_monitor = any("autoscaler" in word and word.endswith("monitor.py") for word in arguments)
        if is_monitor and any(word.startswith("--gcs-address") and word.endswith(port) for word in arguments):
            return not any(word.startswith("--autoscaling-config") for word in arguments)
    return False  # KubeRay, for one, keeps its autoscaler in another container.
