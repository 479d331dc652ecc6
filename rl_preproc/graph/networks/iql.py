from __future__ import annotations

from collections.abc import Collection
from typing import Any

from ray.rllib.algorithms.iql.torch.default_iql_torch_rl_module import DefaultIQLTorchRLModule

from rl_preproc.checkpoints.description import Description
from rl_preproc.graph.networks.sac import SAC
from rl_preproc.graph.parts import Memory, Tensors


class IQL(SAC):
    """SAC's networks, and a value function."""

    names = ("DefaultIQLTorchRLModule",)
    module_class = DefaultIQLTorchRLModule

    def __init__(self, policy: Description) -> None:
        super().__init__(policy)
        self.offers |= {"value"} if "q_values" in self.offers else set()

    def forward(self, obs: Any, memory: Memory, wanted: Collection[str]) -> Tensors:
        value = {"value": self.module.compute_values({"obs": obs.float()})} if "value" in wanted else {}
        return super().forward(obs, memory, wanted) | value
