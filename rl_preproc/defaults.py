"""Defaults that functions and commands share. They stand apart so that `--help` imports nothing heavy."""

METRIC = "env_runners/episode_return_mean"
MAX_STEPS = 100_000
GPU_SHARE = 0.25  # What a worker takes, so that Train workers fit beside it.
