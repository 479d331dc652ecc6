"""The configs of Ray 0.8 to 2.0: their defaults, and their settings by today's names."""

from __future__ import annotations

import re
from collections.abc import Mapping

from rl_preproc.checkpoints import limits
from rl_preproc.checkpoints.description import Settings
from rl_preproc.errors import UnsupportedError

Release = tuple[int, ...]

NORMALIZES_ACTIONS = (1, 5)  # From here on by default, and in the sampler instead of an env wrapper.
ONE_HOT_PREVIOUS_ACTION = (1, 1)
ONE_HOT_MULTI_DISCRETE = (1, 2)
ATARI_RAM_AS_FLOATS = (1, 3)
FILTER_KEEPS_TYPE = (1, 9)  # Its epsilon changed at the same time.
SAC_AND_DDPG_MODELS = (0, 8, 5)
LINEAR_VISION_VALUE = (1, 0)
PG_WITHOUT_PREPROCESSOR = (1, 10)
TORCH_ATOMS = (1, 5)
TORCH_VISION = (0, 8, 7)
TF2_LSTM = (0, 8, 7)
SAC_SUB_MODELS = (1, 3)  # Its actor and critics became models of the catalog.
SAC_INHERITS_MODEL = (2, 4)

_DEPRECATED = -1  # RLlib's value for a setting that has moved.
MODEL = {
    "fcnet_hiddens": [256, 256],
    "fcnet_activation": "tanh",
    "conv_filters": None,
    "conv_activation": "relu",
    "post_fcnet_hiddens": [],
    "post_fcnet_activation": "relu",
    "free_log_std": False,
    "no_final_linear": False,
    "use_lstm": False,
    "lstm_cell_size": 256,
}
_SAC_MODEL = {**MODEL, "fcnet_activation": "relu", "post_fcnet_activation": None}
_DEFAULTS: dict[str, Settings] = {
    "DQN": {"hiddens": [256], "dueling": True, "num_atoms": 1, "noisy": False, "v_min": -10.0, "v_max": 10.0},
    "SAC": {"normalize_actions": True},
    "CQL": {"normalize_actions": True},
    "DDPG": {
        "use_state_preprocessor": False,
        "actor_hiddens": [400, 300],
        "actor_hidden_activation": "relu",
        "critic_hiddens": [400, 300],
        "critic_hidden_activation": "relu",
    },
}


def release_of(version: str | None) -> Release | None:
    """None for the nightly builds, which kept one number through many releases."""
    if not version or version in ("2.0.0.dev0", "3.0.0.dev0"):
        return None
    return tuple(int(number) for number in re.findall(r"\d{1,4}", version)[:3]) or None


def merged(base: Mapping[str, object], changes: Mapping[str, object], depth: int = 0) -> Settings:
    # RLlib's own settings lie at most two levels down, so deeper ones are replaced whole.
    result = dict(base)
    limits.require(len(changes), limits.SETTING_VALUES, "the number of settings")
    for key, value in changes.items():
        old = result.get(key)
        if depth < 2 and isinstance(old, Mapping) and isinstance(value, Mapping):
            value = merged(old, value, depth + 1)
        result[key] = value
    return result


def with_defaults(saved: Settings, algorithm: str | None, release: Release) -> Settings:
    """Every setting that shapes the policy, as that release would have filled it in."""
    normalizes = release >= NORMALIZES_ACTIONS
    common = {"normalize_actions": normalizes, "clip_actions": not normalizes, "gamma": 0.99, "model": MODEL}
    if algorithm == "PG" and release >= PG_WITHOUT_PREPROCESSOR:
        common["_disable_preprocessor_api"] = True
    config = merged(common | _DEFAULTS.get(algorithm or "", {}), saved)
    if config.get("parameter_noise") is True:
        raise UnsupportedError("parameter_noise=True is not supported in a checkpoint from Ray 0.8.")
    config["observation_fn"] = (config.get("multiagent") or {}).get("observation_fn")
    config["model"] = _model(config, algorithm)
    if algorithm in ("SAC", "CQL"):
        actor = config.get("policy_model_config") or config.get("policy_model") or {}
        config["policy_model_config"] = merged(_SAC_MODEL, actor)
    return config


def _model(config: Settings, algorithm: str | None) -> Settings:
    model = dict(config["model"])
    both = model.pop("lstm_use_prev_action_reward", None) is True
    for key in ("lstm_use_prev_action", "lstm_use_prev_reward"):
        model[key] = both or bool(model.get(key))
    if config.get("vf_share_layers", _DEPRECATED) != _DEPRECATED:  # PPO's own setting overrode the model's.
        model["vf_share_layers"] = config["vf_share_layers"]
    model.setdefault("vf_share_layers", algorithm != "PPO")
    if isinstance(options := model.pop("custom_options", None), dict) and options:
        model["custom_model_config"] = options
    frames = model.pop("num_framestacks", "auto")
    if isinstance(frames, int) and frames > 1:
        raise UnsupportedError(f"num_framestacks={frames} is not supported; frames that the env stacks are.")
    if config.get("_disable_preprocessor_api"):
        model["_disable_preprocessor_api"] = True
    return model
