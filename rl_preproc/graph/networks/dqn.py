from __future__ import annotations

from collections.abc import Collection

import torch
from ray.rllib.algorithms.dqn.torch.default_dqn_torch_rl_module import DefaultDQNTorchRLModule

from rl_preproc.checkpoints.description import Description
from rl_preproc.errors import UnsupportedError
from rl_preproc.graph.networks import load_weights
from rl_preproc.graph.networks.rl_module import RLModuleNetwork
from rl_preproc.graph.parts import Memory, TensorsByName


class DQN(RLModuleNetwork):
    rllib_names = ("DefaultDQNTorchRLModule", "DQNRainbowTorchRLModule")

    def __init__(self, policy: Description) -> None:
        super().__init__(policy)
        # Ray 2.40's class had noisy layers, and centred its atoms' logits over the actions.
        self.rainbow = policy.network.name == "DQNRainbowTorchRLModule"
        if self.rainbow and policy.network.settings["model"].get("noisy"):
            raise UnsupportedError("Ray 2.40's DQN is not supported with noisy=True.")
        self.build(DefaultDQNTorchRLModule, policy)
        load_weights(self.module, policy.weights, unused=("_target_",))
        self.offers = {"q_values", "embedding"}

    def forward(self, obs: torch.Tensor, memory: Memory, wanted: Collection[str]) -> TensorsByName:
        # RLlib's own compute_q_values uses nanmean, which cannot be exported.
        module = self.module
        embedding = self.encode(module.encoder, obs, memory)
        q = module.af(embedding)
        if module.num_atoms > 1:  # Dueling terms that are equal for all atoms cancel in the softmax.
            spread = module.compute_advantage_distribution(q)
            logits = spread["logits"]
            if self.rainbow and module.uses_dueling:
                logits = logits - logits.mean(1, keepdim=True)
            q = torch.sum(spread["atoms"] * logits.softmax(-1), -1)
        elif module.uses_dueling:
            q = q - q.mean(1, keepdim=True) + module.vf(embedding)
        return {"embedding": embedding, "q_values": q, "action": q.argmax(1)}
