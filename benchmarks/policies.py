"""The benchmarks' checkpoints. Weights are as RLlib initialises them, since speed does not depend on training."""

import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.connectors.env_to_module import FlattenObservations, MeanStdFilter
from ray.rllib.connectors.env_to_module.frame_stacking import FrameStackingEnvToModule
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
from ray.rllib.env.multi_agent_env import make_multi_agent

ATARI = {"conv_filters": [[16, 4, 2], [32, 4, 2], [64, 4, 2], [128, 4, 2]], "head_fcnet_hiddens": [256]}
DICT = Dict({"position": Box(-1, 1, (3,)), "mode": Discrete(4), "grid": Box(-1, 1, (2, 2))})


class Noise(gym.Env):
    def __init__(self, config):
        self.observation_space, self.action_space = config["obs"], config["action"]

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 0.0, bool(np.random.random() < 0.05), False, {}


def _config(obs=None, action=None, step=None, **model):
    config = PPOConfig().environment("CartPole-v1").env_runners(num_env_runners=0).debugging(seed=0)
    if obs is not None:
        config.environment(Noise, env_config={"obs": obs, "action": action or Discrete(6)})
    if step:
        config.env_runners(env_to_module_connector=lambda env, spaces, device: step())
    return config.rl_module(model_config=DefaultModelConfig(**model)) if model else config


CONFIGS = {
    "default": _config,
    "narrow": lambda: _config(fcnet_hiddens=[32, 32]),
    "wide": lambda: _config(Box(-1, 1, (64,)), fcnet_hiddens=[1024, 1024, 512], fcnet_activation="relu"),
    "filtered": lambda: _config(Box(-1, 1, (3,)), Box(-2, 2, (1,)), MeanStdFilter),
    "filtered_376": lambda: _config(Box(-1, 1, (376,)), Box(-0.4, 0.4, (17,)), MeanStdFilter),
    "dict": lambda: _config(DICT, step=FlattenObservations),
    "lstm": lambda: _config(use_lstm=True),
    "cnn": lambda: _config(Box(0, 1, (64, 64, 4)), **ATARI),
    "frames": lambda: _config(Box(0, 1, (64, 64, 1)), step=lambda: FrameStackingEnvToModule(num_frames=4), **ATARI),
    "team": lambda: (
        _config()
        .environment(make_multi_agent("CartPole-v1"), env_config={"num_agents": 2})
        .multi_agent(policies={"p0", "p1"}, policy_mapping_fn=lambda agent, *_, **__: f"p{agent}")
    ),
}


def write_all(folder: Path) -> None:
    for name, config in CONFIGS.items():
        if not (folder / name).exists():
            algo = config().build_algo()
            algo.env_runner.sample(num_timesteps=200)  # Fills the filters.
            algo.save_to_path(folder / name)
            algo.stop()


if __name__ == "__main__":
    write_all(Path(sys.argv[1]))
