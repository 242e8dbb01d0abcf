"""What a network's output means: its loss, its prediction, and its metrics."""

from capsjax.tasks.base import BaseTask
from capsjax.tasks.classification import Task
from capsjax.tasks.multilabel import MultiLabel
from capsjax.tasks.reconstruction import Reconstruction
from capsjax.tasks.regression import Regression
from capsjax.tasks.segmentation import Segmentation

__all__ = ["BaseTask", "MultiLabel", "Reconstruction", "Regression", "Segmentation", "Task"]

BUILT_IN = {
    task.kind: task for task in (Task, MultiLabel, Regression, Reconstruction, Segmentation)
}
