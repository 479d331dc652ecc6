"""The settings of a default network, from any Ray version, in the terms of the installed one."""

from __future__ import annotations

import numpy as np
from gymnasium.spaces import Space

from rl_preproc.checkpoints import decoding
from rl_preproc.checkpoints.description import Settings
from rl_preproc.errors import UnsupportedError

_FILTERS_64_BEFORE_RAY_2_43 = [[channels, [4, 4], 2] for channels in (32, 64, 128, 256)]


def read_model_config(config: object) -> Settings:
    """The settings that shape a default network. Initialisers are dropped, since weights replace them."""
    settings = decoding.to_json_types({k: v for k, v in decoding.fields(config).items() if "initializer" not in str(k)})
    for key, value in settings.items():
        if key.endswith("activation") and isinstance(value, str) and value.startswith("<"):
            if not value.startswith("<torch.nn.modules.activation."):
                raise UnsupportedError(f"{key}={value} is not supported; torch.nn's own activations are.")
            settings[key] = value[1:-1].rpartition(".")[2]
    return settings


def read_module_config(config: object, space: Space, weights: dict[str, np.ndarray]) -> Settings:
    """An RLModule's settings. Where a default has changed since, the weights show which one was in force."""
    settings = read_model_config(config)
    channels = {len(weight) for weight in weights.values() if weight.ndim == 4}
    if not settings.get("conv_filters") and (space.shape or ())[:2] == (64, 64) and channels == {32, 64, 128, 256}:
        settings["conv_filters"] = _FILTERS_64_BEFORE_RAY_2_43
    return settings


def from_old_names(settings: Settings) -> Settings:
    """The first RLModules were configured like the old stack's models, and did not clip their log std."""
    if settings.get("_time_major"):
        raise UnsupportedError("an RLModule with _time_major=True is not supported.")
    latent = [settings["encoder_latent_dim"]] if settings.get("encoder_latent_dim") else []
    return {
        **settings,
        "fcnet_hiddens": [*settings["fcnet_hiddens"], *latent],
        "head_fcnet_hiddens": settings["post_fcnet_hiddens"],
        "head_fcnet_activation": settings["post_fcnet_activation"],
        "log_std_clip_param": 1e30,
    }
