"""Kinds of label. Each is a `Task`, chosen by `--task`."""

from typing import Protocol

from data_pipeline.labels.raw import RawLabels
from models.card import ModelCard
from models.registry import Registry
from training.tasks.multilabel import Multilabel
from training.tasks.regression import Regression
from training.tasks.single import Single
from training.tasks.task import Task

TASKS: Registry[type[Task]] = Registry("task", single=Single, multilabel=Multilabel, regression=Regression)
register_task = TASKS.register


class _Classifier(Protocol):
    """A model, or its weights."""

    @property
    def card(self) -> ModelCard: ...

    @property
    def config(self) -> object: ...


def task_of(model: _Classifier, source: object = None) -> Task:
    """The task that a model was built for, with what it fitted. Outputs that have no names get numbers."""
    names = model.card.class_names or list(map(str, range(getattr(model.config, "nb_classes", 0))))
    return TASKS.find(model.card.task, source)(names, model.card.fitted)


__all__ = ["TASKS", "RawLabels", "Single", "Task", "register_task", "task_of"]
