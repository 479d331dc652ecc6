"""Which columns a policy reads and writes."""

from __future__ import annotations

import dataclasses
import difflib
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from rl_preproc.errors import InputError

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

_SINGLE_COLUMNS = ("episode_column", "step_column", "action_column", "reward_column", "agent_column")
# Those of the first release, whose files store them all. A new option does not belong here.
FIRST_OPTIONS = frozenset(
    {"obs_column", "outputs", "prefix", "seed", "raw_actions", "on_bad_rows"}
    | {"episode_column", "step_column", "action_column", "reward_column", "agent_column"}
)


@dataclass(kw_only=True)
class ColumnOptions:
    """`PolicyPreprocessor`'s options; its docstring explains them."""

    obs_column: str | Sequence[str] = "obs"
    outputs: Sequence[str] = ("action",)
    prefix: str = "policy_"
    episode_column: str | None = None
    step_column: str | None = None
    action_column: str | None = None
    reward_column: str | None = None
    agent_column: str | None = None
    seed: int = 0
    raw_actions: bool = False
    on_bad_rows: str = "error"
    split_vectors: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.obs_column, set | frozenset):
            raise InputError("obs_column is a set, which has no order; list the columns in the observation's order.")
        self.obs_column = _as_names(self.obs_column)
        for option in _SINGLE_COLUMNS:
            if getattr(self, option) is not None:
                setattr(self, option, str(getattr(self, option)))
        self.outputs = [self.outputs] if isinstance(self.outputs, str) else list(dict.fromkeys(self.outputs))
        self.seed = int(self.seed)
        self.split_vectors = bool(self.split_vectors)
        if not self.obs_column:
            raise InputError("obs_column is empty; name the column or columns that hold the observation.")
        if self.on_bad_rows not in ("error", "null"):
            raise InputError(f"on_bad_rows is {self.on_bad_rows!r}; expected 'error' or 'null'.")

    @property
    def obs_columns(self) -> list[str]:
        return [self.obs_column] if isinstance(self.obs_column, str) else list(self.obs_column)

    @property
    def names_steps(self) -> bool:
        return self.episode_column is not None and self.step_column is not None

    @cached_property
    def inputs(self) -> list[str]:
        others = (getattr(self, option) for option in _SINGLE_COLUMNS)
        return list(dict.fromkeys([*self.obs_columns, *filter(None, others)]))

    @cached_property
    def added(self) -> list[str]:
        """A name for each output. `Stage.added` has the columns that `split_vectors` makes of them."""
        return [self.prefix + name for name in self.outputs]

    def check_names(self, present: list[str]) -> None:
        counts = Counter(present)
        for name in self.inputs:
            if counts[name] > 1:
                raise InputError(f"the table has {counts[name]} columns named {name!r}; rename all but one.")
            if not counts[name]:
                near = difflib.get_close_matches(name, list(map(str, present)), 1)
                hint = f"Did you mean {near[0]!r}?" if near else "Name the right one in obs_column or its like."
                raise InputError(f"the table has no column {name!r}; it has {present[:40]}. {hint}")
        if not self.split_vectors:
            check_free(self.added, counts)


def check_free(added: list[str], present: Collection[str]) -> None:
    for name in added:
        if name in present:
            raise InputError(f"the table already has a column {name!r}. Choose another prefix, or drop it.")


def stored_settings(options: DataclassInstance, always: Collection[str]) -> dict[str, object]:
    """The options in `always`, and any other that is set, so that adding an option changes no file and no job's id."""
    values, defaults = dataclasses.asdict(options), dataclasses.asdict(type(options)())
    return {name: value for name, value in values.items() if name in always or value != defaults[name]}


def _as_names(labels: object) -> str | list[str]:
    """A DataFrame's labels may be numbers, which Arrow would take for positions."""
    if isinstance(labels, Iterable) and not isinstance(labels, str):
        return list(map(str, labels))
    return str(labels)
