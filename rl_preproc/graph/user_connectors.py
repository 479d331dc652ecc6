"""Run a user's own ConnectorV2 on a batch, by giving it one RLlib episode for each row."""

from __future__ import annotations

import inspect
from typing import Any, NoReturn

import numpy as np
import torch
import tree
from gymnasium.spaces import Dict, Space
from ray.rllib.env.single_agent_episode import SingleAgentEpisode

from rl_preproc.checkpoints.description import AgentID, Description, Part
from rl_preproc.errors import UnsupportedError
from rl_preproc.graph.parts import TensorsByName
from rl_preproc.spaces import leaves, nest, pick


class NeedsHistory(UnsupportedError):
    """A connector asked its episode for something that it was not given."""


class OneStepEpisode(SingleAgentEpisode):
    """An episode that knows only its newest observation, and says so when asked for more."""

    def __init__(self, row: int, agent_id: AgentID | None, obs: object) -> None:
        self.id_, self.agent_id, self.newest = str(row), agent_id, obs
        self.module_id = None
        self.multi_agent_episode_id = None if agent_id is None else self.id_

    observation_space = None  # Connectors assign to it.

    def __getattr__(self, name: str) -> NoReturn:
        raise NeedsHistory(f"a connector reads `{name}` from its episode, which is not available here.")

    def get_observations(self, indices: object = None, **kwargs: object) -> object:
        return self.newest if indices == -1 else self.observations

    def set_observations(self, *, new_data: object, at_indices: object = None, **kwargs: object) -> None:
        self.newest = new_data if at_indices == -1 else self.observations


class UserConnector:
    def __init__(self, part: Part, space: Space, policy: Description) -> None:
        assert part.code
        self.label = part.name
        self.agent_id = policy.agent_id if part.settings["by_agent"] else None
        if any(base.__name__ == "MultiAgentObservationPreprocessor" for base in part.code.cls.__mro__):
            raise UnsupportedError(f"{self.label} reads all agents at once, which is not supported.")
        # RLlib saves only the arguments of the __init__ that calls ConnectorV2's, and none of an inherited one.
        taken = list(inspect.signature(part.code.cls).parameters.values())[len(part.code.args) :]
        named = [one.name for one in taken if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)]
        if lost := [name for name in named if name not in part.code.kwargs and not name.startswith("input_")]:
            raise UnsupportedError(
                f"RLlib did not save the argument {lost[0]!r} of {self.label}. Pass, through `classes`, a subclass "
                "whose __init__(self, **kwargs) sets it as in training."
            )
        self.connector = part.code.cls(*part.code.args, **part.code.kwargs)
        self.connector.input_action_space = self._wrap(policy.action_space)
        self.connector.input_observation_space = self._wrap(space)
        if part.code.state:
            self.connector.set_state(part.code.state)
        output = self.connector.observation_space
        self.output_space = output if self.agent_id is None else output[self.agent_id]
        self.module: torch.nn.Module | None = None

    def _wrap(self, space: Space) -> Space:
        return space if self.agent_id is None else Dict({self.agent_id: space})  # type: ignore[dict-item]

    def __call__(self, episodes: list[SingleAgentEpisode], columns: dict[str, list[object]]) -> dict[str, list[object]]:
        """Apply the connector. `columns` and the result hold one item for each episode."""
        batch: dict[str, Any] = {}
        for column, items in columns.items():
            for episode, item in zip(episodes, items):
                self.connector.add_batch_item(batch, column, item, episode)
        batch = self.connector(rl_module=self.module, batch=batch, episodes=episodes, explore=False, shared_data={})
        found = {
            column: [held[-1] for held in items.values()] if isinstance(items, dict) else items
            for column, items in batch.items()
        }
        if any(len(items) != len(episodes) for items in found.values()):
            raise UnsupportedError(f"{self.label} does not write one batch item for each episode.")
        return found


def to_rows(space: Space, name: str, values: TensorsByName) -> list[object]:
    """Each row as a nested NumPy value of its own, which the connector may change in place."""
    arrays = {leaf.name: values[leaf.name].cpu().numpy().copy() for leaf in leaves(space, name)}
    return [nest(space, name, dict(zip(arrays, row))) for row in zip(*arrays.values())]


def from_rows(space: Space, name: str, items: list[object], device: torch.device) -> TensorsByName:
    return {leaf.name: stack([pick(item, leaf.path) for item in items], device) for leaf in leaves(space, name)}


def stack(items: list[object], device: torch.device) -> Any:
    def join(*values: Any) -> torch.Tensor:
        tensor = torch.from_numpy(np.stack(values)).to(device)
        return tensor.float() if tensor.is_floating_point() else tensor

    return tree.map_structure(join, *items) if tree.is_nested(items[0]) else join(*items)
