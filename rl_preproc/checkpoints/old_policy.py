"""One old-stack policy as a `Description`, from whichever files held it and whichever framework trained it."""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Callable
from typing import Any

from gymnasium.spaces import Box, Space

from rl_preproc.checkpoints import (
    audit,
    decoding,
    early_configs,
    early_weights,
    keras_models,
    known_settings,
    old_connectors,
    old_models,
)
from rl_preproc.checkpoints.description import (
    CLIP_RAW_ACTION,
    OLD_PREPROCESSOR,
    RECTIFIED_VALUE,
    SAC_ACTOR,
    AgentID,
    Description,
    Part,
    Settings,
    read_env,
    read_filter,
    read_weights,
)
from rl_preproc.checkpoints.early_configs import Release
from rl_preproc.checkpoints.model_configs import read_model_config
from rl_preproc.checkpoints.old_connectors import Connectors
from rl_preproc.checkpoints.space_formats import read_space
from rl_preproc.checkpoints.trusted import Trust
from rl_preproc.errors import UnsupportedError
from rl_preproc.spaces import Arrays, format_space, leaves, unbounded

ALGORITHMS = ("PPO", "APPO", "Impala", "MARWIL", "BC", "A3C", "PG", "DQN", "SAC", "CQL", "DDPG")
_EARLIER_NAMES = {"AsyncPPO": "APPO", "VTrace": "Impala"}
_POLICY_CLASS = re.compile(r"(?:__main__\.|ray\.rllib\.[\w.]+\.)?(\w+?)(Torch|TF[12]?)Policy(_eager)?(_traced)?")
FIRST_FOLDERS = (2, 1)


@dataclasses.dataclass(kw_only=True)
class SavedPolicy:
    module_id: str
    algorithm: str | None  # None for one of PPO's kin that the files do not name.
    is_torch: bool
    ray_version: str | None
    release: Release
    config: Settings
    raw_space: Space
    network_space: Space  # The same object as `raw_space` where nothing flattened it.
    action_space: Space
    state: Settings  # Its "weights", and its "connector_configs" if it had connectors.
    saved_filter: Callable[[], Settings]
    trusted_config: Callable[[Trust], Settings]

    @property
    def is_early(self) -> bool:
        return self.release < FIRST_FOLDERS


def algorithm_of(policy_class: object) -> str:
    """Such as "PPO" for RLlib's PPOTF1Policy. Any other class keeps its name."""
    name = audit.class_path(policy_class)
    found = _POLICY_CLASS.fullmatch(name)
    return _EARLIER_NAMES.get(found[1], found[1]) if found else name


def read_serialized_spaces(saved: Settings) -> tuple[Space, Space]:
    """The env's space and the network's, from what a policy's spec says of one space."""
    seen = read_space(saved["space"])
    original = saved.get("original_space")
    if original is None:
        return seen, seen
    is_wrapped = isinstance(original["space"], dict)  # Ray 2.1 saved the space's dict itself.
    return read_space(original["space"] if is_wrapped else original), seen


def describe(policy: SavedPolicy, agent_id: AgentID | None, trust: Trust | None) -> Description:
    config = policy.config
    _audit(policy, trust)
    flattened = policy.raw_space is not policy.network_space
    connectors = old_connectors.read_connectors(policy.state, config, flattened)
    preprocessor = _preprocessor(policy, connectors, flattened)
    if policy.is_torch:
        weights = read_weights(policy.state["weights"], f"the state of {policy.module_id}")
    else:
        weights, config = _from_keras(policy)
    name, model_space, network_space = f"{policy.algorithm or 'PPO'}TorchPolicy", policy.raw_space, policy.network_space
    is_default_model = not config["model"].get("custom_model")
    if is_default_model and policy.release < (2, 8):
        early_weights.require_parts(weights, policy.raw_space)
        weights = early_weights.with_listed_parts(weights)
    if is_default_model and (policy.is_early or not policy.is_torch):
        weights, config = _modernised(policy, weights, config)
        if policy.algorithm in ("SAC", "CQL"):
            name = SAC_ACTOR
        elif _has_rectified_value(policy, weights):
            name = RECTIFIED_VALUE
        if _is_dense(weights) and not (isinstance(model_space, Box) and len(model_space.shape) == 1):
            # Today's catalog would give some of these spaces a model for each part.
            model_space = network_space = unbounded((math.prod(_flat_shape(policy)),))
            preprocessor = preprocessor or [Part(OLD_PREPROCESSOR)]
    network = old_models.read_network(
        name,
        config,
        module_id=policy.module_id,
        connectors=connectors,
        raw_space=model_space,
        network_space=network_space,
        action_space=policy.action_space,
        weights=weights,
        trust=trust,
        trusted_config=policy.trusted_config,
    )
    return Description(
        algorithm=policy.algorithm,
        ray_version=policy.ray_version,
        api_stack="old",
        **read_env(config),
        module_id=policy.module_id,
        agent_id=agent_id,
        observation_space=policy.raw_space,
        observation_steps=preprocessor + _filter(policy, connectors, network_space),
        network_space=network_space,
        network=network if policy.is_torch else _with_undivided_logits(network, policy.algorithm),
        weights=weights,
        action_space=policy.action_space,
        **_action_scaling(policy, connectors),
    )


