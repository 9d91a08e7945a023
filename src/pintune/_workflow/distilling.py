"""``distil_from``: an old model that may have another tokenizer, and its classes in any order."""

import math
from collections.abc import Mapping, Sequence
from functools import partial

import torch

from pintune._formats.cells import listed
from pintune._formats.draw import Draw
from pintune._formats.samples import Pin
from pintune._tasks.base import Task
from pintune._tune.distillation import MOST_ROWS, UNSUITABLE, Distillation, Lesson, logits_of
from pintune._workflow.fix_data import FixData
from pintune._workflow.model import Model
from pintune._workflow.running import chunks, groups


def distillation(model: Model, name: str, given: FixData, share: float) -> Distillation:
    task, old = model.task, Model.open(name, model.call)
    old.require_kind(model.ledger)
    if not (task.classes and old.task.classes):
        raise ValueError(UNSUITABLE)
    found = enumerate(map(task.translate, old.task.classes))
    columns = {task.classes.index(own): at for at, own in found if own is not None}
    if len(columns) < 2:
        raise ValueError(
            f"{name} has the labels {listed([*map(str, old.task.classes)])}, and {model.name} has "
            "fewer than two of them, so there is nothing to distil"
        )
    pins = [*given.learn, *given.reviewed, *model.ledger.pins, *given.keep]
    some = Draw(min(MOST_ROWS, 4 * task.chunk)).of(pins)  # They stay in memory.
    return Distillation(partial(_lessons, task, old.task, columns), some, share)


def _lessons(
    task: Task, old: Task, columns: Mapping[int, int], pins: Sequence[Pin]
) -> list[Lesson]:
    """``columns`` gives the old model's position of each class that both have."""
    lessons, any_class = [], old.classes[0]
    for group in groups(task, pins):
        logits = torch.full((len(group.pins), len(task.classes)), math.nan).double()
        for rows, own in chunks(old, [Pin(pin.sample, any_class) for pin in group.pins]):
            said = logits_of(old.module, own.pin_set._inputs)
            logits[torch.tensor(rows)[:, None], [*columns]] = said[:, [*columns.values()]]
        lessons.append((group.pin_set._inputs, logits))
    return lessons
