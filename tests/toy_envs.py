"""Seeded envs for any spaces. They note every step in `LOG`, which shows what RLlib really sent them."""

import copy
import itertools
from collections import OrderedDict

import gymnasium as gym
import numpy as np
import tree
from ray.rllib.env.multi_agent_env import MultiAgentEnv

LOG = []
_episode_ids = itertools.count()


def restart():
    """Forget earlier episodes, so that a recording is the same whatever ran before it."""
    global _episode_ids
    LOG.clear()
    _episode_ids = itertools.count()


def _reward(action):
    return float(np.sin(1 + sum(np.sum(part) for part in tree.flatten(action))) * 2)


class OrderedSamples(gym.spaces.Dict):
    def sample(self):
        return OrderedDict(super().sample())


class SpaceEnv(gym.Env):
    def __init__(self, config):
        self.observation_space = copy.deepcopy(config["obs"])
        self.action_space = copy.deepcopy(config["action"])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self.episode, self.t, self.length = next(_episode_ids), 0, self.np_random.integers(4, 14)
        self.obs = self.observation_space.sample()
        return copy.deepcopy(self.obs), {}

    def step(self, action):
        reward = _reward(action)
        LOG.append({"episode_id": self.episode, "t": self.t, "obs": self.obs, "action": action, "reward": reward})
        self.t += 1
        self.obs = self.observation_space.sample()
        return copy.deepcopy(self.obs), reward, bool(self.t == self.length), False, {"t": self.t}


class TeamEnv(MultiAgentEnv):
    """Two scouts, whose observations lie far apart, and a carrier with other spaces that leaves early."""

    def __init__(self, config=None):
        super().__init__()
        self.possible_agents = ["carrier", "scout_0", "scout_1"]
        self.agents = list(self.possible_agents)
        scout = gym.spaces.Box(-20, 20, (3,))
        self.observation_spaces = {"carrier": gym.spaces.Box(-20, 20, (5,)), "scout_0": scout, "scout_1": scout}
        choice = gym.spaces.Discrete(4)
        self.action_spaces = {"carrier": gym.spaces.Box(-1, 3, (2,)), "scout_0": choice, "scout_1": choice}

    def _observe(self, agents):
        draw = self.np_random.normal
        self.obs = {a: draw(5 * (a == "scout_1"), 1, self.observation_spaces[a].shape).astype("f") for a in agents}
        return copy.deepcopy(self.obs)

    def reset(self, *, seed=None, options=None):
        gym.Env.reset(self, seed=seed)
        self.agents = list(self.possible_agents)
        self.episode, self.t, self.length = next(_episode_ids), 0, self.np_random.integers(5, 12)
        return self._observe(self.agents), {}

    def step(self, actions):
        rewards = {agent: _reward(action) for agent, action in actions.items()}
        for agent, action in actions.items():
            row = {"agent_id": agent, "obs": self.obs[agent], "action": action, "reward": rewards[agent]}
            LOG.append({"episode_id": self.episode, "t": self.t, **row})
        self.t += 1
        over = bool(self.t == self.length)
        ended = {agent: over or (agent == "carrier" and self.t == 3) for agent in actions}
        return self._observe(sorted(actions)), rewards, {**ended, "__all__": over}, {"__all__": False}, {}
