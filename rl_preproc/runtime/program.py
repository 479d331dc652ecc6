"""A policy fixed to one set of outputs: all that a worker needs, with no torch in it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np
from gymnasium.spaces import Space

from rl_preproc.graph import names
from rl_preproc.runtime.threads import Item, in_threads
from rl_preproc.spaces import Arrays, Leaf, leaves

# Multiplications that outweigh starting a thread.
_THREAD_COST = 2**26


class Runner(Protocol):
    def lanes(self) -> int:
        """How many calls are worth running at the same time."""

    def __call__(self, feed: Arrays) -> Arrays: ...

    def tile_rows(self, cached: int, width: int) -> int:
        """Rows a call, given how many fit a CPU's cache and the values in the widest layer."""


class Input(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype


@dataclass(frozen=True, repr=False, eq=False)
class Program:
    runner: Runner
    observation_space: Space
    action_space: Space
    unsquashed: dict[str, tuple[np.ndarray, np.ndarray]]
    inputs: dict[str, Input]
    outputs: dict[str, Space]
    initial_state: Arrays
    tile: int
    cost: int  # Roughly the multiplications a row.
    episode_runner: Runner | None = None  # Takes successive steps of one episode as its rows.

    @cached_property
    def observed(self) -> list[Leaf]:
        return leaves(self.observation_space, "obs")

    @cached_property
    def needs_prev_action(self) -> bool:
        return any(name.startswith(names.PREV_ACTION) for name in self.inputs)

    @property
    def needs_prev_reward(self) -> bool:
        return names.PREV_REWARD in self.inputs

    @property
    def required_columns(self) -> dict[str, str]:
        """The table options that must name a column, each with its reason."""
        required = {}
        if self.initial_state:
            reason = "this policy has memory, so it needs episode_column and step_column to order the rows"
            required = {"episode_column": reason, "step_column": reason}
        if output := names.scoring(self.outputs):
            required["action_column"] = f"the output {output!r} scores the logged action"
        if self.needs_prev_action:
            required["action_column"] = "this policy reads the previous action"
        if self.needs_prev_reward:
            required["reward_column"] = "this policy reads the previous reward"
        return required

    def start(self, rows: int) -> Arrays:
        """The state inputs for rows that begin an episode."""
        return {names.STATE_IN + key: np.repeat(x[None], rows, 0) for key, x in self.initial_state.items()}

    def carry(self, result: Arrays) -> Arrays:
        """Take the new state out of a result, as the next step's inputs."""
        return {names.STATE_IN + key: result.pop(names.STATE_OUT + key) for key in self.initial_state}

    def empty(self, rows: int) -> Arrays:
        """Room for every output."""
        parts = [leaf for name, space in self.outputs.items() for leaf in leaves(space, name)]
        room = {leaf.name: np.zeros((rows, *leaf.space.shape), leaf.space.dtype) for leaf in parts}
        return room | {names.FINITE: np.zeros(rows, bool)}

    def run(self, feed: Arrays, rows: int) -> Arrays:
        """One step for each row, a tile at a time."""
        if 0 < rows <= self.tile:
            return self.runner(feed)
        result = self.empty(rows)
        for key, x in self.initial_state.items():
            result[names.STATE_OUT + key] = np.empty((rows, *x.shape), x.dtype)

        def run_tile(start: int) -> None:
            part = slice(start, start + self.tile)
            for name, values in self.runner({name: x[part] for name, x in feed.items()}).items():
                result[name][part] = values

        self.spread(run_tile, range(0, rows, self.tile), rows)
        return result

    def threads(self, rows: int) -> int:
        return min(self.runner.lanes(), 1 + rows * self.cost // _THREAD_COST)

    def spread(self, work: Callable[[Item], None], items: Sequence[Item], rows: int) -> None:
        """Do `work` on each item, on as many cores as this many rows are worth."""
        count = max(min(self.threads(rows), len(items)), 1)

        # A tile takes too little time to be worth handing to a thread alone.
        def work_on_share(first: int) -> None:
            for item in items[first::count]:
                work(item)

        list(in_threads(work_on_share, range(count), count))
