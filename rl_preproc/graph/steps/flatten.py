from __future__ import annotations

import numpy as np
from gymnasium.spaces import Dict, Space

from rl_preproc.checkpoints.description import Description, Part
from rl_preproc.errors import UnsupportedError
from rl_preproc.graph.parts import Memory, TensorsByName, flatten
from rl_preproc.graph.steps import Step
from rl_preproc.spaces import flat_width, format_space, leaves, unbounded


class Flatten(Step):
    """One float32 vector a row, with discrete parts one-hot."""

    rllib_names = ("FlattenObservations",)

    def __init__(self, part: Part, space: Space, policy: Description) -> None:
        super().__init__(part, space, policy)
        if (removed := part.settings.get("keys_to_remove")) and isinstance(space, Dict):
            self.space = Dict([(key, sub) for key, sub in space.spaces.items() if key not in removed])
        for leaf in leaves(self.space, "obs"):
            if np.any(getattr(leaf.space, "start", 0) > 0):
                raise UnsupportedError(f"RLlib cannot flatten {format_space(leaf.space)}, which starts above 0.")
        self.output_space = unbounded((flat_width(self.space),))

    def forward(self, obs: TensorsByName, memory: Memory) -> TensorsByName:
        return {"obs": flatten(self.space, "obs", obs)}
