"""What the old stack's sample collector gives a ModelV2: its state, and views of its episode's earlier steps."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import tree
from gymnasium.spaces import Space
from ray.rllib.policy.view_requirement import ViewRequirement

from rl_preproc.checkpoints import limits
from rl_preproc.checkpoints.description import Settings
from rl_preproc.errors import UnsupportedError
from rl_preproc.graph.parts import Memory, TensorsByName, per_row
from rl_preproc.spaces import Arrays, leaves

OBS, ACTIONS, REWARDS = "obs", "actions", "rewards"
_STATE = "state_out_"
# Every policy has these, whether or not its model asks for them.
_DEFAULT_VIEWS = {"prev_actions": ACTIONS, "prev_rewards": REWARDS}
# The columns that RLlib fills as well, with what a table or a call to `predict` does not hold.
_UNKNOWN = ("t", "eps_id", "unroll_id", "agent_index", "infos", "terminateds", "truncateds", "dones", REWARDS)


class ModelInput(dict[str, Any]):
    """Stands in for RLlib's SampleBatch, which cannot be traced. It notes the keys that a model reads."""

    is_training = False

    def __init__(self, values: TensorsByName, refused: Collection[str], read: set[str]) -> None:
        super().__init__(values)
        self.refused, self.read = refused, read

    def __getitem__(self, key: str) -> Any:
        if key in self.refused and key not in self:
            raise UnsupportedError(
                f"the custom model reads input_dict[{key!r}], which is not supported. Supported are the observation, "
                "the state, and earlier observations, actions and rewards. Train with that value in the observation."
            )
        self.read.add(key)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self or key in self.refused else default

    def copy(self, shallow: bool = True) -> ModelInput:
        return ModelInput(dict(self.items()), self.refused, self.read)


@dataclass(frozen=True)
class View:
    column: str
    shifts: tuple[int, ...]  # Steps from now, so none is positive.
    has_time_axis: bool


