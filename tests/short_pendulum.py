"""SAC learns at every step, and a run is ranked only once an episode has ended, so short episodes save time."""

import gymnasium

gymnasium.register("ShortPendulum-v0", "gymnasium.envs.classic_control:PendulumEnv", max_episode_steps=10)
