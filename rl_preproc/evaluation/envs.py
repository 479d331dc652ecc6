"""Make the user's env, and match its spaces with the policies."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from contextlib import closing
from typing import Any

import gymnasium as gym
import numpy as np

from rl_preproc.checkpoints.description import AgentID, Settings
from rl_preproc.errors import InputError
from rl_preproc.policy.agents import Agents
from rl_preproc.policy.policy import Policy
from rl_preproc.spaces import format_space, leaves

EnvFactory = Callable[[], gym.Env]
EnvSource = str | EnvFactory | None  # None stands for the env that the checkpoint names.


def factory(env: EnvSource, agents: Agents, **options: Any) -> EnvFactory:
    config: Settings = {}
    if env is None:
        env, config = _trained_on(agents)
    if callable(env):
        try:
            inspect.signature(env).bind()
        except TypeError as error:
            raise InputError(
                f"env must make an env with no arguments, but is {error}. Wrap an RLlib env class or creator, as "
                "in lambda: MyEnv(config)."
            ) from error
        return env
    if not isinstance(env, str):
        raise InputError(f"env is a {type(env).__name__}; expected a gymnasium id, or a function that makes an env.")
    try:
        with closing(gym.make(env, disable_env_checker=True, **config | options)) as first:
            # The spec also works on workers, where the id may not be registered.
            return functools.partial(gym.make, first.spec or env, disable_env_checker=True)
    except Exception as error:
        # gymnasium and the env itself may repeat the config's values, which may be passwords.
        is_about_the_id = isinstance(error, gym.error.UnregisteredEnv | gym.error.DependencyNotInstalled)
        if not config or is_about_the_id:
            raise InputError(f"cannot make the env {env!r}: {error} Pass a gymnasium id or a factory.") from error
        kind = type(error).__name__
    raise InputError(
        f"cannot make the env {env!r} with the checkpoint's env_config, which sets {list(config)} ({kind}). "
        "Pass a gymnasium id or a factory."
    )


def _trained_on(agents: Agents) -> tuple[str, Settings]:
    trained = next(iter(agents.by_agent().values())).description
    # gymnasium imports what stands before a colon, which a checkpoint must not be able to ask for.
    if trained.env_id is None or ":" in trained.env_id or trained.env_config is None:
        raise InputError("the checkpoint does not say in full how to make its env; pass env (--env).")
    return trained.env_id, trained.env_config


def match(make_env: EnvFactory, agents: Agents) -> dict[AgentID | None, Policy]:
    """The policy of each of the env's agents, or of None in a single-agent env."""
    with closing(make_env()) as env:
        inner: Any = getattr(env, "unwrapped", env)
        if not hasattr(inner, "possible_agents"):
            _require_fit(agents.only(), env.observation_space, env.action_space, "the env")
            return {None: agents.only()}
        if not hasattr(inner, "get_observation_space"):
            raise InputError("expected an RLlib MultiAgentEnv; wrap a PettingZoo env in its ParallelPettingZooEnv.")
        ids = list(inner.possible_agents or inner.agents or inner.observation_space.keys())
        known, policies = agents.by_agent(ids), {}
        for agent in ids:
            if (policy := known.get(str(agent)) or known.get(None)) is None:
                raise InputError(f"the env has the agent {agent!r}, but there are policies only for {list(known)}.")
            _require_fit(policy, inner.get_observation_space(agent), inner.get_action_space(agent), f"agent {agent!r}")
            policies[agent] = policy
        return policies


def _require_fit(policy: Policy, observations: gym.Space, actions: gym.Space, owner: str) -> None:
    for kind, found, expected, same in (
        ("observation", observations, policy.observation_space, _same_kind),
        ("action", actions, policy.action_space, _same_bounds),
    ):
        pairs = zip(leaves(found, ""), leaves(expected, ""))
        if format_space(found) != format_space(expected) or not all(same(a.space, b.space) for a, b in pairs):
            raise InputError(
                f"{owner} has the {kind} space {found}, but the policy was trained on {expected}. "
                "Use the env, with the wrappers, that it was trained on."
            )


def _same_kind(a: Any, b: Any) -> bool:
    return (a.dtype.kind == "f") == (b.dtype.kind == "f")


def _same_bounds(a: Any, b: Any) -> bool:
    return not isinstance(a, gym.spaces.Box) or (np.allclose(a.low, b.low) and np.allclose(a.high, b.high))
