"""Make the env that RLlib plays on. No message repeats a value of `env_config`, which may be a password."""

from __future__ import annotations

import inspect
from collections.abc import Callable

import gymnasium as gym
import numpy as np
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.env.env_context import EnvContext
from ray.rllib.env.multi_agent_env import MultiAgentEnv
from ray.rllib.utils.error import EnvError

from rl_preproc.checkpoints.trusted import require_class
from rl_preproc.errors import CheckpointError, InputError
from rl_preproc.policy.policy import Policy
from rl_preproc.spaces import categories, leaves

EnvSource = str | Callable[..., gym.Env] | None  # None stands for the env that the checkpoint names.

_ADVICE = "Pass env (--env): a gymnasium id, or in Python an env class or a function that makes the env."


def make_env(given: EnvSource, config: AlgorithmConfig) -> gym.Env:
    source = _trained_on(config) if given is None else given
    if not isinstance(source, str) and not callable(source):
        raise InputError(f"env is a {type(source).__name__}; expected a gymnasium id, or a function that makes an env.")
    is_another_id = isinstance(source, str) and source != config.env
    settings = {} if is_another_id else dict(config.env_config or {})
    try:
        env = _call(source, EnvContext(settings, worker_index=0, num_workers=0), config)
    except Exception as error:
        reason = explain(error, settings)
    else:
        if not isinstance(env, gym.Env):
            raise InputError(f"the env is a {type(env).__name__}; expected a gymnasium Env or a MultiAgentEnv.")
        return env
    # Raised out here, so that a traceback does not show the env's own error either.
    name = source if isinstance(source, str) else getattr(source, "__name__", type(source).__name__)
    raise InputError(f"cannot make the env {name!r}: {reason}. {_ADVICE}")


def explain(error: BaseException, env_config: dict[str, object]) -> str:
    """An env's error, with its text only where that cannot hold a value of the config."""
    if isinstance(error, EnvError | gym.error.UnregisteredEnv):
        return "neither gymnasium nor Tune's register_env knows it, or its package is not installed"
    if env_config:
        return f"{type(error).__name__}, with the checkpoint's env_config, which sets {list(env_config)}"
    return f"{type(error).__name__}: {error}".rstrip(".")


def _trained_on(config: AlgorithmConfig) -> str | Callable[..., gym.Env]:
    if not config.env:
        raise InputError(f"the checkpoint names no env. {_ADVICE}")
    try:
        require_class(config.env, "")
    except CheckpointError:
        raise InputError(
            f"cannot make the env {config.env.__name__!r}: its class cannot be imported. {_ADVICE}"
        ) from None
    return config.env


def _call(source: str | Callable[..., gym.Env], context: EnvContext, config: AlgorithmConfig) -> object:
    if callable(source):
        return source(context) if _takes_config(source) else source()
    if ":" in source:  # gymnasium's "package:Id", which RLlib would take for a class if it has a dot.
        return gym.make(source, **context)
    _, creator = Algorithm._get_env_id_and_creator(source, config)
    return creator(context)


def _takes_config(source: Callable[..., gym.Env]) -> bool:
    """RLlib hands an env class its config even if that is optional. A function gets it only if it must."""
    signature = inspect.signature(source)
    if isinstance(source, type):
        return bool(signature.parameters)
    try:
        signature.bind()
    except TypeError:
        return True
    return False


def require_fit(env: gym.Env, policy: Policy) -> None:
    """RLlib builds its networks and scales its actions from the env's spaces, so another env gives another policy."""
    if isinstance(env.unwrapped, MultiAgentEnv):
        return
    pairs = {
        "observation": (env.observation_space, policy.observation_space),
        "action": (env.action_space, policy.action_space),
    }
    for kind, (found, expected) in pairs.items():
        fits = _layout(found) == _layout(expected)
        if fits and kind == "action":
            fits = _has_same_bounds(found, expected)
        if not fits:
            raise InputError(
                f"the env has the {kind} space {found}, but the policy was trained on {expected}. "
                "Use the env, with the wrappers, that it was trained on."
            )


def _layout(space: gym.Space) -> list[object]:
    """Without the classes' names, since an env may use a subclass of Box or Discrete."""
    return [(leaf.path, leaf.space.shape, categories(leaf.space)) for leaf in leaves(space, "")]


def _has_same_bounds(found: gym.Space, expected: gym.Space) -> bool:
    pairs = [(a.space, b.space) for a, b in zip(leaves(found, ""), leaves(expected, ""))]
    boxes = [(a, b) for a, b in pairs if isinstance(a, gym.spaces.Box)]
    return all(np.allclose(a.low, b.low) and np.allclose(a.high, b.high) for a, b in boxes)
