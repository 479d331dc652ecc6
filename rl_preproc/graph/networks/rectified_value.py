from __future__ import annotations

from collections.abc import Collection

import torch

from rl_preproc.checkpoints.description import RECTIFIED_VALUE
from rl_preproc.graph.networks.model_v2 import OldActorCritic
from rl_preproc.graph.parts import Memory, TensorsByName


class RectifiedValue(OldActorCritic):
    """An early torch vision model, whose separate value branch ended in a ReLU."""

    rllib_names = (RECTIFIED_VALUE,)

    def forward(self, obs: torch.Tensor, memory: Memory, wanted: Collection[str]) -> TensorsByName:
        result = super().forward(obs, memory, wanted)
        if "value" in result:
            result["value"] = result["value"].relu()
        return result
