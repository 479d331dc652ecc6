"""Step a batch of envs with compiled policies. Imports neither torch nor RLlib."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from rl_preproc.errors import InputError
from rl_preproc.evaluation import envs as env_setup
from rl_preproc.evaluation.episode import Episode, Trajectory
from rl_preproc.graph import names
from rl_preproc.policy import live
from rl_preproc.policy.agents import Agents
from rl_preproc.runtime.program import Program
from rl_preproc.spaces import nest

_SEATS = 32


def shares(episodes: int) -> list[range]:
    """Episodes that are batched together. These never depend on the number of workers, so neither does rounding."""
    if not isinstance(episodes, int | np.integer) or episodes < 1:
        raise InputError(f"episodes is {episodes!r}; expected a whole number from 1 up.")
    size = int(np.clip(-(-episodes // 4), 1, 16) if episodes <= 64 else np.clip(4 * episodes**0.5, 1, 512))
    return [range(start, min(start + size, episodes)) for start in range(0, episodes, size)]


def _snapshot(info: dict[str, Any]) -> dict[str, Any]:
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

    def reset(self, seat: int) -> None:
        self.reward[seat] = 0.0
        for name, value in self.fresh.items():
            self.state[name][seat] = value[0]

    def act(self, seats: list[int], observations: list[Any]) -> list[Any]:
        program = self.program
        feed = live.read(program, program.observed, observations, "the env's observation")
        feed |= {name: x[seats] for name, x in self.state.items()}
        if program.needs_prev_reward:
            feed[names.PREV_REWARD] = np.array([self.reward[seat] for seat in seats], np.float32)
        found = live.run(program, feed, len(seats))
        for name, x in program.carry(found).items():
            self.state[name][seats] = x
        if "action" in found:
            return found["action"].tolist() if found["action"].ndim == 1 else list(found["action"])
        return [nest(program.action_space, "action", dict(zip(found, row))) for row in zip(*found.values())]


@dataclass(frozen=True)
class Player:
    programs: dict[Any, Program]  # By agent, or under None for a single-agent env.
    make_env: Callable[[], Any]
    seed: int
    max_steps: int
    record: bool
    on_gpu: bool

    @classmethod
    def of(cls, agents: Agents, env: Any, seed: int, max_steps: int, record: bool) -> Player:
        if seed < 0 or max_steps < 1:
            raise InputError(f"seed is {seed} and max_steps is {max_steps}; expected at least 0 and 1.")
        make_env = env_setup.factory(env, agents)
        policies = env_setup.match(make_env, agents)
        programs = {agent: one.program("action") for agent, one in policies.items()}
        return cls(programs, make_env, int(seed), max_steps, record, any(p.device != "cpu" for p in policies.values()))

    def play(self, shares: list[range]) -> Iterator[Episode]:
        """Every episode of these shares, each to its end, so that short ones are not favoured."""
        with ExitStack() as stack:
            seats = min(max(map(len, shares)), _SEATS)
            envs = [stack.enter_context(closing(self.make_env())) for _ in range(seats)]
            if len({id(env) for env in envs}) < len(envs):
                raise InputError("the env factory returned the same env twice; it must make a new one each time.")
            for share in shares:
                yield from self._play(share, envs[: len(share)])

    def _play(self, share: range, envs: list[Any]) -> Iterator[Episode]:
        actors = {agent: _Actor(program, len(envs)) for agent, program in self.programs.items()}
        step = self._step_single if None in actors else self._step_many
        games: dict[int, Any] = {}  # By seat, the episode and its newest observation.
        waiting, free = list(reversed(share)), list(range(len(envs)))
        while waiting or games:
            while waiting and free:
                seat, episode = free.pop(), Episode(index=waiting.pop())
                for actor in actors.values():
                    actor.reset(seat)
                obs = self._kept(envs[seat].reset(seed=self.seed + episode.index)[0])
                games[seat] = [episode, obs]
                if self.record and None in actors:
                    episode.observations.append(obs)
            for seat in step(envs, actors, games):
                free.append(seat)
                yield games.pop(seat)[0]

    def _kept(self, value: Any) -> Any:
        return copy.deepcopy(value) if self.record else value  # Envs may write into an array again.

    def _step_single(self, envs: list[Any], actors: dict[Any, _Actor], games: dict[int, Any]) -> list[int]:
        actor, ended, limit, record = actors[None], [], self.max_steps, self.record
        rewards = actor.reward
        for (seat, game), action in zip(games.items(), actor.act(list(games), [game[1] for game in games.values()])):
            episode = game[0]
            game[1], reward, terminated, truncated, info = envs[seat].step(self._kept(action))
            rewards[seat] = reward = float(reward)
            episode.total_reward += reward
            episode.length += 1
            if record:
                episode.observations.append(self._kept(game[1]))
                episode.actions.append(action)
                episode.rewards.append(reward)
                episode.infos.append(_snapshot(info))
            if terminated or truncated or episode.length >= limit:
                episode.terminated, episode.cut = bool(terminated), not (terminated or truncated)
                ended.append(seat)
        return ended

    def _step_many(self, envs: list[Any], actors: dict[Any, _Actor], games: dict[int, Any]) -> list[int]:
        moves: dict[int, dict[Any, Any]] = {seat: {} for seat in games}
        for agent, actor in actors.items():
            seats = [seat for seat, game in games.items() if agent in game[1]]
            for seat, action in zip(
                seats, actor.act(seats, [games[seat][1][agent] for seat in seats]) if seats else ()
            ):
                moves[seat][agent], actor.reward[seat] = action, 0.0
                if self.record:
                    steps = games[seat][0].agents.setdefault(agent, Trajectory())
                    steps.observations.append(games[seat][1][agent])
                    steps.actions.append(action)
                    steps.rewards.append(0.0)
                    steps.infos.append({})
        ended = []
        for seat, game in games.items():
            episode = game[0]
            if unknown := set(game[1]) - set(actors):
                raise InputError(f"the env observes agent {unknown.pop()!r}, which is not in its possible_agents.")
            obs, rewards, terminated, truncated, infos = envs[seat].step(self._kept(moves[seat]))
            game[1] = self._kept({k: x for k, x in obs.items() if not (terminated.get(k) or truncated.get(k))})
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
