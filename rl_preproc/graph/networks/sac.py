from __future__ import annotations

from collections.abc import Collection
from typing import ClassVar

import torch
from gymnasium.spaces import Box
from ray.rllib.algorithms.sac.torch.default_sac_torch_rl_module import DefaultSACTorchRLModule

from rl_preproc.checkpoints.description import Description
from rl_preproc.graph.distributions import Distribution, SquashedGaussian
from rl_preproc.graph.networks import load_weights
from rl_preproc.graph.networks.rl_module import RLModuleNetwork
from rl_preproc.graph.parts import Memory, TensorsByName


def _critic_layout(weight_names: Collection[str]) -> set[str]:
    return {name.split(".")[1] for name in weight_names if name.startswith("qf_encoder.")}


class SAC(RLModuleNetwork):
    """SAC and CQL."""

    rllib_names: ClassVar[tuple[str, ...]] = (
        "DefaultSACTorchRLModule",
        "SACTorchRLModule",
        "DefaultCQLTorchRLModule",
        "CQLTorchRLModule",
    )
    module_class: type = DefaultSACTorchRLModule

    def __init__(self, policy: Description) -> None:
        super().__init__(policy)
        self.continuous = isinstance(policy.action_space, Box)
        self.build(self.module_class, policy)
        # The critic's layout has changed between Ray versions; the installed one can rebuild only its own.
        installed_layout = _critic_layout(self.module.state_dict())
        has_critic = bool(installed_layout & _critic_layout(policy.weights))
        if installed_layout and not has_critic:
            self.build(self.module_class, policy, inference_only=True)
        load_weights(self.module, policy.weights, unused=("target_",) if has_critic else ("target_", "qf", "vf"))
        self.distribution = Distribution(policy.action_space, SquashedGaussian)
        self.offers = {"dist_inputs", "embedding"}
        if has_critic:
            self.offers |= {"q_values", "q_logged"}

    def forward(self, obs: torch.Tensor, memory: Memory, wanted: Collection[str]) -> TensorsByName:
        embedding = self.encode(self.module.pi_encoder, obs, memory)
        result = {"embedding": embedding, "dist_inputs": self.module.pi(embedding)}
        if "q_values" in wanted:
            batch = {"obs": obs.float()}
            if self.continuous:
                batch["actions"] = self.distribution.greedy(result["dist_inputs"])["action"].clamp(-1, 1)
            result["q_values"] = self.module.compute_q_values(batch, squeeze=False)
        return result

    def q_of(self, obs: torch.Tensor, action: torch.Tensor) -> torch.Tensor:
        return self.module.compute_q_values({"obs": obs.float(), "actions": action}, squeeze=False).squeeze(1)
