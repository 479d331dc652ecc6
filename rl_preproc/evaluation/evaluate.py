"""`evaluate`: a fixed number of seeded episodes, in this process or on Ray workers."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import ray

from rl_preproc.cluster import capacity, gpus
from rl_preproc.cluster.connection import connected
from rl_preproc.cluster.tasks import run_tasks
from rl_preproc.defaults import MAX_STEPS, RESOURCE_TIMEOUT_S
from rl_preproc.errors import InputError
from rl_preproc.evaluation.envs import EnvSource
from rl_preproc.evaluation.episode import Episode
from rl_preproc.evaluation.play import Player, shares
from rl_preproc.evaluation.report import Report
from rl_preproc.policy.agents import Agents, PolicySource

Metric = Callable[[Episode], float]


def evaluate(
    policy: PolicySource | Agents,
    env: EnvSource | None = None,
    episodes: int = 100,
    seed: int = 0,
    workers: int | None = None,
    metrics: Mapping[str, Metric] | Sequence[Metric] | Metric | None = None,
    *,
    max_steps: int = MAX_STEPS,
    resource_timeout: float = RESOURCE_TIMEOUT_S,
    **loading: Any,
) -> Report:
    """Play exactly `episodes` greedy episodes. The result is the same on any number of workers.

    Args:
        policy: A `Policy`, a source that `Policy.from_checkpoint` takes, or a dict of either by agent id.
        env: A gymnasium id, or a function that makes a gymnasium env or an RLlib `MultiAgentEnv`.
            By default, the id and config that the checkpoint names.
        episodes: Episode i starts from `env.reset(seed=seed + i)`.
        seed: The first episode's seed.
        workers: Ray tasks at a time; 0 stays in this process. By default, the free CPUs of a running Ray.
        metrics: Functions from an `Episode` to a number, by name.
        max_steps: Where an episode that has not ended is cut.
        resource_timeout: The seconds to wait for a GPU, for a policy on "cuda".
        **loading: Further arguments of `Policy.from_checkpoint`, where `policy` is a source.
    """
    if not isinstance(metrics, Mapping):
        functions = [metrics] if callable(metrics) else list(metrics or ())
        metrics = {getattr(function, "__name__", "metric"): function for function in functions}
        if len(metrics) < len(functions):
            raise InputError("two metric functions have the same name; pass a dict of them by name.")
    if taken := {"return", "length"} & set(metrics):
        raise InputError(f"the report has its own {taken.pop()!r}; give the metric another name.")
    if workers is not None and workers < 0:
        raise InputError(f"workers is {workers}; expected 0 or more.")
    parts = shares(episodes)
    player = Player.of(Agents.of(policy, loading), env, seed, max_steps, record=bool(metrics))
    work = functools.partial(_score, player, list(metrics.values()))
    rows = sorted(row for share in _run(work, parts, workers, player.on_gpu, resource_timeout) for row in share)
    _, returns, lengths, cut, *measured = map(np.array, zip(*rows))
    if cut.any():
        logging.getLogger("rl_preproc").warning("%d episodes were cut at max_steps=%d.", cut.sum(), max_steps)
    return Report(returns, lengths, dict(zip(metrics, measured)), cut, seed, max_steps)


def _score(player: Player, metrics: list[Metric], parts: list[range]) -> list[tuple[Any, ...]]:
    return [
        (one.index, one.total_reward, one.length, one.cut, *(_number(metric(one)) for metric in metrics))
        for one in player.play(parts)
    ]


def _number(value: Any) -> float:
    try:
        return float("nan" if value is None else value)
    except (TypeError, ValueError) as error:
        raise InputError(f"a metric returned a {type(value).__name__}; expected one number an episode.") from error


def _run(
    work: Callable[[list[range]], Any], parts: list[range], workers: int | None, on_gpu: bool, timeout: float
) -> Iterator[Any]:
    if workers is None:
        workers = int(ray.available_resources().get("CPU", 0)) if ray.is_initialized() and not on_gpu else 0
    if not workers:
        yield work(parts)
        return
    with connected():
        # Where the callers hold every CPU, as Train workers may, they lend theirs while they wait.
        num_cpus = 1 if ray.available_resources().get("CPU", 0) >= 1 else 0
        num_gpus = gpus.share(None) if on_gpu else 0
        capacity.wait_for([capacity.Need("the policy", {"GPU": num_gpus})], "Use workers=0, or device='cpu'.", timeout)
        yield from run_tasks(work, [[share] for share in parts], at_once=workers, num_cpus=num_cpus, num_gpus=num_gpus)
