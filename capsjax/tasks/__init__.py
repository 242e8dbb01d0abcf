"""What a network's output means: its loss, its prediction, and the figures of a split."""

from capsjax.tasks.classification import Task
from capsjax.tasks.multilabel import MultiLabel

__all__ = ["MultiLabel", "Task"]
