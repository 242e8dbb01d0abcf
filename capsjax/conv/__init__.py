"""Two-dimensional convolution, with faster forms of our own."""

from capsjax.conv.dispatch import METHODS, conv2d

__all__ = ["METHODS", "conv2d"]
