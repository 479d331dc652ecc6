from __future__ import annotations

from typing import Any

import numpy as np
import torch
import tree
from gymnasium.spaces import Space
from ray.rllib.env.single_agent_episode import SingleAgentEpisode

from rl_preproc.checkpoints.description import Description, Part
from rl_preproc.errors import InputError, UnsupportedError
from rl_preproc.graph.discovery import USER_CODE
from rl_preproc.graph.parts import Memory, TensorsByName
from rl_preproc.graph.steps import Step
from rl_preproc.graph.user_connectors import NeedsHistory, OneStepEpisode, UserConnector, from_rows, stack, to_rows
from rl_preproc.spaces import Arrays, examples, leaves, nest

_LOGGED = ("actions", "rewards")


class _Episode(SingleAgentEpisode):
    """A whole episode that notes which of its buffers a connector reads."""

    touched: set[str] | None = None

    def __getattribute__(self, name: str) -> Any:
        if name in (*_LOGGED, "infos", "extra_model_outputs") and self.touched is not None:
            self.touched.add(name)
        return super().__getattribute__(name)


class UserStep(Step):
    """A user's env-to-module connector. A short trial run tells whether it needs the episode's past."""

    rllib_names = (USER_CODE,)

    def __init__(self, part: Part, space: Space, policy: Description) -> None:
        super().__init__(part, space, policy)
        self.user = UserConnector(part, space, policy)
        self.output_space, self.action_space = self.user.output_space, policy.action_space
        self.has_memory, self.in_batch = False, part.settings["in_batch"]
        self.reads = set(_LOGGED)

    def attach(self, module: torch.nn.Module) -> None:
        self.user.module = module
        try:
            first, _ = self._trial()
        except NeedsHistory:
            self.has_memory = True
            first, self.reads = self._trial()
            self.needs_prev_action = "actions" in self.reads
            self.needs_prev_reward = "rewards" in self.reads
        if not all(map(torch.equal, tree.flatten(first), tree.flatten(self._trial()[0]))):
            raise UnsupportedError(
                f"{self.user.label} gave two answers for one input, so results would depend on the order of "
                "rows. Pass a frozen subclass of it through `classes`."
            )

    def _trial(self) -> tuple[list[TensorsByName], set[str]]:
        rng, results, self.touched = np.random.default_rng(0), [], set[str]()
        state: TensorsByName = {key: np.stack([value] * 2) for key, value in self.initial_state().items()}
        for _ in range(4):
            obs = tree.map_structure(torch.from_numpy, examples(self.space, "obs", 2, rng))
            action = tree.map_structure(torch.from_numpy, examples(self.action_space, "action", 2, rng))
            memory = Memory(state, prev_action=action, prev_reward=torch.ones(2))
            results.append(self.forward(obs, memory))
            state = memory.next_state
        return results, self.touched

    def initial_state(self) -> Arrays:
        return {self.key: np.array(None), f"{self.key}.t": np.array(0)} if self.has_memory else {}

    def forward(self, obs: TensorsByName, memory: Memory) -> TensorsByName:
        device = next(iter(obs.values())).device
        newest = to_rows(self.space, "obs", obs)
        if self.has_memory:
            episodes = self._advance(newest, memory)
            for episode in episodes:
                episode.touched = self.touched
        else:
            episodes = [OneStepEpisode(row, self.user.agent_id, value) for row, value in enumerate(newest)]
        columns = self.user(episodes, {"obs": newest} if self.in_batch else {})
        for episode in episodes:
            episode.touched = None
        if unknown := self.touched - self.reads:
            raise UnsupportedError(f"{self.user.label} reads the episode's {unknown.pop()}, which it cannot be given.")
        self.must_be_last = "obs" in columns
        result = columns.pop("obs", None) or [episode.get_observations(-1) for episode in episodes]
        memory.extra_columns |= {name: stack(items, device) for name, items in columns.items()}
        return from_rows(self.output_space, "obs", result, device)

    def _advance(self, newest: list[object], memory: Memory) -> list[SingleAgentEpisode]:
        episodes, steps = memory.state[self.key].copy(), memory.state[f"{self.key}.t"]
        blank = {leaf.name: np.zeros(leaf.space.shape) for leaf in leaves(self.action_space, "action")}
        actions = [nest(self.action_space, "action", blank)] * len(newest)
        if memory.prev_action:
            actions = to_rows(self.action_space, "action", memory.prev_action)
        rewards = [0.0] * len(newest) if memory.prev_reward is None else memory.prev_reward.tolist()
        for row, value in enumerate(newest):
            if episodes[row] is None:
                episodes[row] = _Episode(observations=[value], agent_id=self.user.agent_id, len_lookback_buffer=0)
                episodes[row].multi_agent_episode_id = episodes[row].id_
            elif episodes[row].t + 1 == steps[row]:
                episodes[row].add_env_step(value, actions[row], rewards[row])
            else:
                raise InputError(f"with {self.user.label} a state can be used once; pass the newest one.")
        memory.next_state |= {self.key: episodes, f"{self.key}.t": steps + 1}
        return list(episodes)

    def remember(self, obs: TensorsByName, memory: Memory, space: Space) -> None:
        if self.has_memory and not self.must_be_last:
            for episode, value in zip(memory.next_state[self.key], to_rows(space, "obs", obs)):
                episode.set_observations(at_indices=-1, new_data=value)
