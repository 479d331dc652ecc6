"""One Arrow table in, the same table with the policy's columns out. Every table interface ends here."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
from gymnasium.spaces import Space

from rl_preproc.errors import InputError
from rl_preproc.graph import names
from rl_preproc.policy.policy import Policy
from rl_preproc.policy.values import NOT_FINITE
from rl_preproc.runtime.noise import hash_rows, uniform
from rl_preproc.runtime.program import Program
from rl_preproc.spaces import Arrays, unbounded, unsquash
from rl_preproc.tables import arrays
from rl_preproc.tables.columns import ColumnValues, bad_row_error
from rl_preproc.tables.episodes import Episodes
from rl_preproc.tables.identity import row_identity
from rl_preproc.tables.options import ColumnOptions, check_free
from rl_preproc.tables.scalars import ScalarColumns

# The rows that one task holds at a time, with their outputs.
BLOCK_BYTES = 2**26
# Multiplications in a task of a few tenths of a second: long beside Ray's overhead, short enough to share out.
_TASK_COST = 2**34
_MOST_PARTITIONS_FOR_SPEED = 256


@dataclass(frozen=True, repr=False, eq=False)
class Stage:
    programs: dict[str | None, Program]  # By agent id as text; None serves every row.
    options: ColumnOptions

    @classmethod
    def of(cls, policies: dict[str | None, Policy], options: ColumnOptions) -> Stage:
        programs = {agent: policy.table_program(options.outputs) for agent, policy in policies.items()}
        for program in programs.values():
            for option, reason in program.required_columns.items():
                if getattr(options, option) is None:
                    raise InputError(f"{reason}; pass {option} (--{option.replace('_', '-')}).")
        stage = cls(programs, options)
        if repeated := [name for name, count in Counter(stage.added).items() if count > 1]:
            raise InputError(f"split_vectors would make two columns named {repeated[0]!r}. Leave that output whole.")
        return stage

    @cached_property
    def added(self) -> list[str]:
        """The names of the new columns."""
        if not self.options.split_vectors:
            return self.options.added
        return [self.options.prefix + name for output in self._scalars.values() for name in output.names]

    @property
    def needs_episodes(self) -> bool:
        """Whether a table must hold each of its episodes whole."""
        return any(program.initial_state for program in self.programs.values())

    @property
    def draws(self) -> bool:
        """Whether an output is random, so that equal rows must be told apart."""
        return any(names.NOISE in program.inputs for program in self.programs.values())

    @property
    def needs_positions(self) -> bool:
        """Whether only its position tells a row from an equal one in another block."""
        return self.draws and not self.options.names_steps

    @property
    def task_rows(self) -> int:
        cost = max(program.cost for program in self.programs.values())
        return int(np.clip(_TASK_COST // cost, 64, 2**18))

    @cached_property
    def output_bytes(self) -> int:
        """Of one row."""
        return max(sum(x.nbytes for x in program.empty(1).values()) for program in self.programs.values())

    def block_rows(self, input_bytes: float = 0) -> int:
        """How many rows of this size may be held at once."""
        return max(1, int(BLOCK_BYTES / (input_bytes + self.output_bytes)))

    def partitions(self, rows: int, input_bytes: int) -> int:
        """Into how many parts to group episodes, so that each fits in memory and all cores get work."""
        for_memory = math.ceil((input_bytes + rows * self.output_bytes) / BLOCK_BYTES)
        for_speed = min(math.ceil(rows / (4 * self.task_rows)), _MOST_PARTITIONS_FOR_SPEED)
        return max(for_memory, for_speed, 1)

    def check_names(self, present: list[str]) -> None:
        self.options.check_names(present)
        check_free(self.added, set(present))

    def __call__(self, table: pa.Table) -> pa.Table:
        self.check_names(table.column_names)
        columns = self.compute(table)
        if self.options.on_bad_rows == "null" and not self.options.split_vectors:
            columns = [column.cast(arrays.with_null_numbers(column.type)) for column in columns]
        # All at once, since each `append_column` copies the schema.
        fields = [pa.field(name, column.type) for name, column in zip(self.added, columns)]
        schema = pa.schema([*table.schema, *fields], table.schema.metadata)
        return pa.Table.from_arrays([*table.columns, *columns], schema=schema)

    def stream(self, table: pa.Table) -> Iterator[pa.Table]:
        """The same in slices whose outputs fit in memory, where the rows do not depend on each other."""
        rows = max(len(table), 1) if self.needs_episodes else self.block_rows()
        for start in range(0, max(len(table), 1), rows):
            yield self(table.slice(start, rows))

    def compute(self, table: pa.Table) -> list[pa.Array]:
        """The new columns, with rows in the table's order."""
        identity = row_identity(table, self.options) if self.draws else []
        if self.options.agent_column is None:
            return self._columns(table, self.programs[None], identity)
        parts, order = [self._no_rows], [np.empty(0, int)]
        for program, rows in self._by_agent(table):
            parts.append(self._columns(table.take(rows), program, [ids[rows] for ids in identity]))
            order.append(rows)
        back = np.empty(len(table), int)
        back[np.concatenate(order)] = np.arange(len(table))
        return [pa.concat_arrays(column).take(back) for column in zip(*parts)]

    def _by_agent(self, table: pa.Table) -> Iterator[tuple[Program, np.ndarray]]:
        agents = arrays.contiguous(table[self.options.agent_column])
        if agents.null_count:
            raise InputError(f"column {self.options.agent_column!r} has nulls; every row needs an agent id.")
        encoded = agents.cast(pa.string()).dictionary_encode()
        codes = encoded.indices.to_numpy()
        for code, agent in enumerate(encoded.dictionary.to_pylist()):
            program = self.programs.get(agent) or self.programs.get(None)
            if program is None:
                raise InputError(
                    f"column {self.options.agent_column!r} has the agent {agent!r}, but there are policies only "
                    f"for {list(self.programs)}. Add one for it, or drop its rows."
                )
            yield program, np.flatnonzero(codes == code)

    @cached_property
    def _no_rows(self) -> list[pa.Array]:
        program = next(iter(self.programs.values()))
        return self._encode(program, program.empty(0), np.zeros(0, bool))

    def _spaces(self, output: str) -> list[Space]:
        return [program.outputs[output] for program in self.programs.values()]

    @cached_property
    def _formats(self) -> dict[str, arrays.ColumnFormat]:
        return {name: arrays.ColumnFormat(self._spaces(name)) for name in self.options.outputs}

    @cached_property
    def _scalars(self) -> dict[str, ScalarColumns]:
        return {name: ScalarColumns(name, self._spaces(name)) for name in self.options.outputs}

    def _encode(self, program: Program, result: Arrays, bad: np.ndarray) -> list[pa.Array]:
        mask = bad if bad.any() else None
        if self.options.split_vectors:
            outputs = [self._scalars[name].encode(space, result, mask) for name, space in program.outputs.items()]
            return [column for columns in outputs for column in columns]
        return [self._formats[name].encode(space, name, result, mask) for name, space in program.outputs.items()]

    def _columns(self, table: pa.Table, program: Program, identity: list[np.ndarray]) -> list[pa.Array]:
        options, rows = self.options, len(table)
        strict = options.on_bad_rows == "error"
        now = ColumnValues(table, program)
        now.read(options.obs_column, program.observation_space, "obs")
        if names.NOISE in program.inputs:
            keys = hash_rows([*identity, *now.values.values()], rows, options.seed)
            now.values[names.NOISE] = uniform(keys, program.inputs[names.NOISE].shape[0])
        if names.scoring(program.outputs):
            self._read_actions(now, names.LOGGED_ACTION)
        if strict:
            now.refuse_bad_rows()
        if not program.initial_state or not rows:
            result = program.run(now.values, rows)
            return self._encode(program, result, now.bad | self._overflowed(table, result))

        episodes = Episodes(table, options)
        before = ColumnValues(table, program)
        if program.needs_prev_action:
            self._read_actions(before, names.PREV_ACTION)
        if program.needs_prev_reward:
            before.read(str(options.reward_column), unbounded(()), names.PREV_REWARD)
        if strict and before.faults:
            before.refuse_bad_rows(among=~episodes.is_last())  # Nothing reads a last step's action or reward.
        result = episodes.run(program, now.values, before.values)
        return self._encode(program, result, episodes.spoiled(now.bad | self._overflowed(table, result), before.bad))

    def _overflowed(self, table: pa.Table, result: Arrays) -> np.ndarray:
        rows = ~result[names.FINITE]
        if self.options.on_bad_rows == "error" and rows.any():
            raise bad_row_error(f"an observation {NOT_FINITE}, or pass on_bad_rows='null'.", table, rows)
        return rows

    def _read_actions(self, inputs: ColumnValues, name: str) -> None:
        inputs.read(str(self.options.action_column), inputs.program.action_space, name)
        if not self.options.raw_actions:
            return
        for leaf, (low, high) in inputs.program.unsquashed.items():
            key = name + leaf.removeprefix("action")
            action = unsquash(inputs.values[key], low, high)
            if name == names.LOGGED_ACTION:  # It was not clipped, so it must not round onto a bound.
                action = np.where(action == low, np.nextafter(low, -np.inf), action)
                action = np.where(action == high, np.nextafter(high, np.inf), action)
            inputs.values[key] = action
