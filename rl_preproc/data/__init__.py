"""A policy applied to tables: columns, episodes, and the Ray Data stage."""
