"""RLlib's default TensorFlow models, as weights and settings that make its torch models compute the same."""

from __future__ import annotations

import itertools
import math
from typing import Any, NamedTuple, NoReturn

import numpy as np
from gymnasium.spaces import Box, Space

from rl_preproc.checkpoints import decoding
from rl_preproc.checkpoints.description import Settings
from rl_preproc.checkpoints.keras_variables import LayoutError, Variables
from rl_preproc.errors import UnsupportedError
from rl_preproc.spaces import Arrays, leaves

_Filters = list[list[Any]]  # Channels, kernel and stride of each convolution.

_SAME_IN_TORCH = (None, "linear", "relu", "tanh", "elu", "swish", "silu")
_TORCH_NAMES = {"sigmoid": "Sigmoid", "selu": "SELU", "softplus": "Softplus", "softsign": "Softsign", "relu6": "ReLU6"}
# The filters that RLlib chose by an image's height and width.
_DEFAULT_FILTERS: dict[tuple[int, ...], _Filters] = {
    (84, 84): [[16, [8, 8], 4], [32, [4, 4], 2], [256, [11, 11], 1]],
    (42, 42): [[16, [4, 4], 2], [32, [4, 4], 2], [256, [11, 11], 1]],
    (10, 10): [[16, [5, 5], 2], [32, [5, 5], 2]],
    (96, 96): [[16, [8, 8], 4], [32, [4, 4], 2], [256, [11, 11], 2]],
    (240, 320): [[16, [12, 16], [7, 9]], [32, [6, 6], 4], [256, [9, 9], 1]],
    (480, 640): [[16, [24, 32], [14, 18]], [32, [6, 6], 4], [256, [9, 9], 1]],
}


class _Layer(NamedTuple):
    keras: str
    torch: str
    outputs: int | None = None  # None where the config does not fix it.
    axes: int = 2


def convert(
    saved: dict[str, object] | list[object], config: Settings, algorithm: str | None, seen: Space, raw: Space
) -> tuple[Arrays, Settings]:
    """The torch weights, and the config to build their model from. `seen` is the space after preprocessing."""
    config = {**config, "model": _model_config(config["model"], seen)}
    if "ParameterNoise" in str(decoding.to_json_types(config.get("exploration_config"))):
        _refuse("ParameterNoise's layer normalisation")
    if algorithm == "DQN":
        return _dqn(Variables(saved), config, seen, raw), config
    if algorithm in ("SAC", "CQL"):
        config["policy_model_config"] = _model_config(config["policy_model_config"], seen)
        return _sac_actor(Variables(saved), config["policy_model_config"], seen), config
    if algorithm == "DDPG":
        return _ddpg(Variables(saved), config), config
    model = config["model"]
    try:
        return _actor_critic(Variables(saved), model, seen, raw), config
    except LayoutError as first:
        # Whether the critic shares layers had several defaults, and only one choice uses up the weights.
        model["vf_share_layers"] = not model.get("vf_share_layers")
        try:
            return _actor_critic(Variables(saved), model, seen, raw), config
        except LayoutError:
            raise first from None


def _refuse(what: str) -> NoReturn:
    raise UnsupportedError(f"{what} is not supported in a TensorFlow checkpoint; docs/checkpoints.md lists what is.")


def _model_config(saved: Settings, seen: Space) -> Settings:
    if saved.get("custom_model"):
        raise UnsupportedError(
            f"custom_model={decoding.to_json_types(saved['custom_model'])!r} is a custom Keras model, which only "
            "TensorFlow can run; RLlib's default TensorFlow models are supported. Write it as a torch module with "
            "the same weights, and call Policy.from_torch."
        )
    model = decoding.to_json_types(saved)
    for option in ("use_attention", "_use_default_native_models"):
        if model.get(option) is True:
            _refuse(f"{option}=True")
    for key in ("fcnet_activation", "conv_activation", "post_fcnet_activation"):
        model[key] = _activation(model.get(key))
    model["post_fcnet_hiddens"] = model.get("post_fcnet_hiddens") or []
    filters = model.get("conv_filters") or _DEFAULT_FILTERS.get(tuple(seen.shape or ())[:2])
    model["conv_filters"] = filters and [[size, _pair(kernel), _stride(step)] for size, kernel, step in filters]
    return model


def _activation(name: str | None) -> str | None:
    if name not in _SAME_IN_TORCH and name not in _TORCH_NAMES:
        _refuse(f"the activation {name}")
    return _TORCH_NAMES.get(name or "", name)