def _audit(policy: SavedPolicy, trust: Trust | None) -> None:
    config = policy.config
    if policy.algorithm is not None and policy.algorithm not in ALGORITHMS:
        raise UnsupportedError(
            f"the old-stack policy {policy.algorithm} is not supported; RLlib's own for {', '.join(ALGORITHMS)} are."
        )
    for role in ("env_runner_cls", "sample_collector"):
        audit.require_stock_class(role, config.get(role), trust)
    if config.get("observation_fn") is not None:
        raise UnsupportedError(
            "observation_fn is not supported: it rewrites observations with code that sees the whole env. "
            "Train with that step in the env."
        )
    if config.get("_enable_rl_module_api") is True or config.get("_enable_new_api_stack") is True:
        _require_known_module(policy)
    if policy.algorithm in ("SAC", "DDPG") and policy.release < early_configs.SAC_AND_DDPG_MODELS:
        raise UnsupportedError(
            f"{policy.algorithm} from Ray {policy.ray_version} is not supported; from 0.8.5 on it is."
        )
    audit.require_known("algorithm", config, known_settings.ALGORITHM, policy.ray_version)
    audit.require_known("model", read_model_config(config.get("model")), known_settings.MODEL, policy.ray_version)


def _require_known_module(policy: SavedPolicy) -> None:
    if policy.is_torch and policy.config.get("__marl_module_spec"):
        return
    kind = "an early" if policy.is_torch else "a TensorFlow"
    raise UnsupportedError(
        f"this policy holds {kind} RLModule from Ray {policy.ray_version}, which is not supported. RLModules are "
        "from Ray 2.40 on, and RLlib's own torch ones inside a policy of Ray 2.8. Use the Ray that trained it."
    )


def _from_keras(policy: SavedPolicy) -> tuple[Arrays, Settings]:
    config = policy.config
    if config["model"].get("use_lstm") and policy.release < early_configs.TF2_LSTM:
        raise UnsupportedError(
            f"a TensorFlow LSTM from Ray {policy.ray_version} is not supported, since it has TensorFlow 1's gates; "
            "those from Ray 0.8.7 on are."
        )
    if policy.algorithm in ("SAC", "CQL"):
        actor = {**config["policy_model_config"], "is_sequential": policy.release < early_configs.SAC_SUB_MODELS}
        base = config["model"] if policy.release >= early_configs.SAC_INHERITS_MODEL else early_configs.MODEL
        config = {**config, "policy_model_config": base | actor}
    saved = policy.state["weights"]
    return keras_models.convert(saved, config, policy.algorithm, policy.network_space, policy.raw_space)


def _modernised(policy: SavedPolicy, weights: Arrays, config: Settings) -> tuple[Arrays, Settings]:
    """The weights and the config with which today's default model computes what this one did."""
    model = dict(config["model"])
    config = {**config, "model": model}
    inputs = math.prod(_flat_shape(policy))
    if policy.is_torch:
        _require_known_torch_model(policy, weights)
    model["free_log_std"] = any(name.endswith("log_std") for name in weights)  # Early models ignored the setting.
    if policy.algorithm == "DDPG":
        return early_weights.ddpg(weights, policy.action_space), config | {"twin_q": False}
    if policy.algorithm in ("SAC", "CQL"):
        if config.get("use_state_preprocessor") is True:
            raise UnsupportedError("SAC is not supported with use_state_preprocessor=True.")
        weights = early_weights.sac_actor(weights)
        shares = "action_model._value_branch_separate.0._model.0.weight" not in weights
        actor = config["policy_model_config"] = {"vf_share_layers": shares, **config["policy_model_config"]}
        early_weights.require_fit(weights, actor, "action_model.", inputs)
        return weights, config
    if any(name.startswith(("_hidden_layers.", "_convs.")) for name in weights):
        model["vf_share_layers"] = not any(name.startswith("_value_branch_separate.") for name in weights)
    if policy.algorithm == "DQN" and config["hiddens"]:
        model["no_final_linear"] = True
    early_weights.require_fit(weights, model, "", inputs)
    if policy.algorithm == "DQN" and config["hiddens"]:
        # The layer below the heads once had 256 outputs, whatever fcnet_hiddens said.
        widths = early_weights.layer_widths(weights, "_hidden_layers") or early_weights.layer_widths(weights, "_convs")
        if widths and not model.get("post_fcnet_hiddens"):
            model["fcnet_hiddens"] = [*model["fcnet_hiddens"][:-1], widths[-1]]
        weights = early_weights.dqn(weights, config)
    reads_action = model.get("use_lstm") and model.get("lstm_use_prev_action")
    if reads_action and policy.release < early_configs.ONE_HOT_PREVIOUS_ACTION:
        weights = early_weights.with_one_hot_action(weights, policy.action_space)
    return weights, config


