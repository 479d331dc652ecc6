from __future__ import annotations

import numpy as np
import torch
from gymnasium.spaces import Dict, Space

from rl_preproc.checkpoints import limits
from rl_preproc.checkpoints.description import Description, Part
from rl_preproc.graph.parts import Memory, TensorsByName, flatten
from rl_preproc.graph.steps import Step
from rl_preproc.spaces import Arrays, flat_width, unbounded


class PreviousActionsAndRewards(Step):
    """Puts the observation in a Dict beside the last actions and rewards, oldest first."""

    rllib_names = ("PrevActionsPrevRewards",)

    def __init__(self, part: Part, space: Space, policy: Description) -> None:
        super().__init__(part, space, policy)
        actions, rewards = part.settings["n_prev_actions"], part.settings["n_prev_rewards"]
        limits.require(max(actions, rewards), limits.HISTORY_STEPS, "the number of previous steps")
        self.action_space = policy.action_space
        self.needs_prev_action, self.needs_prev_reward = actions > 0, rewards > 0
        widths = {"prev_n_actions": actions * flat_width(self.action_space), "prev_n_rewards": rewards}
        self.widths = {name: width for name, width in widths.items() if width}
        limits.require(sum(widths.values()), limits.SPACE_VALUES, "the size of the previous actions")
        self.output_space = Dict({"_orig_obs": space, **{k: unbounded((n,)) for k, n in self.widths.items()}})

    def initial_state(self) -> Arrays:
        return {f"{self.key}.{name}": np.zeros(width, np.float32) for name, width in self.widths.items()}

    def forward(self, obs: TensorsByName, memory: Memory) -> TensorsByName:
        result = {name.replace("obs", "obs._orig_obs", 1): value for name, value in obs.items()}
        for name in self.widths:
            if name == "prev_n_actions":
                newest = flatten(self.action_space, "action", memory.prev_action) * memory.started[:, None]
            else:
                newest = memory.prev_reward[:, None]
            key = f"{self.key}.{name}"
            window = torch.cat([memory.state[key], newest], 1)[:, -self.widths[name] :]
            result[f"obs.{name}"] = memory.next_state[key] = window
        return result
