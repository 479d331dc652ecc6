"""Run a policy with memory over logged episodes whose rows come in any order."""

from __future__ import annotations

import numpy as np
import pyarrow as pa

from rl_preproc.errors import InputError
from rl_preproc.runtime.noise import hash_rows
from rl_preproc.runtime.program import Program, Runner
from rl_preproc.spaces import Arrays
from rl_preproc.tables import arrays
from rl_preproc.tables.identity import hash_ids
from rl_preproc.tables.options import ColumnOptions

# Multiplications that take as long as the call for one step does.
_CALL_COST = 2**20


class Episodes:
    """`order` lists the rows episode by episode, in time; `starts` and `lengths` say where each one lies."""

    def __init__(self, table: pa.Table, options: ColumnOptions) -> None:
        episode_column, step_column = options.episode_column, str(options.step_column)
        ids = _ids(table[episode_column])
        if ids.null_count or (pa.types.is_floating(ids.type) and ids.is_nan().true_count):
            raise InputError(f"column {episode_column!r} has nulls; every row needs an episode id.")
        steps, missing = arrays.to_numpy(table[step_column], (), f"column {step_column!r}")
        if missing.any() or steps.size != len(steps) or (steps != np.floor(steps)).any():
            raise InputError(f"column {step_column!r} needs a whole number in every row: 0, 1, 2, ... in each episode.")
        steps, encoded = steps.reshape(-1), ids.dictionary_encode()
        codes = encoded.indices.to_numpy()
        self.lengths = np.bincount(codes)
        self.starts = np.cumsum(self.lengths) - self.lengths
        # Steps 0 to n-1 are their own sort order, and any other numbers leave a place empty.
        self.order = np.full(len(steps), -1)
        inside = np.flatnonzero((steps >= 0) & (steps < self.lengths[codes]))
        self.order[self.starts[codes[inside]] + steps[inside].astype(np.int64)] = inside
        if (self.order < 0).any():
            code = np.searchsorted(self.starts, self.order.argmin(), "right") - 1
            raise InputError(_fault(encoded.dictionary[code].as_py(), np.sort(steps[codes == code]), step_column))

    def is_last(self) -> np.ndarray:
        last = np.zeros(len(self.order), bool)
        last[self.order[self.starts + self.lengths - 1]] = True
        return last

    def spoiled(self, own: np.ndarray, later: np.ndarray) -> np.ndarray:
        """The rows from a row of `own` on, or after a row of `later`, in their episodes."""
        if not own.any() and not later.any():
            return own
        own, later = own[self.order], later[self.order]
        before = np.cumsum(own | later) - (own | later)
        result = np.empty_like(own)
        result[self.order] = own | (before > np.repeat(before[self.starts], self.lengths))
        return result

    def run(self, program: Program, now: Arrays, before: Arrays) -> Arrays:
        """Each step is fed its own row of `now` and the previous step's row of `before`."""
        rows = len(self.order)
        result = program.empty(rows)
        # Episodes of like length advance together, so a batch shrinks only near its end.
        by_length = np.argsort(-self.lengths, kind="stable")
        size = min(program.tile, -(-len(by_length) // program.threads(rows)) or 1)
        # So few make too small a batch, and each runs faster along its own steps.
        few = np.clip(_CALL_COST // program.cost, 4, 32).item()

        def put(at: np.ndarray, found: Arrays) -> Arrays:
            state = program.carry(found)
            for name, values in found.items():
                result[name][at] = values
            return state

        def advance(group: np.ndarray) -> None:
            starts, lengths = self.starts[group], self.lengths[group].tolist()
            state, alive = program.start(len(group)), len(group)
            at = self.order[starts]
            for step in range(lengths[0]):
                while lengths[alive - 1] <= step:
                    alive -= 1
                if program.episode_runner and alive <= few:
                    for i in range(alive):
                        rest = self.order[starts[i] + step : starts[i] + lengths[i]]
                        finish(program.episode_runner, rest, {name: x[i : i + 1] for name, x in state.items()})
                    return
                feed = {name: x[:alive] for name, x in state.items()}
                feed |= {name: x[at[:alive]] for name, x in before.items()}
                at = self.order[starts[:alive] + step]
                state = put(at, program.runner(feed | {name: x[at] for name, x in now.items()}))

        def finish(runner: Runner, rest: np.ndarray, state: Arrays) -> None:
            for at in np.split(rest, range(program.tile, len(rest), program.tile)):
                state = put(at, runner(state | {name: x[at] for name, x in now.items()}))

        program.spread(advance, [by_length[i : i + size] for i in range(0, len(by_length), size)], rows)
        return result


def _ids(column: arrays.Column) -> pa.Array:
    ids = arrays.storage(column)
    if pa.types.is_nested(ids.type):
        raise InputError(f"the episode ids have the type {ids.type}; expected a number or text in each row.")
    return ids


def buckets(table: pa.Table, options: ColumnOptions, count: int) -> np.ndarray:
    """A bucket for each row by its episode, the same in every process and for every width of integer."""
    ids = hash_ids(_ids(table[options.episode_column]))
    return (hash_rows([ids], len(ids)) % np.uint64(count)).astype(np.int32)


def _fault(episode: object, steps: np.ndarray, column: str) -> str:
    if len(repeated := steps[1:][np.diff(steps) == 0]):
        return (
            f"episode {episode!r} has step {repeated[0]:g} repeated in column {column!r}. Drop duplicate rows, or "
            "give each episode an id of its own; rows of several agents need agent_column."
        )
    if steps[0] != 0:
        return (
            f"episode {episode!r} lacks its start: its first step in column {column!r} is {steps[0]:g}, not 0. "
            "A policy with memory needs each episode from step 0; add the missing rows, or renumber the steps."
        )
    return (
        f"episode {episode!r} has a gap: step {(steps != np.arange(len(steps))).argmax()} is missing from column "
        f"{column!r}. A policy with memory needs every step; add the missing rows, or drop those after the gap."
    )
