"""Frozen, batched forms of RLlib's observation connectors.

A file here adds a connector by defining a `Step` whose `rllib_names` hold RLlib's class name for it.
"""

from __future__ import annotations

import torch
from gymnasium.spaces import Space

from rl_preproc.checkpoints.description import Description, Part
from rl_preproc.graph.discovery import class_for
from rl_preproc.graph.parts import Component, Memory, TensorsByName


class Step(Component):
    """Turns the leaves of `space` into the leaves of `output_space`; both are named "obs..."."""

    # RLlib's later connectors never see what such a step makes, as it bypasses the episode.
    must_be_last = False
    # Whether digits beyond float32 in the input can matter to the output.
    wants_float64 = False

    def __init__(self, part: Part, space: Space, policy: Description) -> None:
        super().__init__()
        self.space = self.output_space = space
        self.key = f"step{policy.observation_steps.index(part)}"

    def attach(self, module: torch.nn.Module) -> None:
        """Learn of the RLModule that the step feeds."""

    def forward(self, obs: TensorsByName, memory: Memory) -> TensorsByName:
        raise NotImplementedError

    def remember(self, obs: TensorsByName, memory: Memory, space: Space) -> None:
        """See the observation as RLlib's episode would hold it once all steps have run."""


def build_steps(policy: Description) -> list[Step]:
    steps: list[Step] = []
    space = policy.observation_space
    for part in policy.observation_steps:
        cls = class_for(part, __name__, "connector")
        steps.append(cls(part, space, policy))
        space = steps[-1].output_space
    return steps
