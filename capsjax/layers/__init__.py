"""Flax NNX modules. They own weights and call the pure functions."""
