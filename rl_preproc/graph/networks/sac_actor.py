from __future__ import annotations

from collections.abc import Collection

import torch
from ray.rllib.models.catalog import MODEL_DEFAULTS, ModelCatalog

from rl_preproc.checkpoints.description import SAC_ACTOR
from rl_preproc.errors import UnsupportedError
from rl_preproc.graph.distributions import Distribution, Gaussian, OldSquashedGaussian
from rl_preproc.graph.networks.model_v2 import OldStackNetwork
from rl_preproc.graph.parts import Memory, TensorsByName


class SACActor(OldStackNetwork):
    """SAC from TensorFlow or from an early Ray. Its critics changed with most releases, and no output needs them."""

    rllib_names = (SAC_ACTOR,)

    def build(self) -> torch.nn.Module:
        config = {**MODEL_DEFAULTS, **self.settings["policy_model_config"]}
        if self.settings.get("_use_beta_distribution") or self.config["use_lstm"] or config["use_lstm"]:
            raise UnsupportedError("old-stack SAC is not supported with _use_beta_distribution or use_lstm.")
        box = OldSquashedGaussian if self.settings["normalize_actions"] else Gaussian
        self.distribution = Distribution(self.action_space, box)
        self.offers = {"dist_inputs"}
        model = torch.nn.Module()
        outputs = self.distribution.width
        model.action_model = ModelCatalog.get_model_v2(self.space, self.action_space, outputs, config, "torch")
        return model

    def forward(self, obs: torch.Tensor, memory: Memory, wanted: Collection[str]) -> TensorsByName:
        return {"dist_inputs": self.tempered(self.module.model.action_model({"obs": obs}, [], None)[0])}
