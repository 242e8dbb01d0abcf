"""Capsule networks in JAX and Flax."""
