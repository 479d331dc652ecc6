"""The weights of earlier releases' default models, laid out as the installed RLlib's models hold them."""

from __future__ import annotations

import re

import numpy as np
from gymnasium.spaces import Box, Space

from rl_preproc.checkpoints.description import Settings
from rl_preproc.checkpoints.keras_variables import LayoutError
from rl_preproc.errors import UnsupportedError
from rl_preproc.spaces import Arrays, categories, leaves

_PART_LISTS = {"cnn": "cnns", "one_hot": "one_hot", "flatten": "flatten"}


def with_listed_parts(weights: Arrays) -> Arrays:
    """ComplexInputNetwork now holds each part's model twice: by its name, and in a list."""
    listed = {}
    for name, value in weights.items():
        if found := re.fullmatch(r"((?:\w+\.)?)(cnn|one_hot|flatten)_(\d+\..+)", name):
            listed[f"{found[1]}{_PART_LISTS[found[2]]}.{found[3]}"] = value
    return weights | {name: value for name, value in listed.items() if name not in weights}


def with_one_hot_action(weights: Arrays, action_space: Space) -> Arrays:
    """An LSTM that read the previous action's number, made to read its one-hot form with the same result."""
    sizes = categories(action_space)
    if not sizes:
        return weights
    inputs = weights["lstm.weight_ih_l0"]
    start = inputs.shape[1] - len(sizes) - 1  # The reward comes last.
    hot = [inputs[:, start + i, None] * np.arange(size, dtype=inputs.dtype) for i, size in enumerate(sizes)]
    return weights | {"lstm.weight_ih_l0": np.concatenate([inputs[:, :start], *hot, inputs[:, -1:]], 1)}


def sac_actor(weights: Arrays) -> Arrays:
    """The actor alone. Until Ray 1.3 it was a plain stack of layers, which a dense model equals."""
    actor = {name: value for name, value in weights.items() if name.startswith("action_model.")}
    if "action_model.action_out._model.0.weight" not in actor:
        return actor
    renamed = {}
    for name, value in actor.items():
        renamed[name.replace(".action_out.", "._logits.").replace(".action_", "._hidden_layers.")] = value
    inputs = renamed["action_model._logits._model.0.weight"].shape[1]
    return renamed | _unused_layer("action_model._value_branch._model.0", 1, inputs)


def ddpg(weights: Arrays, action_space: Space) -> Arrays:
    """The actor and the first critic, with the bounds that only later torch models saved."""
    weights = {name: value for name, value in weights.items() if not name.startswith("twin_q_model.")}
    for name in ("low_action", "action_range"):
        if name in weights:  # Some releases held them in the model itself.
            weights[f"policy_model.action_out_squashed.{name}"] = weights.pop(name)
    if isinstance(action_space, Box) and action_space.is_bounded():
        low, high = action_space.low.astype(np.float32), action_space.high.astype(np.float32)
        weights.setdefault("policy_model.action_out_squashed.low_action", low)
        weights.setdefault("policy_model.action_out_squashed.action_range", high - low)
    return weights


def dqn(weights: Arrays, config: Settings) -> Arrays:
    """Some releases saved the layers of a state value even where it is not dueling."""
    if config["dueling"]:
        return weights
    return {name: value for name, value in weights.items() if not name.startswith("value_module.")}


def require_parts(weights: Arrays, observation_space: Space) -> None:
    if not any(name.startswith("post_fc_stack.") for name in weights):
        return
    saved = {found[1] for name in weights if (found := re.match(r"(?:cnns?|one_hot|flatten)[._](\d+)\.", name))}
    if len(saved) < len(leaves(observation_space, "obs")):
        raise UnsupportedError(
            "this policy has an early ComplexInputNetwork, whose layers for parts other than images RLlib did not "
            "have or did not save. Train again with a later Ray, or with a flat observation."
        )


def _unused_layer(name: str, outputs: int, inputs: int) -> Arrays:
    return {f"{name}.weight": np.zeros((outputs, inputs), np.float32), f"{name}.bias": np.zeros(outputs, np.float32)}


def layer_widths(weights: Arrays, stack: str) -> list[int]:
    """The outputs of each layer in a stack such as "_hidden_layers"."""
    pattern = re.compile(rf"{re.escape(stack)}\.(\d+)\._model\.\d\.weight")
    found = {int(match[1]): len(value) for name, value in weights.items() if (match := pattern.fullmatch(name))}
    return [found[index] for index in sorted(found)]


def require_fit(weights: Arrays, model: Settings, prefix: str, inputs: int) -> None:
    """A dense model's widths against a config and a space that may have come from the user."""
    widths = layer_widths(weights, f"{prefix}_hidden_layers")
    if not widths:
        return
    found = weights[f"{prefix}_hidden_layers.0._model.0.weight"].shape[1]
    if found != inputs:
        raise LayoutError(f"the first layer takes {found} values, and the observation has {inputs}")
    expected = [*model["fcnet_hiddens"], *(model.get("post_fcnet_hiddens") or [])]
    compared = -1 if model.get("no_final_linear") else None
    if widths[:compared] != expected[:compared]:
        raise LayoutError(f"the hidden layers are {widths}, and fcnet_hiddens gives {expected}")
