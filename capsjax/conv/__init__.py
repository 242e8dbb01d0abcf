"""Two-dimensional convolution, with faster forms for the CPU."""

from capsjax.conv.dispatch import METHODS, conv2d

__all__ = ["METHODS", "conv2d"]
