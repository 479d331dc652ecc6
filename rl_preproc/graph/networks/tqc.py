from __future__ import annotations

from collections.abc import Collection

import torch

from rl_preproc.checkpoints.description import Description
from rl_preproc.errors import UnsupportedError
from rl_preproc.graph.distributions import Distribution, SquashedGaussian
from rl_preproc.graph.networks import load_weights
from rl_preproc.graph.networks.rl_module import RLModuleNetwork
from rl_preproc.graph.parts import Memory, TensorsByName


class TQC(RLModuleNetwork):
    """SAC's actor, with critics that give quantiles."""

    rllib_names = ("DefaultTQCTorchRLModule",)

    def __init__(self, policy: Description) -> None:
        super().__init__(policy)
        try:
            from ray.rllib.algorithms.tqc.torch.default_tqc_torch_rl_module import DefaultTQCTorchRLModule
        except ImportError as error:
            raise UnsupportedError("the installed Ray has no TQC. Upgrade Ray.") from error
        self.build(DefaultTQCTorchRLModule, policy)
        load_weights(self.module, policy.weights, unused=("target_",))
        self.distribution = Distribution(policy.action_space, SquashedGaussian)
        self.offers = {"dist_inputs", "embedding"}
        if not self.module.inference_only:
            self.offers |= {"q_values", "q_logged"}

    def forward(self, obs: torch.Tensor, memory: Memory, wanted: Collection[str]) -> TensorsByName:
        embedding = self.encode(self.module.pi_encoder, obs, memory)
        result = {"embedding": embedding, "dist_inputs": self.module.pi(embedding)}
        if "q_values" in wanted:
            action = self.distribution.greedy(result["dist_inputs"])["action"].clamp(-1, 1)
            result["q_values"] = self.q_of(obs, action)[:, None]
        return result

    def q_of(self, obs: torch.Tensor, action: torch.Tensor) -> torch.Tensor:
        return self.module.compute_q_values({"obs": obs.float(), "actions": action})
