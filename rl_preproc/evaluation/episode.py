"""What a metric function sees."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from rl_preproc.checkpoints.description import AgentID


@dataclass(repr=False)
class Trajectory:
    """One agent's steps. `observations[t]` led to `actions[t]`, which earned `rewards[t]` and `infos[t]`."""

    observations: list[Any] = field(default_factory=list)
    actions: list[Any] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    infos: list[dict[str, Any]] = field(default_factory=list)


@dataclass(repr=False)
class Episode(Trajectory):
    """One whole episode. With a single agent `observations` also ends with the final one.

    Attributes:
        total_reward: The sum of all rewards, over all agents.
        length: The number of env steps.
        terminated: The env reached an end of its own, as opposed to a time limit.
        cut: The env had not ended by `max_steps`.
        agents: In a multi-agent env, each agent's trajectory; the episode's own lists are then empty.
    """

    index: int = 0
    total_reward: float = 0.0
    length: int = 0
    terminated: bool = False
    cut: bool = False
    agents: dict[AgentID | None, Trajectory] = field(default_factory=dict)

    def __repr__(self) -> str:
        return f"Episode({self.index}, total_reward={self.total_reward:g}, length={self.length})"
