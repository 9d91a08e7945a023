"""The kinds of model that the command line works on: one file each, behind ``base.Task``."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pintune._cli.tasks.base import Task

# By the kind that a ledger stores. The first task that takes a checkpoint gets it, and "text" takes
# nearly any, so it stays last. They are named and not imported, since they need torch.
TASKS = {
    "table": "table.TableTask",
    "prompt": "language.LanguageTask",
    "image": "image.ImageTask",
    "text": "text.TextTask",
}


def task_type(kind: str) -> "type[Task]":
    module, _, name = TASKS[kind].partition(".")
    return getattr(importlib.import_module(f"{__name__}.{module}"), name)
