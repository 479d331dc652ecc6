"""Step a batch of envs with compiled policies. Imports neither torch nor RLlib."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import gymnasium as gym
import numpy as np

from rl_preproc.checkpoints.description import AgentID
from rl_preproc.errors import InputError
from rl_preproc.evaluation import envs as env_setup
from rl_preproc.evaluation.episode import Episode, Trajectory
from rl_preproc.graph import names
from rl_preproc.policy import live
from rl_preproc.policy.agents import Agents
from rl_preproc.runtime.program import Program
from rl_preproc.spaces import nest

_SEATS = 32

Value = TypeVar("Value")


def shares(episodes: int) -> list[range]:
    """Episodes that are batched together. These never depend on the number of workers, so neither does rounding."""
    if not isinstance(episodes, int | np.integer) or episodes < 1:
        raise InputError(f"episodes is {episodes!r}; expected a whole number from 1 up.")
    size = _share_size(episodes)
    return [range(start, min(start + size, episodes)) for start in range(0, episodes, size)]


def _share_size(episodes: int) -> int:
    if episodes <= 64:
        return math.ceil(episodes / 4)
    return min(int(4 * episodes**0.5), 512)


def _snapshot(info: dict[str, object]) -> dict[str, object]:
    """The info as it is now, since envs reuse what it holds. A handle that cannot be copied stays itself."""
    snapshot = dict(info)
    for key, value in info.items():
        with suppress(TypeError, ValueError, RuntimeError, copy.Error):
            snapshot[key] = copy.deepcopy(value)
    return snapshot


class _Actor:
    """One policy in many envs, with a seat of memory for each."""

    def __init__(self, program: Program, seats: int) -> None:
        self.program = program
        self.state, self.fresh = program.start(seats), program.start(1)
        self.reward = [0.0] * seats
        self.draws: dict[int, np.random.Generator] = {}  # By seat, for a policy that acts at random.

    def reset(self, seat: int, seed: list[int]) -> None:
        if names.NOISE in self.program.inputs:
            self.draws[seat] = np.random.default_rng(seed)
        self.reward[seat] = 0.0
        for name, value in self.fresh.items():
            self.state[name][seat] = value[0]

    def act(self, seats: list[int], observations: list[object]) -> list[object]:
        program = self.program
        feed = live.read(program, program.observed, observations, "the env's observation")
        feed |= {name: x[seats] for name, x in self.state.items()}
        if program.needs_prev_reward:
            feed[names.PREV_REWARD] = np.array([self.reward[seat] for seat in seats], np.float32)
        if self.draws:
            width = program.inputs[names.NOISE].shape
            feed[names.NOISE] = np.array(
                [self.draws[seat].uniform(1e-7, 1 - 1e-7, width) for seat in seats], np.float32
            )
        found = live.run(program, feed, len(seats))
        for name, x in program.carry(found).items():
            self.state[name][seats] = x
        if "action" in found:
            return found["action"].tolist() if found["action"].ndim == 1 else list(found["action"])
        return [nest(program.action_space, "action", dict(zip(found, row))) for row in zip(*found.values())]


@dataclass(slots=True)
class _Game:
    """An episode that is being played."""

    env: Any  # A gymnasium Env, or a MultiAgentEnv with a dict for each of its values.
    episode: Episode
    obs: Any


_Actors = dict[AgentID | None, _Actor]


@dataclass(frozen=True)
class Player:
    programs: dict[AgentID | None, Program]  # By agent, or under None for a single-agent env.
    make_env: env_setup.EnvFactory
    seed: int
    max_steps: int
    record: bool
    on_gpu: bool

    @classmethod
    def of(cls, agents: Agents, env: env_setup.EnvSource, seed: int, max_steps: int, record: bool) -> Player:
        if seed < 0 or max_steps < 1:
            raise InputError(f"seed is {seed} and max_steps is {max_steps}; expected at least 0 and 1.")
        make_env = env_setup.factory(env, agents)
        policies = env_setup.match(make_env, agents)
        programs = {agent: one.program("action") for agent, one in policies.items()}
        on_gpu = any(policy.device != "cpu" for policy in policies.values())
        return cls(programs, make_env, int(seed), max_steps, record, on_gpu)

    def play(self, shares: list[range]) -> Iterator[Episode]:
        """Every episode of these shares, each to its end, so that short ones are not favoured."""
        with ExitStack() as stack:
            seats = min(max(map(len, shares)), _SEATS)
            envs = [stack.enter_context(closing(self.make_env())) for _ in range(seats)]
            if len({id(env) for env in envs}) < len(envs):
                raise InputError("the env factory returned the same env twice; it must make a new one each time.")
            for share in shares:
                yield from self._play(share, envs[: len(share)])

    def _play(self, share: range, envs: list[gym.Env]) -> Iterator[Episode]:
        actors = {agent: _Actor(program, len(envs)) for agent, program in self.programs.items()}
        step = self._step_single if None in actors else self._step_many
        games: dict[int, _Game] = {}  # By seat.
        waiting, free = list(reversed(share)), list(range(len(envs)))
        while waiting or games:
            while waiting and free:
                seat, episode = free.pop(), Episode(index=waiting.pop())
                for number, actor in enumerate(actors.values()):
                    actor.reset(seat, [self.seed + episode.index, number])
                obs = self._copy_if_recording(envs[seat].reset(seed=self.seed + episode.index)[0])
                games[seat] = _Game(envs[seat], episode, obs)
                if self.record and None in actors:
                    episode.observations.append(obs)
            for seat in step(actors, games):
                free.append(seat)
                yield games.pop(seat).episode

    def _copy_if_recording(self, value: Value) -> Value:
        return copy.deepcopy(value) if self.record else value  # Envs may write into an array again.

    def _step_single(self, actors: _Actors, games: dict[int, _Game]) -> list[int]:
        actor, ended, limit, record = actors[None], [], self.max_steps, self.record
        rewards = actor.reward
        actions = actor.act(list(games), [game.obs for game in games.values()])
        for (seat, game), action in zip(games.items(), actions):
            episode = game.episode
            game.obs, reward, terminated, truncated, info = game.env.step(self._copy_if_recording(action))
            rewards[seat] = reward = float(reward)
            episode.total_reward += reward
            episode.length += 1
            if record:
                episode.observations.append(self._copy_if_recording(game.obs))
                episode.actions.append(action)
                episode.rewards.append(reward)
                episode.infos.append(_snapshot(info))
            if terminated or truncated or episode.length >= limit:
                episode.terminated, episode.cut = bool(terminated), not (terminated or truncated)
                ended.append(seat)
        return ended

    def _choose_moves(self, actors: _Actors, games: dict[int, _Game]) -> dict[int, dict[AgentID | None, object]]:
        """By seat, the action of each agent whose turn it is."""
        moves: dict[int, dict[AgentID | None, object]] = {seat: {} for seat in games}
        for agent, actor in actors.items():
            seats = [seat for seat, game in games.items() if agent in game.obs]
            if not seats:
                continue
            observations = [games[seat].obs[agent] for seat in seats]
            for seat, obs, action in zip(seats, observations, actor.act(seats, observations)):
                moves[seat][agent] = action
                actor.reward[seat] = 0.0
                if self.record:
                    steps = games[seat].episode.agents.setdefault(agent, Trajectory())
                    steps.observations.append(obs)
                    steps.actions.append(action)
                    steps.rewards.append(0.0)
                    steps.infos.append({})
        return moves

    def _step_many(self, actors: _Actors, games: dict[int, _Game]) -> list[int]:
        moves = self._choose_moves(actors, games)
        ended = []
        for seat, game in games.items():
            episode = game.episode
            if unknown := set(game.obs) - set(actors):
                raise InputError(f"the env observes agent {unknown.pop()!r}, which is not in its possible_agents.")
            obs, rewards, terminated, truncated, infos = game.env.step(self._copy_if_recording(moves[seat]))
            playing = {agent: x for agent, x in obs.items() if not (terminated.get(agent) or truncated.get(agent))}
            game.obs = self._copy_if_recording(playing)
            episode.length += 1
            # A reward may come some turns after the move that earned it.
            for agent, reward in rewards.items():
                episode.total_reward += float(reward)
                actors[agent].reward[seat] += float(reward)
                if agent in episode.agents:
                    episode.agents[agent].rewards[-1] += float(reward)
                    episode.agents[agent].infos[-1] = _snapshot(infos.get(agent, {}))
            over = terminated.get("__all__") or truncated.get("__all__")
            if over or episode.length >= self.max_steps:
                episode.terminated, episode.cut = bool(terminated.get("__all__")), not over
                ended.append(seat)
        return ended
