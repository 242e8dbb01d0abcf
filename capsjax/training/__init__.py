"""Training: the pure step, and the loop around it."""

from capsjax.tasks.batch import Batch
from capsjax.training.heap import reuse_memory
from capsjax.training.step import Learner, TrainState

__all__ = ["Batch", "Learner", "TrainState", "reuse_memory"]
