from __future__ import annotations

import numpy as np
import torch
from gymnasium.spaces import Box

from rl_preproc.checkpoints import limits
from rl_preproc.checkpoints.description import Description, Part
from rl_preproc.graph.parts import Memory, TensorsByName
from rl_preproc.graph.steps import Step
from rl_preproc.spaces import Arrays, unbounded


class FrameStacking(Step):
    """The last frames along the channel axis, oldest first, with zeros before the episode's start."""

    rllib_names = ("FrameStacking",)
    must_be_last = True

    def __init__(self, part: Part, space: Box, policy: Description) -> None:
        super().__init__(part, space, policy)
        self.frames = part.settings["num_frames"]
        limits.require(self.frames, limits.HISTORY_STEPS, "the number of stacked frames")
        self.blank = np.zeros((*space.shape[:-1], self.frames - 1), space.dtype)
        self.output_space = unbounded((*space.shape[:-1], self.frames))

    def initial_state(self) -> Arrays:
        return {self.key: self.blank} if self.frames > 1 else {}

    def forward(self, obs: TensorsByName, memory: Memory) -> TensorsByName:
        if self.frames == 1:
            return obs
        earlier = memory.state[self.key]
        stack = torch.cat([earlier, obs["obs"].to(earlier.dtype)], -1)
        memory.next_state[self.key] = stack[..., 1:]
        return {"obs": stack}
