"""One Arrow table in, the same table with the policy's columns out. Every table interface ends here."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from rl_preproc.errors import InputError
from rl_preproc.graph import names
from rl_preproc.policy.policy import Policy
from rl_preproc.policy.values import NOT_FINITE
from rl_preproc.runtime.noise import hash_rows, uniform
from rl_preproc.runtime.program import Program
from rl_preproc.spaces import Arrays, unbounded, unsquash
from rl_preproc.tables import arrays, columns
from rl_preproc.tables.columns import ColumnOptions
from rl_preproc.tables.episodes import Episodes
from rl_preproc.tables.identity import row_identity

# Multiplications in a task of a few tenths of a second: long beside Ray's overhead, short enough to share out.
_TASK_COST = 2**34
_OUTPUT_VALUES = 2**25


@dataclass(frozen=True, repr=False, eq=False)
class Stage:
    programs: dict[str | None, Program]  # By agent id as text; None serves every row.
    settings: ColumnOptions

    @classmethod
    def of(cls, policies: dict[str | None, Policy], settings: ColumnOptions) -> Stage:
        programs = {agent: policy.table_program(settings.outputs) for agent, policy in policies.items()}
        for program in programs.values():
            for option, reason in program.required_columns.items():
                if getattr(settings, option) is None:
                    raise InputError(f"{reason}; pass {option} (--{option.replace('_', '-')}).")
        return cls(programs, settings)

    @property
    def has_memory(self) -> bool:
        return any(program.initial_state for program in self.programs.values())

    @property
    def needs_positions(self) -> bool:
        """Whether only its position tells a row from an equal one in another block."""
        return "sampled_action" in self.settings.outputs and None in (
            self.settings.episode_column,
            self.settings.step_column,
        )

    @property
    def task_rows(self) -> int:
        return max(64, min(_TASK_COST // max(program.cost for program in self.programs.values()), 2**18))

    @property
    def most_rows(self) -> int:
        """How many rows' outputs may be held at once."""
        widest = max(sum(x.size for x in program.empty(1).values()) for program in self.programs.values())
        return max(1, _OUTPUT_VALUES // widest)

    def __call__(self, table: pa.Table, positions: np.ndarray | None = None) -> pa.Table:
        """`positions` number the rows within their whole dataset, so that no two of them draw alike."""
        self.settings.check_names(table.column_names)
        for name, column in zip(self.settings.added, self.compute(table, positions)):
            if self.settings.on_bad_rows == "null":
                column = column.cast(arrays.with_null_numbers(column.type))
            table = table.append_column(name, column)
        return table

    def compute(self, table: pa.Table, positions: np.ndarray | None = None) -> list[pa.Array]:
        """The new columns, with rows in the table's order."""
        identity = row_identity(table, self.settings, positions) if "sampled_action" in self.settings.outputs else []
        if self.settings.agent_column is None:
            return self._columns(table, self.programs[None], identity)
        agents = arrays.contiguous(table[self.settings.agent_column])
        if agents.null_count:
            raise InputError(f"column {self.settings.agent_column!r} has nulls; every row needs an agent id.")
        encoded = agents.cast(pa.string()).dictionary_encode()
        codes, parts, rows = encoded.indices.to_numpy(), [self._nothing], [np.empty(0, int)]
        for code, agent in enumerate(encoded.dictionary.to_pylist()):
            program = self.programs.get(agent) or self.programs.get(None)
            if program is None:
                raise InputError(
                    f"column {self.settings.agent_column!r} has the agent {agent!r}, but there are policies only "
                    f"for {list(self.programs)}. Add one for it, or drop its rows."
                )
            rows.append(np.flatnonzero(codes == code))
            parts.append(self._columns(table.take(rows[-1]), program, [ids[rows[-1]] for ids in identity]))
        back = np.empty(len(table), int)
        back[np.concatenate(rows)] = np.arange(len(table))
        return [pa.concat_arrays(column).take(back) for column in zip(*parts)]

    @cached_property
    def _nothing(self) -> list[pa.Array]:
        program = next(iter(self.programs.values()))
        return self._encode(program, program.empty(0), None)

    @cached_property
    def _formats(self) -> dict[str, arrays.ColumnFormat]:
        programs = self.programs.values()
        return {name: arrays.ColumnFormat([p.outputs[name] for p in programs]) for name in self.settings.outputs}

    def _encode(self, program: Program, result: Arrays, null: np.ndarray | None) -> list[pa.Array]:
        return [self._formats[name].encode(space, name, result, null) for name, space in program.outputs.items()]

    def _columns(self, table: pa.Table, program: Program, identity: list[np.ndarray]) -> list[pa.Array]:
        settings, rows = self.settings, len(table)
        obs = columns.read(table, settings.obs_column, program.observation_space, "obs", program)
        now, before = [obs], []
        if names.scoring(program.outputs):
            now.append(self._actions(table, program, names.LOGGED_ACTION))
        if program.needs_prev_action:
            before.append(self._actions(table, program, names.PREV_ACTION))
        if program.needs_prev_reward:
            before.append(columns.read(table, str(settings.reward_column), unbounded(()), names.PREV_REWARD, program))
        feed, bad = _merged(now, rows)
        if names.NOISE in program.inputs:
            keys = hash_rows([*identity, *obs.values.values()], rows, settings.seed)
            feed[names.NOISE] = uniform(keys, program.inputs[names.NOISE].shape[0])
        strict = settings.on_bad_rows == "error"
        for reading in now if strict else ():
            reading.refuse()
        if not program.initial_state or not rows:
            result = program.run(feed, rows)
            bad |= self._overflowed(result)
            return self._encode(program, result, bad if bad.any() else None)

        episodes = Episodes(table, str(settings.episode_column), str(settings.step_column))
        for reading in before if strict else ():
            reading.refuse(among=~episodes.is_last())  # Nothing reads a last step's action or reward.
        logged, bad_later = _merged(before, rows)
        result = episodes.run(program, feed, logged)
        bad |= self._overflowed(result)
        bad = episodes.spoiled(bad, bad_later) if bad.any() or bad_later.any() else bad
        return self._encode(program, result, bad if bad.any() else None)

    def _overflowed(self, result: Arrays) -> np.ndarray:
        rows = ~result[names.FINITE]
        if self.settings.on_bad_rows == "error" and rows.any():
            raise InputError(f"a row of {self.settings.obs_columns} {NOT_FINITE}, or pass on_bad_rows='null'.")
        return rows

    def _actions(self, table: pa.Table, program: Program, name: str) -> columns.ColumnValues:
        reading = columns.read(table, str(self.settings.action_column), program.action_space, name, program)
        for leaf, (low, high) in program.unsquashed.items() if self.settings.raw_actions else ():
            key = name + leaf.removeprefix("action")
            action = unsquash(reading.values[key], low, high)
            # A raw action was not clipped, so one that rounds onto a bound must not stand for the mass beyond it.
            outward = np.nextafter(action, np.where(action == low, -np.inf, np.inf).astype(action.dtype))
            on_bound = ((action == low) | (action == high)) & (name == names.LOGGED_ACTION)
            reading.values[key] = np.where(on_bound, outward, action)
        return reading


def _merged(readings: list[columns.ColumnValues], rows: int) -> tuple[Arrays, np.ndarray]:
    values = {name: x for reading in readings for name, x in reading.values.items()}
    return values, np.logical_or.reduce([np.zeros(rows, bool), *(reading.bad for reading in readings)])