def _require_known_torch_model(policy: SavedPolicy, weights: Arrays) -> None:
    if policy.algorithm == "DQN" and policy.config["num_atoms"] > 1 and policy.release < early_configs.TORCH_ATOMS:
        raise UnsupportedError(
            "torch DQN with num_atoms above 1 is not supported before Ray 1.5: its softmax ran over the wrong axis, "
            "so that one row's action depended on the others."
        )
    if policy.release < early_configs.TORCH_VISION and any(x.ndim == 4 for x in weights.values()):
        raise UnsupportedError("torch's vision model is not supported before Ray 0.8.7; TensorFlow's is.")


def _has_rectified_value(policy: SavedPolicy, weights: Arrays) -> bool:
    if not policy.is_torch or policy.algorithm == "DQN" or policy.release >= early_configs.LINEAR_VISION_VALUE:
        return False
    has_branch = any(name.startswith("_value_branch_separate.") and x.ndim == 4 for name, x in weights.items())
    return has_branch and not policy.config["model"].get("use_lstm")


def _flat_shape(policy: SavedPolicy) -> tuple[int, ...]:
    return policy.network_space.shape or ()


def _is_dense(weights: Arrays) -> bool:
    stacks = ("_hidden_layers.", "_logits._model.0", "action_model._hidden_layers.", "policy_model.")
    return any(name.startswith(stacks) for name in weights) and not any(x.ndim == 4 for x in weights.values())


def _with_undivided_logits(network: Part, algorithm: str | None) -> Part:
    """TensorFlow's distribution divided by a temperature without changing the logits that RLlib records."""
    if "temperature" not in network.settings:
        return network
    if algorithm != "DQN":
        raise UnsupportedError(f"SoftQ's temperature is not supported in a TensorFlow {algorithm}; in DQN it is.")
    settings = dict(network.settings)
    settings["categorical_distribution_temperature"] = settings.pop("temperature")
    return dataclasses.replace(network, settings=settings)


def _preprocessor(policy: SavedPolicy, connectors: Connectors, flattened: bool) -> list[Part]:
    """RLlib's worker decides whether the policy's space is flattened, and its config whether observations are."""
    raw = policy.raw_space
    if old_connectors.PREPROCESS in connectors:
        taken_for_atari = raw.shape in ((128,), (210, 160, 3))
        one_hot = policy.release >= early_configs.ONE_HOT_MULTI_DISCRETE
        settings = {} if one_hot else {"one_hot_multi_discrete": False}
        return [Part(OLD_PREPROCESSOR, settings)] if flattened or taken_for_atari else []
    if flattened and not isinstance(raw, Box):
        raise UnsupportedError(
            f"the policy takes {format_space(raw)} flattened, but was saved without {old_connectors.PREPROCESS}, "
            "so it is unknown what flattened it. Train with RLlib's default preprocessor_pref and is_atari."
        )
    return []


def _filter(policy: SavedPolicy, connectors: Connectors, space: Space) -> list[Part]:
    kind = policy.config.get("observation_filter", "NoFilter")
    if kind not in ("NoFilter", "MeanStdFilter", "ConcurrentMeanStdFilter"):
        raise UnsupportedError(f"observation_filter={decoding.to_json_types(kind)} is not supported.")
    name = next((name for name in old_connectors.FILTERS if name in connectors), None)
    if name is None:
        return []
    saved = connectors[name] or policy.saved_filter()  # With connectors off, it lies in the worker's state.
    part = read_filter(_with_todays_names(saved), saved["demean"], saved["destd"], saved["clip"])
    if space is not policy.network_space:
        for key in ("mean", "var"):
            part.settings[key] = [x.reshape(-1) for x in part.settings[key]]
    if policy.release < early_configs.FILTER_KEEPS_TYPE:
        if any(leaf.space.dtype.kind != "f" for leaf in leaves(space, "obs")):  # type: ignore[union-attr]
            raise UnsupportedError("a MeanStdFilter over integer observations is not supported before Ray 1.9.")
        part.settings["epsilon"] = 1e-8
    return [part]


def _with_todays_names(saved: Settings) -> Settings:
    if "running_stats" in saved:
        return saved
    stats = decoding.fields(saved["rs"])
    if "_n" not in stats:
        raise UnsupportedError("a MeanStdFilter with _disable_preprocessor_api is not supported before Ray 2.1.")
    return {"running_stats": {"num_pushes": stats["_n"], "mean_array": stats["_M"], "std_array": stats["_S"]}}


def _action_scaling(policy: SavedPolicy, connectors: Connectors) -> dict[str, Any]:
    unsquash, clip = old_connectors.NORMALIZE in connectors, old_connectors.CLIP in connectors
    space, steps = policy.action_space, []
    if unsquash and policy.release < early_configs.NORMALIZES_ACTIONS:
        # A wrapper around the env did it then: for a plain Box only, and after the sampler had clipped.
        unsquash = isinstance(space, Box)
        if isinstance(space, Box) and clip and ((space.low > -1).any() or (space.high < 1).any()):
            steps = [Part(CLIP_RAW_ACTION)]
    return {"action_steps": steps, "unsquash": unsquash, "clip": clip}
