from __future__ import annotations

import re
from collections.abc import Collection

import torch
from ray.rllib.algorithms.bc.torch.default_bc_torch_rl_module import DefaultBCTorchRLModule

from rl_preproc.checkpoints.description import Description
from rl_preproc.graph.distributions import Distribution
from rl_preproc.graph.networks import load_weights
from rl_preproc.graph.networks.rl_module import RLModuleNetwork, apply_head
from rl_preproc.graph.parts import Memory, TensorsByName


class BehaviourCloning(RLModuleNetwork):
    rllib_names = ("DefaultBCTorchRLModule", "BCTorchRLModule")

    def __init__(self, policy: Description) -> None:
        super().__init__(policy)
        self.build(DefaultBCTorchRLModule, policy)
        # Earlier Ray versions called the two parts `encoder` and `pi`.
        renamed = {re.sub(r"^pi\.", "_pi_head.", re.sub(r"^encoder", "_encoder", k)): k for k in policy.weights}
        self.saved_names = renamed
        load_weights(self.module, {new: policy.weights[old] for new, old in renamed.items()})
        self.distribution = Distribution(policy.action_space)
        self.offers = {"dist_inputs", "embedding"}

    def saved_weights(self) -> dict[str, torch.Tensor]:
        return {self.saved_names.get(name, name): weight for name, weight in self.module.state_dict().items()}

    def forward(self, obs: torch.Tensor, memory: Memory, wanted: Collection[str]) -> TensorsByName:
        encoder, head = self.module.children()
        embedding = self.encode(encoder, obs, memory)
        return {"embedding": embedding, "dist_inputs": apply_head(head, embedding)}
