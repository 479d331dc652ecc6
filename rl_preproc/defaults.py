"""Defaults that functions and commands share. They stand apart so that `--help` imports nothing heavy."""

METRIC = "env_runners/episode_return_mean"
MAX_STEPS = 100_000
RESOURCE_TIMEOUT_S = 900  # Long enough for an autoscaler to bring a GPU node.
