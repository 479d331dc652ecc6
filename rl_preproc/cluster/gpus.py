"""How a policy's workers share the cluster's GPUs."""

from __future__ import annotations

import ray

from rl_preproc.cluster.connection import ensure_ray

_SHARE_OF_THE_ONLY_GPU = 0.25


def share(asked: float | None) -> float:
    """What each worker takes. Ray packs fractions onto one GPU, so with several it is a whole one by default."""
    if asked is not None:
        return asked
    ensure_ray()
    return 1 if ray.cluster_resources().get("GPU", 0) > 1 else _SHARE_OF_THE_ONLY_GPU


def worker_count(each: float) -> int:
    """The workers that it takes to reach every GPU of the present cluster."""
    gpus = int(ray.cluster_resources().get("GPU", 0))
    return (gpus - 1) * max(int(1 / each), 1) + 1 if gpus else 0
