"""Refuse a plan that can never be scheduled, since Ray would wait for ever."""

from __future__ import annotations

import logging
import time
import uuid
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import ray
from ray.util import get_current_placement_group, placement_group, placement_group_table, remove_placement_group

from rl_preproc.cluster.autoscaling import may_grow
from rl_preproc.errors import SchedulingError

logger = logging.getLogger("rl_preproc")

_PATIENCE_S = 15
_SIGN = "rl_preproc-asking:"


@dataclass(frozen=True)
class Need:
    """`count` holders of `each`, all at the same time."""

    what: str
    each: Mapping[str, float]
    count: int = 1


def require(needs: Sequence[Need], fix: str, wait: bool = True) -> None:
    """Raise `SchedulingError`, with the arithmetic, unless the cluster has room or may grow.

    With `wait`, what others go on holding counts too. Without it the plan queues behind them, and says so.
    """
    if not ray.is_initialized():
        ray.init()
    held = _held_by_caller()
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    if shortfall := _shortfall([*held, *needs], ray.cluster_resources(), "has") or _misfit(needs, nodes):
        if not may_grow():
            raise SchedulingError(f"{shortfall} {fix}")
        logger.warning("%s Waiting for the autoscaler.", shortfall)
        return
    if wait:
        _wait_until_free(needs, fix)
    elif shortfall := _shortfall(needs, ray.available_resources(), "has free"):
        logger.warning("%s It will wait for the actors or jobs that hold the rest.", shortfall)


def _wait_until_free(needs: Sequence[Need], fix: str) -> None:
    deadline, warned = time.monotonic() + _PATIENCE_S, False
    while shortfall := _shortfall(needs, ray.available_resources(), "has free"):
        if _another_trial_is_training():
            if not warned:
                logger.warning("%s Waiting for another trial to finish.", shortfall)
            deadline, warned = time.monotonic() + _PATIENCE_S, True
        if time.monotonic() > deadline:
            if may_grow():
                return
            raise SchedulingError(
                f"{shortfall} The rest is held by actors, Tune trials or other jobs. Stop those that are done, as "
                f"with algo.stop(), lower max_concurrent_trials, or queue behind them with check_resources=False. {fix}"
            )
        time.sleep(0.25)


@contextmanager
def asking() -> Iterator[None]:
    """Show other Tune trials that this one's resources are freed only after it has been given more."""
    own = get_current_placement_group() if ray.is_initialized() else None
    sign = own and placement_group([{"memory": 1}], name=f"{_SIGN}{own.id.hex()}:{uuid.uuid4().hex}")
    try:
        yield
    finally:
        if sign:
            remove_placement_group(sign)


def _shortfall(needs: Sequence[Need], supply: Mapping[str, float], verb: str) -> str | None:
    for resource in sorted({name for need in needs for name in need.each}):
        users = [(need, need.each[resource]) for need in needs if need.each.get(resource)]
        total = sum(need.count * amount for need, amount in users)
        if total > supply.get(resource, 0) + 1e-6:
            terms = " + ".join(f"{need.count} x {amount:g} for {need.what}" for need, amount in users)
            return (
                f"This plan needs {total:g} {resource} ({terms}), but the cluster {verb} {supply.get(resource, 0):g}."
            )
    return None


def _misfit(needs: Sequence[Need], nodes: Sequence[Mapping[str, float]]) -> str | None:
    """Totals can suffice while no node has room for one holder."""
    for need in needs:
        each = {name: amount for name, amount in need.each.items() if amount}
        room = sum(min(int(node.get(name, 0) / each[name] + 1e-6) for name in each) for node in nodes if each)
        if each and room < need.count:
            return f"This plan needs {need.count} x {each} for {need.what}, but the cluster's nodes fit {room}."
    return None


def _held_by_caller() -> list[Need]:
    if group := get_current_placement_group():
        held: Counter[str] = Counter()
        for bundle in group.bundle_specs:
            held.update(bundle)
        return [Need("the Tune trial or worker group that runs this code", held)]
    if _in_worker():
        return [Need("the task or actor that runs this code", ray.get_runtime_context().get_assigned_resources())]
    return []


def _in_worker() -> bool:
    # A driver's worker id is its job id padded with f.
    return not ray.get_runtime_context().get_worker_id().endswith("f" * 32)


def _another_trial_is_training() -> bool:
    """Whether some placement group will end without being given more, unlike those that are `asking`."""
    if not get_current_placement_group():
        return False
    groups = {key: group["name"] for key, group in placement_group_table().items() if group["state"] == "CREATED"}
    askers = {name.split(":")[1] for name in groups.values() if name.startswith(_SIGN)}
    return any(key not in askers and not name.startswith(_SIGN) for key, name in groups.items())
