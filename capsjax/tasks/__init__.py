"""What a network's output means: its loss, its prediction, and the figures of a split."""

from capsjax.tasks.base import BaseTask
from capsjax.tasks.classification import Task
from capsjax.tasks.multilabel import MultiLabel
from capsjax.tasks.reconstruction import Reconstruction
from capsjax.tasks.regression import Regression

__all__ = ["BaseTask", "MultiLabel", "Reconstruction", "Regression", "Task"]

BUILT_IN = {task.kind: task for task in (Task, MultiLabel, Regression, Reconstruction)}
