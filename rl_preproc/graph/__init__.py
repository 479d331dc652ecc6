"""A policy as one torch module: its steps, its network, its distribution and its actions."""
