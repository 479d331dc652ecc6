from __future__ import annotations

from collections.abc import Collection

import torch
from ray.rllib.algorithms.ppo.torch.default_ppo_torch_rl_module import DefaultPPOTorchRLModule

from rl_preproc.checkpoints.description import Description
from rl_preproc.graph.distributions import Distribution
from rl_preproc.graph.networks import load_weights
from rl_preproc.graph.networks.rl_module import RLModuleNetwork, apply_head
from rl_preproc.graph.parts import Memory, TensorsByName


class ActorCritic(RLModuleNetwork):
    """PPO, APPO, IMPALA and MARWIL, which act through the same module."""

    rllib_names = tuple(
        f"{default}{algorithm}TorchRLModule"
        for default in ("Default", "")
        for algorithm in ("PPO", "APPO", "IMPALA", "MARWIL")
    )

    def __init__(self, policy: Description) -> None:
        super().__init__(policy)
        self.build(DefaultPPOTorchRLModule, policy)
        # An env runner's copy of the module may hold a critic, but never receives its trained weights.
        acting_only = policy.network.settings["inference_only"]
        critic = ("vf.", "encoder.critic_encoder.") if acting_only else ()
        load_weights(self.module, policy.weights, unused=("_old_", "old_", *critic))
        self.distribution = Distribution(policy.action_space)
        self.offers = {"dist_inputs", "embedding"}
        if not acting_only:
            self.offers.add("value")

    def forward(self, obs: torch.Tensor, memory: Memory, wanted: Collection[str]) -> TensorsByName:
        encoder = self.module.encoder
        if shared := hasattr(encoder, "encoder"):
            embedding = self.encode(encoder.encoder, obs, memory)
        else:
            embedding = self.encode(encoder.actor_encoder, obs, memory, ("actor",))
        result = {"embedding": embedding, "dist_inputs": apply_head(self.module.pi, embedding)}
        if "value" in wanted:
            features = embedding if shared else self.encode(encoder.critic_encoder, obs, memory, ("critic",))
            result["value"] = self.module.vf(features).squeeze(1)
        return result
