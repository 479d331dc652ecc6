"""Frozen, batched forms of RLlib's observation connectors.

A file here adds a connector by defining a `Step` whose `connector` is RLlib's class name for it.
"""

from __future__ import annotations

import importlib
import pkgutil
from typing import Any, ClassVar

from gymnasium.spaces import Space

from rl_preproc.checkpoints.description import Description, Part
from rl_preproc.errors import UnsupportedError
from rl_preproc.policy.parts import Component, Memory, Tensors


class Step(Component):
    """Turns the leaves of `space` into the leaves of `output_space`; both are named "obs..."."""

    connector: ClassVar[str] = ""
    # RLlib's later connectors never see what such a step makes, as it bypasses the episode.
    must_be_last = False
    # Whether digits beyond float32 in the input can matter to the output.
    wants_float64 = False

    def __init__(self, part: Part, space: Space, policy: Description) -> None:
        super().__init__()
        self.space = self.output_space = space
        self.key = f"step{policy.observation_steps.index(part)}"

    def attach(self, module: Any) -> None:
        """Learn of the RLModule that the step feeds."""

    def forward(self, obs: Tensors, memory: Memory) -> Tensors:
        raise NotImplementedError

    def remember(self, obs: Tensors, memory: Memory, space: Space) -> None:
        """See the observation as RLlib's episode would hold it once all steps have run."""


def build_steps(policy: Description) -> list[Step]:
    for file in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{file.name}")
    known = {cls.connector: cls for cls in Step.__subclasses__()}
    steps: list[Step] = []
    for part in policy.observation_steps:
        cls = known.get("user code" if part.code else part.name)
        if cls is None:
            raise UnsupportedError(f"the connector {part.name} is not supported.")
        steps.append(cls(part, steps[-1].output_space if steps else policy.observation_space, policy))
    return steps
