"""Between the network's raw action and the action that the env receives."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box, Space

from rl_preproc.checkpoints.description import CLIP_RAW_ACTION, Description
from rl_preproc.errors import UnsupportedError
from rl_preproc.graph.distributions import AtBounds
from rl_preproc.graph.parts import TensorsByName, per_row, torch_dtype
from rl_preproc.graph.user_connectors import OneStepEpisode, UserConnector, from_rows, to_rows
from rl_preproc.spaces import Leaf, leaves, map_leaves, unsquash


def with_sent_actions(policy: Description) -> Description:
    """The policy with its actions in the types that the env receives: RLlib never rounds one to float16."""

    def widened(leaf: Space) -> Space:
        if isinstance(leaf, Box) and leaf.dtype == np.float16:
            return Box(leaf.low.astype(np.float32), leaf.high.astype(np.float32))
        return leaf

    narrow = tuple(leaf.name for leaf in leaves(policy.action_space, "action") if leaf.space.dtype == np.float16)
    if not narrow:
        return policy
    return replace(policy, action_space=map_leaves(policy.action_space, widened), float16_actions=narrow)


def _starts_elsewhere(leaf: Leaf) -> bool:
    return bool(np.any(getattr(leaf.space, "start", 0)))


class ActionSteps(torch.nn.Module):
    def __init__(self, policy: Description, module: torch.nn.Module) -> None:
        super().__init__()
        self.space = policy.action_space
        parts = leaves(self.space, "action")
        self.leaf_names = [leaf.name for leaf in parts]
        self.scalers = torch.nn.ModuleList(_Scaler(leaf, policy) for leaf in parts)
        # Whether an env action tells the network's. RLlib sends a choice's index even where its space starts elsewhere.
        shifted = any(map(_starts_elsewhere, parts)) and not policy.network.is_torch_module
        self.can_be_undone = not policy.action_steps and not shifted
        self.connectors = []
        for part in policy.action_steps:
            if part.name == CLIP_RAW_ACTION:
                continue
            if not part.code:
                raise UnsupportedError(f"the module-to-env connector {part.name} is not supported in this place.")
            self.connectors.append(UserConnector(part, policy.network_space, policy))
            self.connectors[-1].module = module

    def _named_scalers(self) -> list[tuple[str, Any]]:
        return list(zip(self.leaf_names, self.scalers))

    def finish(self, raw: TensorsByName, dist_inputs: torch.Tensor | None) -> TensorsByName:
        """The raw action in its space's shapes and types, after the user's module-to-env connectors."""
        raw = {name: scaler.shaped(raw[name]) for name, scaler in self._named_scalers()}
        if not self.connectors:
            return raw
        columns = {"actions": to_rows(self.space, "action", raw)}
        if dist_inputs is not None:
            columns["action_dist_inputs"] = list(dist_inputs.cpu().numpy())
        for connector in self.connectors:
            episodes = [OneStepEpisode(row, connector.agent_id, None) for row in range(len(columns["actions"]))]
            for episode in episodes:
                del episode.newest
            columns = connector(episodes, columns)
            if "actions_for_env" in columns:
                raise UnsupportedError(f"{connector.label} writes actions_for_env, which is not supported.")
        raw = from_rows(self.space, "action", columns["actions"], raw[self.leaf_names[0]].device)
        return {name: scaler.shaped(raw[name]) for name, scaler in self._named_scalers()}

    def to_env(self, raw: TensorsByName) -> TensorsByName:
        return {name: scaler.to_env(raw[name]) for name, scaler in self._named_scalers()}

    def to_raw(self, logged: TensorsByName) -> TensorsByName:
        return {name: scaler.to_raw(logged[name]) for name, scaler in self._named_scalers()}

    def at_bounds(self, logged: TensorsByName) -> dict[str, AtBounds]:
        """For each leaf that is clipped, the values that lie on a bound. One beyond it cannot have been clipped."""
        return {
            name: AtBounds(logged[name] == scaler.low, logged[name] == scaler.high)
            for name, scaler in self._named_scalers()
            if scaler.clip
        }

    def previous(self, logged: TensorsByName, own: TensorsByName, started: torch.Tensor) -> TensorsByName:
        """The raw form of the last action, and 0 on a first step.

        Clipping loses how far beyond its bound an action lay. So where the logged action is the one that
        the policy chose, the policy's own raw action stands in, as it did in RLlib.
        """
        result = {}
        for name, scaler in self._named_scalers():
            raw = torch.where(scaler.to_env(own[name]) == logged[name], own[name], scaler.to_raw(logged[name]))
            result[name] = torch.where(per_row(started, raw) > 0, raw, torch.zeros_like(raw))
        return result

    def unsquashed(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """The bounds of each leaf that is stretched from [-1, 1]."""
        return {name: (s.space.low, s.space.high) for name, s in self._named_scalers() if s.unsquash}


class _Scaler(torch.nn.Module):
    def __init__(self, leaf: Leaf, policy: Description) -> None:
        super().__init__()
        space = leaf.space
        self.space, self.dtype = space, torch_dtype(space.dtype)
        self.unsquash = self.clip = False
        self.clips_raw = any(part.name == CLIP_RAW_ACTION for part in policy.action_steps)
        self.shifts = _starts_elsewhere(leaf) and policy.network.is_torch_module
        if self.shifts:
            self.start = torch.nn.Buffer(torch.tensor(space.start))
        if isinstance(space, Box):
            # RLlib unsquashes only float32 and float64.
            self.unsquash = bool(policy.unsquash) and space.is_bounded() and leaf.name not in policy.float16_actions
            self.clip = self.unsquash or policy.clip
            if self.unsquash and not self.dtype.is_floating_point:
                raise UnsupportedError("Box actions of integers are not supported with normalize_actions.")
            self.low = torch.nn.Buffer(torch.tensor(space.low))
            self.high = torch.nn.Buffer(torch.tensor(space.high))

    def shaped(self, raw: torch.Tensor) -> torch.Tensor:
        if raw.dim() != len(self.space.shape) + 1:
            raw = raw.reshape(-1, *self.space.shape)
        return raw.to(self.dtype)

    def to_env(self, raw: torch.Tensor) -> torch.Tensor:
        if self.shifts:
            return raw + self.start
        if self.clips_raw:
            raw = torch.minimum(torch.maximum(raw, self.low), self.high)
        if self.unsquash:
            raw = unsquash(raw, self.low, self.high)
        return torch.minimum(torch.maximum(raw, self.low), self.high) if self.clip else raw

    def to_raw(self, action: torch.Tensor) -> torch.Tensor:
        if self.shifts:
            return action - self.start
        if not self.unsquash:
            return action
        span = torch.where(self.high > self.low, self.high - self.low, torch.ones_like(self.low))
        return (action - self.low) * 2 / span - 1