class Views:
    def __init__(self, model: Any, obs_space: Space, action_space: Space, settings: Settings) -> None:
        self._connectors = settings["connectors"]
        declared = {name: ViewRequirement(column, shift=-1) for name, column in _DEFAULT_VIEWS.items()}
        states = [_as_array(state) for state in model.get_initial_state()]
        declared |= {f"state_in_{i}": ViewRequirement(f"{_STATE}{i}", shift=-1) for i in range(len(states))}
        declared |= model.view_requirements
        # The names that the policy still has once RLlib has dropped the default views that nothing reads.
        self._kept = set(declared if settings["keeps_all_views"] else model.view_requirements)
        views = {name: self._view(name, one, settings) for name, one in declared.items()}
        self._buffer_steps = max((view.column in (OBS, "infos")) - min(view.shifts) for view in views.values())
        limits.require(self._buffer_steps, limits.HISTORY_STEPS, "the number of earlier steps that a model reads")

        # The value of each column's leaves before an episode starts.
        self._blank: dict[str, Arrays] = {
            OBS: _zeros(obs_space, "obs"),
            ACTIONS: _zeros(action_space, "action"),
            REWARDS: {"reward": np.zeros((), np.float32)},
        }
        self.states = [name for name in views if name.startswith("state_in_")]
        for name in self.states:
            column = views[name].column
            self._blank[column] = {_state_leaf(column): self._first_state(column, states, declared.get(column))}
        usable = {name for name, one in declared.items() if one.used_for_compute_actions}
        self._views = {name: view for name, view in views.items() if name in usable and self._is_known(view)}
        self._refused = {*_UNKNOWN, *views}
        del self._views[OBS]

    def _view(self, name: str, requirement: ViewRequirement, settings: Settings) -> View:
        shifts = tuple(map(int, requirement.shift_arr))
        # With connectors, a window of one step loses its time axis. RLlib's attention needs it all the same.
        keeps_axis = not self._connectors or (settings["model"].get("use_attention") and name.startswith("state_in_"))
        is_window = len(shifts) > 1 or (keeps_axis and isinstance(requirement.shift, str))
        return View(requirement.data_col or name, shifts, bool(is_window))

    def _first_state(self, column: str, states: list[np.ndarray], declared: ViewRequirement | None) -> np.ndarray:
        index = int(column.removeprefix(_STATE))
        has_space = declared is not None and isinstance(declared.space, Space)
        if index < len(states) and (self._connectors or not has_space):
            return states[index]
        assert declared
        return np.zeros(declared.space.shape, np.float32)

    def _is_known(self, view: View) -> bool:
        newest = 0 if view.column == OBS else -1
        return view.column in self._blank and max(view.shifts) <= newest

    def keep(self, read: Collection[str]) -> None:
        """Drop the views that the model does not read, so that nobody is asked for their columns."""
        self._kept |= set(read)
        self._views = {name: view for name, view in self._views.items() if name in read or name in self.states}

    def reads(self, column: str) -> bool:
        return any(view.column == column for view in self._views.values())

    def _ages(self, view: View) -> list[int]:
        """For each shift, how far its value lies behind the newest one that is known when the policy acts."""
        if view.column == OBS:
            return [-shift for shift in view.shifts]
        # With connectors RLlib indexes the default views' buffers as if they held this step too. So it reads one step
        # further back, and past the buffer's start it wraps round to the newest value.
        if self._connectors and f"prev_{view.column}" in self._kept:
            return [-shift % self._buffer_steps for shift in view.shifts]
        return [-shift - 1 for shift in view.shifts]

    def _depth(self, column: str) -> int:
        """How many of a column's values are carried to the next step. The newest comes as an input, but for state."""
        oldest = max(max(self._ages(view)) for view in self._views.values() if view.column == column)
        return oldest + column.startswith(_STATE)

    def _columns(self) -> list[str]:
        return sorted({view.column for view in self._views.values()})

    def initial_state(self) -> Arrays:
        state: Arrays = {}
        for column in self._columns():
            if depth := self._depth(column):
                state |= {f"module.{leaf}": np.stack([x] * depth) for leaf, x in self._blank[column].items()}
        if self.reads(OBS):
            state["module.started"] = np.zeros((), np.float32)
        return state

    def blank(self, column: str, rows: int) -> TensorsByName:
        return {leaf: torch.tensor(np.stack([x] * rows)) for leaf, x in self._blank[column].items()}

    def model_input(
        self, newest: dict[str, TensorsByName], memory: Memory, present: Callable[[str, TensorsByName], Any]
    ) -> ModelInput:
        """The views, from each column's newest leaves. `present` joins a column's leaves as the model takes them."""
        values = {OBS: present(OBS, newest[OBS]), "is_training": False}
        histories = {column: self._history(column, newest.get(column), memory) for column in self._columns()}
        for name, view in self._views.items():
            history = histories[view.column]
            steps = self._depth(view.column) + (view.column in newest)
            places = [steps - 1 - age for age in self._ages(view)]
            if view.has_time_axis:
                window = {leaf: _pick(x, places).flatten(0, 1) for leaf, x in history.items()}
                values[name] = _with_time_axis(present(view.column, window), len(places))
            else:
                values[name] = present(view.column, {leaf: x[:, places[0]] for leaf, x in history.items()})
        return ModelInput(values, self._refused, set())

    def _history(self, column: str, newest: TensorsByName | None, memory: Memory) -> TensorsByName:
        """Each leaf as (rows, steps, ...), the oldest step first."""
        if newest is None:
            return {leaf: memory.state[f"module.{leaf}"] for leaf in self._blank[column]}
        history = {leaf: x.unsqueeze(1) for leaf, x in newest.items()}
        if column == OBS:
            memory.next_state["module.started"] = torch.ones_like(memory.state["module.started"])
        if not self._depth(column):
            return history
        for leaf, x in history.items():
            earlier = memory.state[f"module.{leaf}"].to(x.dtype)
            if column == OBS:  # RLlib repeats the first observation, where other columns have zeros.
                earlier = torch.where(per_row(memory.state["module.started"], earlier) > 0, earlier, x)
            history[leaf] = torch.cat([earlier, x], 1)
            memory.next_state[f"module.{leaf}"] = history[leaf][:, 1:]
        return history

    def remember(self, state_out: list[torch.Tensor], memory: Memory) -> None:
        for name in self.states:
            column = self._views[name].column
            key = f"module.{_state_leaf(column)}"
            earlier, shape = memory.state[key], self._blank[column][_state_leaf(column)].shape
            newest = state_out[int(column.removeprefix(_STATE))].reshape(-1, 1, *shape)
            memory.next_state[key] = torch.cat([earlier, newest.to(earlier.dtype)], 1)[:, 1:]


def _state_leaf(column: str) -> str:
    """Users of an export pair outputs with inputs by replacing "state_out", so that must not appear twice."""
    return f"memory_{column.removeprefix(_STATE)}"


def _pick(history: torch.Tensor, places: list[int]) -> torch.Tensor:
    if places == list(range(places[0], places[-1] + 1)):
        return history[:, places[0] : places[-1] + 1]
    return torch.stack([history[:, place] for place in places], 1)


def _with_time_axis(value: Any, steps: int) -> Any:
    return tree.map_structure(lambda x: x.reshape(-1, steps, *x.shape[1:]), value)


def _as_array(state: Any) -> np.ndarray:
    array = state.detach().cpu().numpy() if isinstance(state, torch.Tensor) else np.asarray(state)
    return array.astype(np.float32) if array.dtype.kind == "f" else array


def _zeros(space: Space, name: str) -> Arrays:
    return {leaf.name: _as_array(np.zeros(leaf.space.shape, leaf.space.dtype)) for leaf in leaves(space, name)}
