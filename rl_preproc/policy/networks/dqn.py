from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch
from ray.rllib.algorithms.dqn.torch.default_dqn_torch_rl_module import DefaultDQNTorchRLModule

from rl_preproc.checkpoints.description import Description
from rl_preproc.policy.networks import load_weights
from rl_preproc.policy.networks.rl_module import RLModuleNetwork
from rl_preproc.policy.parts import Memory, Tensors


class DQN(RLModuleNetwork):
    names = ("DefaultDQNTorchRLModule", "DQNRainbowTorchRLModule")

    def __init__(self, policy: Description) -> None:
        super().__init__(policy)
        self.build(DefaultDQNTorchRLModule, policy)
        load_weights(self.module, policy.weights, unused=("_target_",))
        self.offers = {"q_values", "embedding"}

    def forward(self, obs: Any, memory: Memory, wanted: Collection[str]) -> Tensors:
        # RLlib's own compute_q_values uses nanmean, which cannot be exported.
        module = self.module
        embedding = self.encode(module.encoder, obs, memory)
        q = module.af(embedding)
        if module.num_atoms > 1:  # The dueling terms are equal for all atoms, so the softmax cancels them.
            spread = module.compute_advantage_distribution(q)
            q = torch.sum(spread["atoms"] * spread["probs"], -1)
        elif module.uses_dueling:
            q = q - q.mean(1, keepdim=True) + module.vf(embedding)
        return {"embedding": embedding, "q_values": q, "action": q.argmax(1)}
