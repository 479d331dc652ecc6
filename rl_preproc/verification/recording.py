"""Watch one of RLlib's runners play, and note what its env received and what its networks gave."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from ray.rllib.algorithms.bc import BCConfig
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.connectors.env_to_module import MeanStdFilter
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.rl_module import MultiRLModule, RLModule
from ray.rllib.env.env_runner import EnvRunner
from ray.rllib.env.multi_agent_env import MultiAgentEnv
from ray.rllib.evaluation.rollout_worker import RolloutWorker
from ray.rllib.utils.typing import ActionConnectorDataType

from rl_preproc.checkpoints.description import AgentID

Outputs = dict[str, np.ndarray]  # Flat, by our name for each.
_OLD_STACK_NAMES = {"action_dist_inputs": "dist_inputs", "vf_preds": "value"}


@dataclass
class Step:
    """One action of one agent."""

    episode: int
    t: int  # Counts this agent's actions.
    agent: AgentID | None
    module_id: str
    obs: object
    action: object  # As the env received it.
    outputs: Outputs
    reward: float = 0.0  # All that came before the agent's next action.


class EnvFailure(BaseException):
    """The env raised its `__cause__`. RLlib would log an Exception, whose text may repeat a password."""


def record(
    runner: EnvRunner,
    learner_module: MultiRLModule | None,
    episodes: int,
    seed: int | None = None,
    max_steps: int | None = None,
) -> list[Step]:
    """Play whole episodes with `explore=False`, in a runner that has one env.

    Args:
        runner: Of either API stack. Its filters should be frozen.
        learner_module: On the new stack, the modules with their critics, which a runner's lack.
        episodes: How many to play.
        seed: Episode i starts from seed + i. None leaves seeding to the runner.
        max_steps: Cuts an episode.
    """
    env = env_of(runner)
    recorder = _Recorder(env, seed, max_steps)
    with ExitStack() as stack:
        _shadow(stack, env, "reset", recorder.reset)
        _shadow(stack, env, "step", recorder.step)
        if learner_module is None:
            _watch_policies(stack, runner, recorder)
        else:
            _watch_modules(stack, runner, learner_module, recorder)
        while recorder.finished < episodes:
            runner.sample(num_episodes=1, explore=False)  # The old stack ignores both, and may play more.
    return [step for step in recorder.steps if step.episode < episodes]


def env_of(runner: EnvRunner) -> gym.Env:
    """The runner's one env, inside any wrappers that RLlib gave it."""
    return runner.env if isinstance(runner, RolloutWorker) else runner.env.unwrapped.envs[0]


def freeze_filters(runner: EnvRunner) -> None:
    """A restored filter would go on learning from the episodes that it sees."""
    if isinstance(runner, RolloutWorker):
        for policy in runner.policy_map.values():
            policy.agent_connectors.in_eval()
        return
    waiting = [runner._env_to_module]
    while waiting:
        connector = waiting.pop()
        waiting += getattr(connector, "connectors", [])
        if isinstance(connector, MeanStdFilter):
            connector._update_stats = False


class _Recorder:
    """Stands in for an env's `reset` and `step`."""

    def __init__(self, env: gym.Env, seed: int | None, max_steps: int | None) -> None:
        self._reset, self._step = env.reset, env.step
        self._seed, self._max_steps = seed, max_steps
        self._has_agents = isinstance(env.unwrapped, MultiAgentEnv)
        self._episode = -1
        self._length = 0
        self._obs: dict[AgentID | None, object] = {}
        self._latest: dict[AgentID | None, Step] = {}
        self._decisions: dict[AgentID | None, tuple[str, Outputs]] = {}
        self._actions_taken: Counter[AgentID | None] = Counter()
        self._gone: set[AgentID | None] = set()
        self.steps: list[Step] = []
        self.finished = 0

    def note(self, agent: AgentID | None, module_id: str, outputs: Outputs) -> None:
        """What a module gave for the action that the env is about to receive."""
        self._decisions[agent if self._has_agents else None] = module_id, outputs

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, Any]:
        self._episode, self._length = self.finished, 0
        if self._seed is not None:
            seed = self._seed + self._episode
        obs, info = _in_env(self._reset, seed=seed, options=options)
        self._obs = self._by_agent(obs)
        self._latest.clear()
        self._gone.clear()
        self._actions_taken.clear()
        return obs, info

    def step(self, action: Any) -> tuple[Any, ...]:
        if self._episode < 0:  # The old stack's runner was in the middle of an episode.
            return _in_env(self._step, action)
        for agent, own in self._by_agent(action).items():
            self._add_step(agent, own)
        obs, reward, terminated, truncated, info = _in_env(self._step, action)
        self._obs |= self._by_agent(obs)
        for agent, own in self._by_agent(reward).items():
            if agent in self._latest:
                self._latest[agent].reward += float(np.sum(own))
        for flags in (terminated, truncated):
            self._gone.update(agent for agent, is_set in self._by_agent(flags).items() if is_set)
        self._length += 1
        is_over = self._is_for_all(terminated) or self._is_for_all(truncated)
        if not is_over and self._length == self._max_steps:
            obs, reward, truncated = self._cut(obs, reward, truncated)
            is_over = True
        self.finished += is_over
        return obs, reward, terminated, truncated, info

    def _cut(self, obs: Any, reward: Any, truncated: Any) -> tuple[Any, Any, Any]:
        if not self._has_agents:
            return obs, reward, True
        # RLlib wants a last observation and reward even of an agent that awaits its turn. No action follows from them.
        waiting = {agent: self._obs[agent] for agent in self._latest if agent not in self._gone}
        return (
            {**copy.deepcopy(waiting), **obs},
            {**dict.fromkeys(waiting, 0.0), **reward},
            {**truncated, "__all__": True},
        )

    def _add_step(self, agent: AgentID | None, action: object) -> None:
        module_id, outputs = self._decisions.pop(agent)
        step = Step(self._episode, self._actions_taken[agent], agent, module_id, self._obs[agent], action, outputs)
        self._actions_taken[agent] += 1
        self._latest[agent] = step
        self.steps.append(step)

    def _by_agent(self, value: Any) -> dict[AgentID | None, Any]:
        """A copy, since envs and connectors change arrays in place."""
        return copy.deepcopy(dict(value) if self._has_agents else {None: value})

    def _is_for_all(self, flag: Any) -> bool:
        return bool(flag.get("__all__") if self._has_agents else flag)


