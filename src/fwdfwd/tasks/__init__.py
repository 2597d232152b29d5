"""Tasks: what a model predicts. Each has its targets, its loss, its metrics and its outputs."""

from collections.abc import Sequence

from fwdfwd.tasks.base import Task
from fwdfwd.tasks.classification import Classification, Label
from fwdfwd.tasks.regression import Bins, Regression
from fwdfwd.tasks.unlabelled import Unlabelled

__all__ = ["Bins", "Task", "create_task"]


def create_task(classes: Sequence[Label], bins: Sequence[Bins] = ()) -> Task:
    """Return the task with these `classes`, or with these `bins` of numeric targets."""
    if bins:
        return Regression(bins)
    return Classification(classes) if len(classes) else Unlabelled()
