"""The whole policy as one torch module, from raw observation to env action, for one step of many rows.

It is the reference that compiled graphs are checked against, and it runs what cannot be compiled.
Its inputs and outputs are flat dicts of arrays, named as in `names.py`.
"""

from __future__ import annotations

import copy
from collections.abc import Collection

import numpy as np
import torch
from gymnasium.spaces import Discrete

from rl_preproc.checkpoints.description import Description
from rl_preproc.errors import CheckpointError, UnsupportedError
from rl_preproc.graph import names
from rl_preproc.graph.actions import ActionSteps, with_sent_actions
from rl_preproc.graph.networks import build_network
from rl_preproc.graph.parts import Component, Memory, TensorsByName
from rl_preproc.graph.steps import build_steps
from rl_preproc.spaces import Arrays, examples, format_space, leaves, nest


class Graph(torch.nn.Module):
    along_time = False

    def __init__(self, policy: Description) -> None:
        super().__init__()
        self.policy = policy = with_sent_actions(policy)
        self.steps = build_steps(policy)
        self.processed_space = self.steps[-1].output_space if self.steps else policy.observation_space
        # Users' modules often swap their space for a part of it, so theirs proves nothing.
        if not policy.network.code and format_space(self.processed_space) != format_space(policy.network_space):
            raise CheckpointError(
                f"the saved connectors make {format_space(self.processed_space)}, but module {policy.module_id!r} "
                f"takes {format_space(policy.network_space)}. Check that the agent belongs to this module."
            )
        self.network = build_network(policy)
        self.actions = ActionSteps(policy, self.network.module)
        for step in self.steps:
            step.attach(self.network.module)
        for part, step in zip(policy.observation_steps, self.steps[:-1]):
            if step.must_be_last:
                raise UnsupportedError(f"connectors after {part.name} are not supported.")
        self.components: list[Component] = [*self.steps, self.network]
        self.observation_steps = torch.nn.ModuleList(self.steps)  # So that their statistics move with the graph.
        self.needs_prev_action = any(part.needs_prev_action for part in self.components)
        self.needs_prev_reward = any(part.needs_prev_reward for part in self.components)
        self.initial_state = self._initial_state()
        self.eval()
        self.compute(self.example(2, ()), ())
        if self.network.may_mix_rows:
            self._require_independent_rows()

    def _require_independent_rows(self) -> None:
        """Batches are cut anywhere, so a row's answer must not depend on its neighbours or on earlier calls."""
        feed = self.example(5, ())
        if any(x.dtype == object for x in feed.values()):  # A connector's episodes can be stepped only once.
            return
        outputs: list[str] = [name for name in ("dist_inputs", "value") if name in self.offers] or ["action"]
        together = self.compute(feed, outputs)
        apart = self.compute({name: x[3:] for name, x in feed.items()}, outputs)
        for name, x in apart.items():
            if not np.allclose(x, together[name][3:], 1e-3, 1e-4, equal_nan=True):
                raise UnsupportedError(
                    f"{self.policy.user_code[-1].label} gives a row another {name} beside other rows or in a later "
                    "call, which is not supported: each row is computed alone. Expected no batch statistics, no "
                    "randomness, and no memory outside its state."
                )

    def needs_noise(self, outputs: Collection[str]) -> bool:
        return "sampled_action" in outputs or self.network.acts_at_random

    @property
    def offers(self) -> list[str]:
        offered = {"action", "processed_obs", *self.network.offers}
        if self.network.distribution:
            offered |= self.network.distribution.offers
        if "q_values" in offered and isinstance(self.policy.action_space, Discrete):
            offered.add("q_logged")
        if not self.actions.can_be_undone:
            offered -= set(names.SCORE_LOGGED_ACTION)
        return [name for name in names.OUTPUTS if name in offered]

    def for_one_episode(self) -> Graph | None:
        """The same graph with successive steps as its rows, if all that has state can take them at once."""
        stateful = [part for part in self.components if part.initial_state()]
        # RLlib acts a step at a time, so that is all that users' code is known to get right.
        if self.policy.user_code or not stateful or not all(part.runs_along_time for part in stateful):
            return None
        graph = copy.copy(self)
        graph.along_time = True
        return graph

    def _initial_state(self) -> Arrays:
        state: Arrays = {}
        for component in self.components:
            state |= component.initial_state()
        if self.needs_prev_action or self.needs_prev_reward:
            state["started"] = np.zeros((), np.float32)
        if self.needs_prev_action:
            for leaf in leaves(self.policy.action_space, "action"):
                state[f"prev_{leaf.name}"] = state[f"raw_{leaf.name}"] = np.zeros(leaf.space.shape, leaf.space.dtype)
        return state

    def example(self, rows: int, outputs: Collection[str], precise: bool = False) -> Arrays:
        """Random rows of every input. `precise` widens floats where the first step can use their digits."""
        rng = np.random.default_rng(rows)
        feed = examples(self.policy.observation_space, "obs", rows, rng)
        if precise and self.steps and self.steps[0].wants_float64:
            feed = {name: x.astype(np.float64) if x.dtype.kind == "f" else x for name, x in feed.items()}
        for key, value in self.initial_state.items():
            state = np.stack([value] * (1 if self.along_time else rows))
            if state.dtype in (np.float32, np.float64):
                state = state + rng.random(state.shape, state.dtype)
            feed[names.STATE_IN + key] = state
        if self.needs_prev_reward:
            feed[names.PREV_REWARD] = rng.random(rows, np.float32)
        if names.scoring(outputs):
            feed |= examples(self.policy.action_space, names.LOGGED_ACTION, rows, rng)
        if self.needs_noise(outputs):
            feed[names.NOISE] = rng.uniform(0.01, 0.99, (rows, self.network.distribution.width)).astype(np.float32)
        return feed

    def compute(self, feed: Arrays, outputs: Collection[str]) -> Arrays:
        """`forward` on NumPy arrays, on the CPU."""
        with torch.no_grad():
            result = self({name: x if x.dtype == object else torch.tensor(x) for name, x in feed.items()}, outputs)
        return {name: np.asarray(value) for name, value in result.items()}

    def forward(self, feed: TensorsByName, outputs: Collection[str]) -> TensorsByName:
        memory = self._recall(feed)
        obs = self._observe(feed, memory)
        seen = nest(self.processed_space, "obs", obs)
        picks_q = "q_logged" in outputs and isinstance(self.policy.action_space, Discrete)
        found = self.network(seen, memory, [*outputs, "q_values"] if picks_q else outputs)
        inputs, distribution = found.get("dist_inputs"), self.network.distribution
        if self.network.acts_at_random:
            chosen = distribution.sample(inputs, feed[names.NOISE])
        else:
            chosen = distribution.greedy(inputs) if distribution else found
        raw = self.actions.finish(chosen, inputs)
        action = self.actions.to_env(raw)
        if self.needs_prev_action:
            memory.next_state |= _renamed(action, "action", "prev_action") | _renamed(raw, "action", "raw_action")

        logged = _renamed(feed, names.LOGGED_ACTION, "action")
        result: TensorsByName = {}
        for name in outputs:
            if name == "action":
                result |= action
            elif name == "sampled_action":
                drawn = self.actions.finish(distribution.sample(inputs, feed[names.NOISE]), inputs)
                result |= _renamed(self.actions.to_env(drawn), "action", name)
            elif name == names.FINITE:
                # The largest of several NaNs is still an action, so the scores behind an action are checked too.
                scores = found.get("q_values") if inputs is None else inputs
                chooses = "action" in outputs or "sampled_action" in outputs
                behind = [scores] if chooses and scores is not None else []
                result[name] = _is_finite([*result.values(), *behind])
            elif name == "processed_obs":
                result |= _renamed({key: x.float() for key, x in obs.items()}, "obs", name)
            elif name == "logp":
                result[name] = distribution.logp(inputs, self.actions.to_raw(logged), self.actions.at_bounds(logged))
            elif name == "q_logged" and picks_q:
                result[name] = found["q_values"].gather(1, logged["action"].long()[:, None]).squeeze(1)
            elif name == "q_logged":
                result[name] = self.network.q_of(seen, self.actions.to_raw(logged)["action"].flatten(1).float())
            else:
                result[name] = found[name] if name in found else getattr(distribution, name)(inputs)
        return result | _renamed(memory.next_state, "", names.STATE_OUT)

    def _recall(self, feed: TensorsByName) -> Memory:
        memory = Memory(_renamed(feed, names.STATE_IN, ""), along_time=self.along_time)
        if "started" in memory.state:
            memory.started = memory.state["started"]
            memory.next_state["started"] = torch.ones_like(memory.started)
        if self.needs_prev_reward:
            memory.prev_reward = feed[names.PREV_REWARD] * memory.started
        if self.needs_prev_action:
            logged = _renamed(memory.state, "prev_action", "action")
            own = _renamed(memory.state, "raw_action", "action")
            memory.prev_action = self.actions.previous(logged, own, memory.started)
        return memory

    def _observe(self, feed: TensorsByName, memory: Memory) -> TensorsByName:
        obs = stored = _renamed(feed, "obs", "obs")
        space = self.policy.observation_space
        for step in self.steps:
            obs = step(obs, memory)
            if not step.must_be_last:
                stored, space = obs, step.output_space
        for step in self.steps:
            step.remember(stored, memory, space)
        return obs


def _is_finite(tensors: list[torch.Tensor]) -> torch.Tensor:
    """Whether each row is free of NaN and of positive infinity. A masked logit may be negative infinity."""
    floats = [x for x in tensors if x.is_floating_point()] or [tensors[0].float()]
    sums = [x.flatten(1).sum(1) if x.dim() > 1 else x for x in floats]
    return sum(sums[1:], sums[0]) < torch.inf


def _renamed(values: TensorsByName, old: str, new: str) -> TensorsByName:
    """The entries whose names start with `old`, starting with `new` instead."""
    return {new + name[len(old) :]: value for name, value in values.items() if name.startswith(old)}
