"""A policy's own episodes as a Ray Dataset."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import ray.data

from rl_preproc.cluster import gpus
from rl_preproc.cluster.broadcast import Handle
from rl_preproc.data.workers import Workers, with_own_context
from rl_preproc.defaults import MAX_STEPS
from rl_preproc.errors import InputError
from rl_preproc.evaluation.envs import EnvSource
from rl_preproc.evaluation.play import Player, shares
from rl_preproc.policy.agents import Agents, PolicySource
from rl_preproc.spaces import children, leaves, pick
from rl_preproc.tables.arrays import ColumnFormat


def rollouts(
    policy: PolicySource,
    env: EnvSource | None = None,
    episodes: int = 100,
    seed: int = 0,
    *,
    max_steps: int = MAX_STEPS,
    **loading: Any,
) -> ray.data.Dataset:
    """The episodes that `evaluate` plays with the same arguments, lazily, with a row for each step.

    The columns are `episode_id`, `t`, `obs`, `action` and `reward`, and `agent_id` in a multi-agent env.
    """
    parts = shares(episodes)
    player = Player.of(Agents(policy, loading), env, seed, max_steps, record=True)
    spaces = [program.observation_space for program in player.programs.values()]
    if ColumnFormat(spaces).flat_type is not None and any(map(children, spaces)):
        raise InputError("rollouts cannot put agents with different Dict or Tuple observations in one column.")
    workers = Workers(num_gpus=gpus.share(None) if player.on_gpu else 0)
    ds = with_own_context(ray.data.range(len(parts), override_num_blocks=len(parts)))
    return workers.map_blocks(ds, _play_shares, Handle((player, parts)), gpu_batch_rows=1)


def _play_shares(game: tuple[Player, list[range]], numbers: pa.Table) -> Iterator[pa.Table]:
    (player, parts), tables = game, []
    programs = player.programs.values()
    formats = {
        "obs": ColumnFormat([program.observation_space for program in programs]),
        "action": ColumnFormat([program.action_space for program in programs]),
    }
    for episode in player.play([parts[number] for number in numbers["id"].to_pylist()]):
        for agent, steps in (episode.agents or {None: episode}).items():
            program, count = player.programs[agent], len(steps.actions)
            columns: dict[str, Any] = {"episode_id": np.full(count, episode.index), "t": np.arange(count)}
            if agent is not None:
                columns["agent_id"] = [str(agent)] * count
            for name, space, rows in (
                ("obs", program.observation_space, steps.observations[:count]),
                ("action", program.action_space, steps.actions),
            ):
                values = {
                    x.name: np.array([pick(row, x.path) for row in rows], x.space.dtype) for x in leaves(space, name)
                }
                columns[name] = formats[name].encode(space, name, values)
            tables.append(pa.table({**columns, "reward": steps.rewards}))
    yield pa.concat_tables(tables).combine_chunks()
