from __future__ import annotations

import numpy as np
import torch
from gymnasium.spaces import Space

from rl_preproc.checkpoints.description import MEAN_STD_FILTER, Description, Part
from rl_preproc.errors import CheckpointError
from rl_preproc.graph.parts import Memory, TensorsByName, torch_dtype
from rl_preproc.graph.steps import Step
from rl_preproc.spaces import categories, leaves


class MeanStd(Step):
    """Standardises every leaf that is not discrete, with the saved statistics."""

    rllib_names = (MEAN_STD_FILTER,)
    wants_float64 = True

    def __init__(self, part: Part, space: Space, policy: Description) -> None:
        super().__init__(part, space, policy)
        settings = part.settings
        self.scalers = torch.nn.ModuleList()
        self.scaled = []
        for leaf, mean, var in zip(leaves(space, "obs"), settings["mean"], settings["var"], strict=True):
            if categories(leaf.space):
                continue
            if mean.shape != leaf.space.shape or not np.isfinite(mean + var).all():
                raise CheckpointError(
                    f"the MeanStdFilter holds statistics of shape {mean.shape}, but {leaf.name} needs finite "
                    f"ones of shape {leaf.space.shape}. Use another checkpoint of this run."
                )
            std = np.sqrt(np.maximum(var, 0).astype(np.float32)) + np.float32(settings.get("epsilon", 1e-6))
            scale = 1 / std if settings["destd"] else np.ones_like(std)
            self.scalers.append(_Scaler(mean * settings["demean"], scale, settings["clip"], leaf.space.dtype))
            self.scaled.append(leaf.name)

    def forward(self, obs: TensorsByName, memory: Memory) -> TensorsByName:
        return obs | {name: scaler(obs[name]) for name, scaler in zip(self.scaled, self.scalers)}


class _Scaler(torch.nn.Module):
    def __init__(self, mean: np.ndarray, scale: np.ndarray, clip: float | None, dtype: np.dtype) -> None:
        super().__init__()
        self.clip, self.dtype = clip, torch_dtype(dtype)
        self.mean = torch.nn.Buffer(torch.tensor(mean, dtype=torch.float64))
        self.scale = torch.nn.Buffer(torch.tensor(scale))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        # Only the subtraction needs float64: it is what keeps a small spread around a large mean.
        x = x.double() - self.mean
        x = (x.float() if self.dtype.is_floating_point else x) * self.scale
        if self.clip:
            x = x.clamp(-self.clip, self.clip)
        # RLlib casts back to the observation's type, which rounds float16 and truncates integers.
        if self.dtype == torch.float16:
            return x.half().float()
        return x if self.dtype.is_floating_point else x.long().to(self.dtype)
