"""A policy: its steps, its network, its outputs, and the runners that compute them. No cluster."""
