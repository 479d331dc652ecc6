from __future__ import annotations

from collections.abc import Collection

import torch
from ray.rllib.algorithms.iql.torch.default_iql_torch_rl_module import DefaultIQLTorchRLModule

from rl_preproc.checkpoints.description import Description
from rl_preproc.graph.networks.sac import SAC
from rl_preproc.graph.parts import Memory, TensorsByName


class IQL(SAC):
    """SAC's networks, and a value function."""

    rllib_names = ("DefaultIQLTorchRLModule",)
    module_class = DefaultIQLTorchRLModule

    def __init__(self, policy: Description) -> None:
        super().__init__(policy)
        if "q_values" in self.offers:
            self.offers.add("value")

    def forward(self, obs: torch.Tensor, memory: Memory, wanted: Collection[str]) -> TensorsByName:
        value = {"value": self.module.compute_values({"obs": obs.float()})} if "value" in wanted else {}
        return super().forward(obs, memory, wanted) | value
