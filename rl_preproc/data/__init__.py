"""A policy as a Ray Data stage."""