def _pair(size: int | list[int]) -> list[int]:
    return size if isinstance(size, list) else [size, size]


def _stride(size: int | list[int]) -> int | list[int]:
    rows, columns = _pair(size)
    return rows if rows == columns else size


def _read(variables: Variables, *chains: list[_Layer | None], prefix: str = "") -> Arrays:
    """Keras lists parallel chains of layers by their distance from the outputs. None is a layer with no weights."""
    by_distance = list(itertools.zip_longest(*(reversed(chain) for chain in chains)))
    weights: Arrays = {}
    for layer in itertools.chain.from_iterable(reversed(by_distance)):
        if layer:
            weight, bias = variables.layer(layer.keras, layer.outputs, layer.axes)
            weights |= {f"{prefix}{layer.torch}.weight": weight, f"{prefix}{layer.torch}.bias": bias}
    return weights


def _zeros(name: str, inputs: int) -> Arrays:
    """A value head that torch's model has and nothing reads."""
    return {f"{name}.weight": np.zeros((1, inputs), np.float32), f"{name}.bias": np.zeros(1, np.float32)}


def _is_image(space: Space) -> bool:
    return isinstance(space, Box) and len(space.shape) == 3


def _dense(variables: Variables, model: Settings, head: str | None, prefix: str = "") -> Arrays:
    """`head` is "linear", "activated" in place of the last hidden layer, or None."""
    hiddens = [*model["fcnet_hiddens"], *model["post_fcnet_hiddens"]]
    policy: list[_Layer | None] = [
        _Layer(f"fc_{i + 1}", f"_hidden_layers.{i}._model.0", size) for i, size in enumerate(hiddens)
    ]
    weights: Arrays = {}
    if head == "activated":
        policy[-1:] = [_Layer("fc_out", f"_hidden_layers.{max(len(hiddens) - 1, 0)}._model.0")]
    elif head:
        policy.append(_Layer("fc_out", "_logits._model.0"))
    if head and model.get("free_log_std") and (variables.has("log_std") or not variables.named):
        weights[f"{prefix}_append_free_log_std.log_std"] = variables.take("log_std", "log_std")
        policy.append(None)
    value: list[_Layer | None] = [_Layer("value_out", "_value_branch._model.0", 1)]
    if not model.get("vf_share_layers"):
        value[:0] = [
            _Layer(f"fc_value_{i + 1}", f"_value_branch_separate.{i}._model.0", size) for i, size in enumerate(hiddens)
        ]
    elif not head:
        policy.append(None)  # The value head reads the last layer, so it comes after it.
    return weights | _read(variables, policy, value, prefix=prefix)


def _convolutions(filters: _Filters, keras: str, torch: str) -> list[_Layer | None]:
    # In torch, padding is a module of its own before each convolution but the last.
    return [
        _Layer(f"{keras}{i + 1}", f"{torch}.{i}._model.{int(i + 1 < len(filters))}", size, 4)
        for i, (size, _, _) in enumerate(filters)
    ]


def _vision(variables: Variables, model: Settings, head: str | None, prefix: str = "") -> Arrays:
    filters, after, shares = model["conv_filters"], model["post_fcnet_hiddens"], model.get("vf_share_layers")
    if not filters:
        raise LayoutError("the observations are images, and the config has no conv_filters")
    if any(step > size for _, kernel, stride in filters[:-1] for size, step in zip(kernel, _pair(stride))):
        _refuse("a convolution whose stride exceeds its kernel")
    if after and (head != "linear" or shares):
        _refuse("post_fcnet_hiddens after convolutions, beside an LSTM, DQN or shared value layers,")
    policy, last = _convolutions(filters, "conv", "_convs"), len(filters) - 1
    if head == "activated":
        policy[-1] = _Layer("conv_out", f"_convs.{last}._model.0", None, 4)
    elif after:
        names = ["conv_out", *(f"post_fcnet_{i}" for i in range(1, len(after)))]
        policy += [
            _Layer(name, f"_convs.{last + 2 + i}._model.0", size, 2 if i else 4)
            for i, (name, size) in enumerate(zip(names, after))
        ]
        policy.append(_Layer(f"post_fcnet_{len(after)}", "_logits._model.0"))
    else:
        policy.append(_Layer("conv_out", "_logits._model.1", None, 4) if head else None)
    if shares:
        weights = _read(variables, policy, prefix=prefix)
        weights |= _read(variables, [_Layer("value_out", "_value_branch._model.0", 1)], prefix=prefix)
    else:
        value = _convolutions(filters, "conv_value_", "_value_branch_separate")
        value += [_Layer("conv_value_out", f"_value_branch_separate.{last + 1}._model.0", 1, 4), None]
        weights = _read(variables, policy, value, prefix=prefix)
    if after:
        first = f"{prefix}_convs.{last + 2}._model.0.weight"
        weights[first] = weights[first][:, :, 0, 0]
        # Torch's model does not activate its last hidden layer, so that place goes to one that changes nothing.
        extra = f"{prefix}_convs.{last + 2 + len(after)}._model.0"
        weights[f"{extra}.weight"] = np.eye(after[-1], dtype=np.float32)
        weights[f"{extra}.bias"] = np.zeros(after[-1], np.float32)
        model["post_fcnet_hiddens"] = [*after, after[-1]]
    return weights


