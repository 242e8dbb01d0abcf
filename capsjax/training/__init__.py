"""Training: the pure step, and the loop around it."""

from capsjax.training.step import Batch, Learner, TrainState

__all__ = ["Batch", "Learner", "TrainState"]
