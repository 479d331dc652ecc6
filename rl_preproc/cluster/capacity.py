"""One rule for room: refuse what can never fit a local Ray, and otherwise wait aloud until a deadline."""

from __future__ import annotations

import json
import logging
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import ray
from ray.experimental.internal_kv import internal_kv_get_gcs_client
from ray.util import get_current_placement_group, placement_group, remove_placement_group

from rl_preproc.cluster.connection import ensure_ray, is_client
from rl_preproc.errors import SchedulingError

logger = logging.getLogger("rl_preproc")

_REMINDER_S = 60
_HOLDERS = (
    "Actors, Tune trials or other jobs may hold the rest: stop those that are done, as with algo.stop(), or lower "
    "max_concurrent_trials."
)


@dataclass(frozen=True)
class Need:
    """`count` holders of `each`, all at the same time."""

    what: str
    each: Mapping[str, float]
    count: int = 1

    @property
    def bundle(self) -> dict[str, float]:
        return {name: amount for name, amount in self.each.items() if amount}


def refuse_impossible(needs: Sequence[Need], fix: str) -> None:
    """Raise `SchedulingError`, with the arithmetic, if the needs exceed a Ray that cannot grow."""
    ensure_ray()
    if (shortfall := _beyond_cluster(needs)) and is_local():
        raise SchedulingError(f"{shortfall} {fix}")


def wait_for(needs: Sequence[Need], fix: str, timeout: float) -> None:
    """Return once the needs are free. The request is a placement group, which an autoscaler sees too."""
    refuse_impossible(needs, fix)
    bundles = [need.bundle for need in needs for _ in range(need.count) if need.bundle]
    is_short = _beyond_cluster(needs) or _shortfall(needs, ray.available_resources(), "has free")
    if not bundles or not is_short:
        return
    group, deadline = placement_group(bundles), time.monotonic() + timeout
    try:
        is_free = group.wait(1)
        while not is_free:
            left = deadline - time.monotonic()
            if left <= 0:
                raise SchedulingError(
                    f"{_what_is_lacking(needs)} Gave up after {timeout:g} s; resource_timeout (--resource-timeout) "
                    f"sets that. {fix}"
                )
            logger.warning("%s Waiting for up to %.0f s more.", _what_is_lacking(needs), left)
            # Unlike group.wait, this lends a calling task's CPU back.
            is_free = bool(ray.wait([group.ready()], timeout=min(left, _REMINDER_S))[0])
    finally:
        remove_placement_group(group)


def is_local() -> bool:
    """Whether `ray.init` started this Ray, which then has its one node for good. Ray notes that in its store."""
    if is_client():
        return False
    noted = internal_kv_get_gcs_client().internal_kv_get(b"CLUSTER_METADATA", b"cluster")
    return bool(json.loads(noted or "{}").get("ray_init_cluster"))


def _what_is_lacking(needs: Sequence[Need]) -> str:
    if shortfall := _beyond_cluster(needs):
        return f"{shortfall} Only more nodes can help, from an autoscaler or from you."
    shortfall = _shortfall(needs, ray.available_resources(), "has free")
    return f"{shortfall or 'The free resources lie on different nodes, and this plan does not fit them.'} {_HOLDERS}"


def _beyond_cluster(needs: Sequence[Need]) -> str | None:
    return _shortfall([*held_by_caller(), *needs], ray.cluster_resources(), "has") or _misfit(needs)


def _shortfall(needs: Sequence[Need], supply: Mapping[str, float], verb: str) -> str | None:
    for resource in sorted({name for need in needs for name in need.bundle}):
        users = [need for need in needs if resource in need.bundle]
        total, present = sum(need.count * need.each[resource] for need in users), supply.get(resource, 0)
        if total > present + 1e-6:
            terms = " + ".join(f"{need.count} x {need.each[resource]:g} for {need.what}" for need in users)
            return f"This plan needs {total:g} {resource} ({terms}), but the cluster {verb} {present:g}."
    return None


def _misfit(needs: Sequence[Need]) -> str | None:
    """Totals can suffice while no node has room for one holder."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    for need in (need for need in needs if need.bundle):
        room = sum(holders_that_fit(need.bundle, node) for node in nodes)
        if room < need.count:
            return f"This plan needs {need.count} x {need.bundle} for {need.what}, but the cluster's nodes fit {room}."
    return None


def holders_that_fit(bundle: Mapping[str, float], supply: Mapping[str, float]) -> int:
    return min(int(supply.get(name, 0) / amount + 1e-6) for name, amount in bundle.items())


def held_by_caller() -> list[Need]:
    group = None if is_client() else get_current_placement_group()
    if group is None:
        return []
    held: Counter[str] = Counter()
    for bundle in group.bundle_specs:
        held.update(bundle)
    return [Need("the Tune trial or worker group that runs this code", held)]