def _channels_first(weight: np.ndarray, start: int, width: int, channels: int) -> np.ndarray:
    """A layer that read a flattened image with its channels last, reordered for torch's."""
    order = np.arange(weight.shape[1])
    order[start : start + width] = start + np.arange(width).reshape(-1, channels).T.ravel()
    return np.ascontiguousarray(weight[:, order])


def _image_features(space: Space, filters: _Filters) -> int:
    sizes = list(space.shape or ())[:2]
    for _, _, stride in filters[:-1]:
        sizes = [math.ceil(size / step) for size, step in zip(sizes, _pair(stride))]
    channels, kernel, stride = filters[-1]
    return channels * math.prod((size - k) // step + 1 for size, k, step in zip(sizes, kernel, _pair(stride)))


def _complex(variables: Variables, model: Settings, raw: Space, head: str | None) -> Arrays:
    """A small model for each part of the observation, and dense layers over them all."""
    parts = [leaf.space for leaf in leaves(raw, "obs")]
    kinds = ["cnn" if _is_image(x) else "one_hot" if "Discrete" in type(x).__name__ else "flatten" for x in parts]
    part_model = {**model, "post_fcnet_hiddens": [], "vf_share_layers": False}
    weights: Arrays = {}
    for kind in ("cnn", "one_hot", "flatten"):
        for index in (i for i, found in enumerate(kinds) if found == kind):
            read = _vision if kind == "cnn" else _dense
            weights |= read(variables, part_model, None, f"{kind}_{index}.")
            filters = model["conv_filters"]
            if kind == "cnn" and _image_features(parts[index], filters) != filters[-1][0]:
                _refuse("an image inside a Dict or Tuple whose conv_filters leave more than one pixel")
    weights |= _dense(variables, {**part_model, "fcnet_hiddens": model["post_fcnet_hiddens"]}, None, "post_fc_stack.")
    if head:
        weights |= _read(variables, [_Layer("logits", "logits_layer._model.0")])
        weights |= _read(variables, [_Layer("value_out", "value_layer._model.0", 1)])
    return weights


def _trunk(variables: Variables, model: Settings, seen: Space, raw: Space, head: str | None) -> Arrays:
    if _is_image(seen):
        return _vision(variables, model, head)
    has_grid = any(len(leaf.space.shape or ()) > 1 for leaf in leaves(raw, "obs"))
    # Early releases flattened such observations for one dense model.
    if (has_grid or not isinstance(seen, Box)) and variables.has_parts():
        if head != "linear":
            _refuse("an LSTM or DQN over observations that have a model for each part")
        return _complex(variables, model, raw, head)
    return _dense(variables, model, head)


def _actor_critic(variables: Variables, model: Settings, seen: Space, raw: Space) -> Arrays:
    if model.get("no_final_linear") and not model.get("use_lstm"):
        _refuse("no_final_linear=True")
    if variables.has("fc1") or variables.has_role("weights"):
        _refuse("a ModelV1, as Ray 0.8.5 and earlier built for use_lstm=True,")
    weights = _trunk(variables, model, seen, raw, None if model.get("use_lstm") else "linear")
    if model.get("use_lstm"):
        weights |= _lstm(variables, model, seen)
    if len(variables) not in (0, variables.taken):  # APPO saves a target network too.
        raise LayoutError(f"{len(variables)} arrays belong to no layer")
    return weights


def _lstm(variables: Variables, model: Settings, seen: Space) -> Arrays:
    if variables.has("lstm"):  # Its cell has had a scope of its own since TensorFlow 2.2.
        _refuse("an LSTM from TensorFlow 2.1 or earlier, whose gates may be hard sigmoids,")
    kernel, recurrent, bias = (variables.take("lstm_cell", role) for role in ("kernel", "recurrent_kernel", "bias"))
    cells = model["lstm_cell_size"]
    if recurrent.shape != (cells, 4 * cells):
        raise LayoutError(f"the LSTM has a kernel of shape {recurrent.shape}, where {cells} cells are expected")
    inputs = np.ascontiguousarray(kernel.T)
    if _is_image(seen):
        filters = model["conv_filters"]
        inputs = _channels_first(inputs, 0, _image_features(seen, filters), filters[-1][0])
    weights = {  # Both frameworks order the gates alike.
        "lstm.weight_ih_l0": inputs,
        "lstm.weight_hh_l0": np.ascontiguousarray(recurrent.T),
        "lstm.bias_ih_l0": bias,
        "lstm.bias_hh_l0": np.zeros_like(bias),
    }
    weights |= _read(variables, [_Layer("logits", "_logits_branch._model.0")])
    return weights | _read(variables, [_Layer("values", "_value_branch._model.0", 1)])


def _dqn(variables: Variables, config: Settings, seen: Space, raw: Space) -> Arrays:
    model, hiddens = config["model"], config["hiddens"]
    if config["noisy"] or model.get("use_lstm"):
        _refuse("DQN with noisy=True or use_lstm=True")
    if config["dueling"] and not hiddens:
        _refuse("DQN with dueling=True and hiddens=[]")
    activated = bool(hiddens or model.get("no_final_linear"))
    weights = _trunk(variables, model, seen, raw, "activated" if activated else "linear")
    weights = {name: value for name, value in weights.items() if not name.startswith("_value_branch")}
    model["vf_share_layers"] = True
    *_, last = (value for name, value in weights.items() if name.endswith(".weight"))
    weights |= _zeros("_value_branch._model.0", len(last) if activated else last.shape[1])
    if not hiddens:
        return weights
    advantage: list[_Layer | None] = [
        _Layer(f"hidden_{i}", f"advantage_module.dueling_A_{i}._model.0", size) for i, size in enumerate(hiddens)
    ]
    weights |= _read(variables, [*advantage, _Layer("dense", "advantage_module.A._model.0")])
    if not config["dueling"]:
        return weights
    value: list[_Layer | None] = [
        _Layer("dense", f"value_module.dueling_V_{i}._model.0", size) for i, size in enumerate(hiddens)
    ]
    return weights | _read(variables, [*value, _Layer("dense", "value_module.V._model.0")])


def _sac_actor(variables: Variables, model: Settings, seen: Space) -> Arrays:
    model.setdefault("vf_share_layers", True)
    if not model.pop("is_sequential", False):
        read = _vision if _is_image(seen) else _dense
        return read(variables, model, "linear", "action_model.")
    hiddens: list[_Layer | None] = [
        _Layer(f"action_{i + 1}", f"action_model.action_{i}._model.0", size)
        for i, size in enumerate(model["fcnet_hiddens"])
    ]
    return _read(variables, [*hiddens, _Layer("action_out", "action_model.action_out._model.0")])


def _ddpg(variables: Variables, config: Settings) -> Arrays:
    if config["use_state_preprocessor"]:
        _refuse("use_state_preprocessor=True")
    for key in ("actor_hidden_activation", "critic_hidden_activation"):
        if config[key] in (None, "linear"):  # TensorFlow's model took ReLU for a name that tf.nn lacks.
            config[key] = "relu"
        config[key] = _activation(config[key])
    actor: list[_Layer | None] = [
        _Layer(f"actor_hidden_{i}", f"policy_model.action_{i}._model.0", size)
        for i, size in enumerate(config["actor_hiddens"])
    ]
    critic: list[_Layer | None] = [
        _Layer(f"q_hidden_{i}", f"q_model.q_hidden_{i}._model.0", size)
        for i, size in enumerate(config["critic_hiddens"])
    ]
    weights = _read(variables, [*actor, _Layer("actor_out", "policy_model.action_out._model.0")])
    return weights | _read(variables, [*critic, _Layer("q_out", "q_model.q_out._model.0", 1)])
