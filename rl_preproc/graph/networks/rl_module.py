"""What the new stack's networks share: building the RLModule, and passing its state in and out."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np
import torch
import tree

from rl_preproc.checkpoints.description import Description
from rl_preproc.graph.networks import Network
from rl_preproc.graph.parts import Memory
from rl_preproc.spaces import Arrays


class RLModuleNetwork(Network):
    runs_along_time = True

    def build(self, cls: type, policy: Description, inference_only: bool = False) -> None:
        settings = policy.network.settings
        self.module = cls(
            observation_space=policy.network_space,
            action_space=settings["action_space"],
            model_config=copy.deepcopy(settings["model"]),
            inference_only=inference_only or settings["inference_only"],
        )

    def initial_state(self) -> Arrays:
        state = tree.flatten_with_path(self.module.get_initial_state())
        return {_key(path): np.asarray(value, np.float32) for path, value in state}

    def batch(self, obs: object, memory: Memory, owner: Any, path: tuple[str, ...] = ()) -> dict[str, Any]:
        """The input for `owner`, a module or an encoder whose state lies at `path`."""
        batch = {"obs": obs, **memory.extra_columns}
        if not self.module.is_stateful():
            return batch
        state = tree.map_structure_with_path(lambda at, _: memory.state[_key(path + at)], owner.get_initial_state())
        return {**tree.map_structure(lambda x: x.unsqueeze(_new_axis(memory)), batch), "state_in": state}

    def unbatch(self, result: dict[str, Any], memory: Memory, path: tuple[str, ...] = ()) -> dict[str, Any]:
        """Move the new state to `memory`, and drop the axis that `batch` added."""
        if not self.module.is_stateful():
            return result
        memory.next_state |= {_key(path + at): x for at, x in tree.flatten_with_path(result.pop("state_out", {}))}
        return tree.map_structure(lambda x: x.squeeze(_new_axis(memory)), result)

    def encode(
        self, encoder: torch.nn.Module, obs: torch.Tensor, memory: Memory, path: tuple[str, ...] = ()
    ) -> torch.Tensor:
        return self.unbatch(encoder(self.batch(obs.float(), memory, encoder, path)), memory, path)["encoder_out"]


def _new_axis(memory: Memory) -> int:
    """A recurrent module takes (episodes, steps, ...), and the rows are one of the two."""
    return 0 if memory.along_time else 1


def _key(path: tuple[str | int, ...]) -> str:
    return ".".join(map(str, ("module", *path)))


def apply_head(head: Any, embedding: torch.Tensor) -> torch.Tensor:
    if not hasattr(head, "log_std"):
        return head(embedding)
    # RLlib's free_log_std head calls len(), which would fix the batch size in a traced graph.
    mean, limit = head.net(embedding), head.log_std_clip_param_const
    log_std = head.log_std.clamp(-limit, limit) if head.clip_log_std else head.log_std
    return torch.cat([mean, log_std.expand_as(mean)], 1)