def _in_env(method: Callable[..., Any], *args: object, **kwargs: object) -> Any:
    try:
        return method(*args, **kwargs)
    except Exception as error:
        raise EnvFailure from error


def _shadow(stack: ExitStack, owner: object, method: str, replacement: Callable[..., object]) -> None:
    """Replace a method of one object until the stack closes."""
    own = vars(owner)
    if method in own:
        stack.callback(own.__setitem__, method, own[method])
    else:
        stack.callback(own.pop, method)
    own[method] = replacement


def _watch_policies(stack: ExitStack, runner: RolloutWorker, recorder: _Recorder) -> None:
    def watcher(policy_id: str) -> Callable[[ActionConnectorDataType], ActionConnectorDataType]:
        def connector(data: ActionConnectorDataType) -> ActionConnectorDataType:
            _, _, fetches = data.output
            outputs = {ours: np.array(fetches[key]).ravel() for key, ours in _OLD_STACK_NAMES.items() if key in fetches}
            recorder.note(data.agent_id, policy_id, outputs)
            return data

        return connector

    for policy_id, policy in runner.policy_map.items():
        connectors = policy.action_connectors.connectors
        connectors.insert(0, watcher(policy_id))
        stack.callback(connectors.pop, 0)


def _watch_modules(stack: ExitStack, runner: EnvRunner, learner_module: MultiRLModule, recorder: _Recorder) -> None:
    forward = runner.module.forward_inference

    def note(module_id: str, agents: list[AgentID | None], batch: dict[str, Any], result: Mapping[str, Any]) -> None:
        found = _critic_outputs(runner, learner_module[module_id], batch)
        if "action_dist_inputs" in result:
            found = {"dist_inputs": result["action_dist_inputs"], **found}
        for row, agent in enumerate(agents):
            recorder.note(agent, module_id, {name: x[row].numpy().flatten() for name, x in found.items()})

    @torch.no_grad()
    def watched(batch: dict[str, Any]) -> dict[str, Any]:
        result = forward(copy.deepcopy(batch))  # A module may change its batch, which the critic reads next.
        if not runner.config.is_multi_agent:
            note(DEFAULT_MODULE_ID, [None], batch, result)
            return result
        # RLlib's own note of whose observation each row of a module's batch is.
        for module_id, rows in runner._shared_data["memorized_map_structure"].items():
            note(module_id, [agent for _, agent in rows], batch[module_id], result[module_id])
        return result

    _shadow(stack, runner.module, "forward_inference", watched)


def _critic_outputs(runner: EnvRunner, module: RLModule, batch: dict[str, Any]) -> dict[str, torch.Tensor]:
    if isinstance(runner.config, DQNConfig) and hasattr(module, "compute_q_values"):
        return {"q_values": module.compute_q_values(batch)["qf_preds"]}
    if isinstance(runner.config, BCConfig) or not hasattr(module, "compute_values"):
        return {}
    try:
        values = module.compute_values(batch)
    except Exception:
        if type(runner.module) is MultiRLModule or not isinstance(runner.module, MultiRLModule):
            raise
        return {}  # A user's container feeds its modules in a way of its own. The report lists what is left out.
    return {"value": torch.atleast_1d(values)}
