"""Replay a checkpoint in RLlib's own runner, and compare its answers with ours."""
