"""The network of an old-stack policy, whichever format held its config and weights."""

from __future__ import annotations

from collections.abc import Callable

from gymnasium.spaces import Space

from rl_preproc.checkpoints import audit, decoding, known_settings, limits, old_connectors
from rl_preproc.checkpoints.components import built_in
from rl_preproc.checkpoints.custom_models import MODEL_KEYS, read_custom_models
from rl_preproc.checkpoints.description import Part, Settings
from rl_preproc.checkpoints.model_configs import from_old_names, read_model_config, read_module_config
from rl_preproc.checkpoints.old_connectors import Connectors
from rl_preproc.checkpoints.trusted import Trust
from rl_preproc.errors import UnsupportedError
from rl_preproc.spaces import Arrays

# The parts of an algorithm's config that shape its network or its input.
_SETTINGS = """
    hiddens dueling num_atoms noisy v_min v_max categorical_distribution_temperature twin_q clip_rewards
    normalize_actions _use_beta_distribution use_state_preprocessor actor_hiddens actor_hidden_activation
    critic_hiddens critic_hidden_activation
""".split()  # noqa: SIM905
# The names that one switch has had: an RLModule in place of the ModelV2, as in Ray 2.8's default PPO.
_MODULE_FLAGS = ("_enable_rl_module_api", "_enable_new_api_stack", "enable_rl_module_and_learner")


def read_network(
    policy_class: str,
    config: Settings,
    *,
    module_id: str,
    connectors: Connectors | None,
    raw_space: Space,
    network_space: Space,
    action_space: Space,
    weights: Arrays,
    trust: Trust | None,
    trusted_config: Callable[[Trust], Settings],
) -> Part:
    """Describe the network of a policy such as "PPOTorchPolicy", or refuse it by name.

    `config` was read as data. `trusted_config` unpickles it for real, and is called only for a user's model.
    `connectors` is None where the format has none; the config then says how rewards were clipped.
    """
    if any(config.get(flag) is True for flag in _MODULE_FLAGS):
        return _module_inside(module_id, config, network_space, action_space, weights, trust)
    if connectors is None:
        connectors = old_connectors.read_connectors({}, config, raw_space is not network_space)
    settings = _network_settings(config, connectors, raw_space, action_space)
    _check_model_kind(policy_class, config, settings)
    code = read_custom_models(config, settings, trust, trusted_config)
    return Part(policy_class, settings | {"adapter": policy_class} if code else settings, code)


def _check_model_kind(policy_class: str, config: Settings, settings: Settings) -> None:
    in_tensorflow = str(config.get("framework", config.get("framework_str"))).startswith("tf")
    for key in MODEL_KEYS:
        model = settings[key]
        name = model.get("custom_model")
        if name and in_tensorflow:
            raise UnsupportedError(
                f"the custom_model {name!r} is a Keras model, which is not supported. Supported are TensorFlow's "
                "default models, and custom models in torch."
            )
        if name and policy_class.startswith("DDPG"):
            raise UnsupportedError(
                f"DDPG and TD3 are not supported with custom_model={name!r}; their default model is."
            )
        if model.get("use_attention"):
            if in_tensorflow or policy_class.startswith(("DQN", "SAC", "CQL", "DDPG")):
                raise UnsupportedError("use_attention=True is supported only for PPO and its kin, trained in torch.")
            for option in ("num_transformer_units", "memory_inference", "use_n_prev_actions", "use_n_prev_rewards"):
                limits.require(model.get(f"attention_{option}", 0), limits.HISTORY_STEPS, f"attention_{option}")


def _module_inside(
    module_id: str, config: Settings, space: Space, actions: Space, weights: Arrays, trust: Trust | None
) -> Part:
    spec = decoding.fields(config["__marl_module_spec"])
    audit.require_stock_class("multi_rl_module_class", spec.get("marl_module_class"), trust)
    if specs := spec.get("module_specs"):  # A policy folder that was renamed has lost its id.
        saved_id = module_id if len(specs) > 1 else next(iter(specs))
        spec = decoding.fields(specs[saved_id])
    for cls in (spec["module_class"], spec["catalog_class"]):
        if not built_in(cls):
            raise UnsupportedError(f"{cls} inside an old-stack policy is not supported; RLlib's own RLModules are.")
    model = from_old_names(read_module_config(spec["model_config_dict"], space, weights))
    settings = {"action_space": actions, "inference_only": False, "model": model}
    return Part(str(built_in(spec["module_class"])), settings)


def _network_settings(config: Settings, connectors: Connectors, raw: Space, actions: Space) -> Settings:
    settings = decoding.to_json_types({key: config[key] for key in _SETTINGS if key in config})
    for key in MODEL_KEYS:
        model = settings[key] = read_model_config(config.get(key))
        for option in ("custom_action_dist", "custom_preprocessor"):
            if model.get(option):
                raise UnsupportedError(
                    f"the old-stack option {option}={model[option]!r} is not supported; RLlib's default for it is."
                )
    # Settings are part of the fingerprint, so each of these is written only where it makes a difference.
    clipping = old_connectors.reward_clipping(connectors)
    reads_reward = settings["model"].get("use_lstm") and settings["model"].get("lstm_use_prev_reward")
    if reads_reward and (clipping or settings.get("clip_rewards")):
        settings["clip_rewards"] = clipping
    if settings["model"].get("use_attention") or settings["model"].get("custom_model"):
        settings |= {"clip_rewards": clipping, **_collector_settings(config, connectors)}
    exploration = config.get("exploration_config") or {}
    temperature = settings.get("categorical_distribution_temperature", 1.0) * _soft_q_temperature(exploration)
    if temperature != 1:
        settings |= {"temperature": temperature, "categorical_distribution_temperature": 1.0}
    layer_norm = "ParameterNoise" in audit.class_path(exploration.get("type"))
    return {**settings, "layer_norm": layer_norm, "raw_space": raw, "action_space": actions}


def _collector_settings(config: Settings, connectors: Connectors) -> Settings:
    """What decides which of an episode's earlier steps RLlib showed the model, and in what form."""
    return {
        "connectors": "ViewRequirementAgentConnector" in connectors or bool(config.get("enable_connectors")),
        "keeps_all_views": bool(config.get("output") or config.get("_disable_initialize_loss_from_dummy_batch")),
        "nested_actions": bool(config.get("_disable_action_flattening")),
    }


def _soft_q_temperature(exploration: Settings) -> float:
    """What the exploration divides the logits by. One that may choose another greedy action is refused."""
    path = audit.class_path(exploration.get("type", "StochasticSampling"))
    package, _, name = path.rpartition(".")
    if name not in known_settings.EXPLORATIONS or (package and not audit.is_rllibs(path)):
        raise UnsupportedError(
            f"exploration_config has the type {path}, which is not supported: it chooses every action, even with "
            f"explore=False. Supported are RLlib's {', '.join(sorted(known_settings.EXPLORATIONS))}."
        )
    if inner := exploration.get("sub_exploration"):
        return _soft_q_temperature(inner)
    return float(exploration.get("temperature", 1.0)) if name == "SoftQ" else 1.0
