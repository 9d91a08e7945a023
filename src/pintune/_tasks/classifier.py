"""What the tasks share whose model has a head with one answer for each input."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from pintune._formats.cells import Cell, folded, listed, quoted
from pintune._formats.layouts import choices
from pintune._formats.samples import Answer, Pin, Prediction, Sample
from pintune._formats.table import Table
from pintune._model.answers import answers as outputs
from pintune._pins.base import PinSet
from pintune._tasks.base import Task
from pintune._tasks.heads.base import Head
from pintune._tasks.heads.classes import Classes, Tags
from pintune._tasks.heads.file_classes import by_name
from pintune._tasks.heads.label_names import Label, LabelNames
from pintune._tasks.heads.regression import Value


class Classifier(Task):
    answer_types: ClassVar[tuple[type[Answer], ...]] = (Label, Tags, Value)

    def __init__(self, head: Head) -> None:
        self.head, self.unit, self.scale = head, head.unit, head.scale
        self.probabilistic = bool(head.names)

    @abstractmethod
    def encode(self, samples: Sequence[Sample]) -> Any:
        """The ``x`` of a set of pins."""

    @abstractmethod
    def resize(self, names: Sequence[str]) -> None:
        """Give the module these classes: some more at the end, or some fewer."""

    def arranged(self, table: Table, *, answers: bool) -> Table:
        if not (answers and self.head.names) or (at := table.find(self.label_names)) is None:
            return table

        def plain(cell: Cell) -> Cell:
            several = None if self.head.labels.matches(cell) else choices(cell)
            return cell if several is None else self.head.cell(several)

        table = table.changed(at, plain)
        return table if self.options.verbatim else by_name(table, at, self.head.labels)

    def answers(self, table: Table, position: int) -> Sequence[Answer | None]:
        return self.head.answers(table, position, self.options)

    @property
    def classes(self) -> Sequence[Answer]:
        return self.head.classes

    def translate(self, answer: Answer) -> Answer | None:
        return self.head.translate(answer)

    def pin_set(self, samples: Sequence[Sample], answers: Sequence[Any], recorded: bool) -> PinSet:
        return self.head.pin_set(self.encode(samples), answers, recorded)

    def predict(self, samples: Sequence[Sample]) -> list[Prediction]:
        return self.head.predict(outputs(self.answering, self.encode(samples)), self.options)

    def add_labels(
        self, name: str, declared: Sequence[str], pins: Sequence[Pin], cells: list[tuple[Cell, str]]
    ) -> list[str]:
        if not self.head.takes_new_labels:
            return super().add_labels(name, declared, pins, cells)
        old, names = self.head.names, [label.strip() for label in declared if label.strip()]
        labels = [pin.answer for pin in pins if isinstance(pin.answer, Label)]
        lacking = [label.label for label in labels if self.translate(label) is None]
        if lacking and len(lacking) == len(labels) and not names:
            raise ValueError(
                f"{name} has the labels {listed(old)}, and none of the pins' "
                f"labels, such as {quoted(lacking[0])}; rename them in its config"
            )
        known = set(map(folded, old))
        new = list({folded(n): n for n in names + lacking if folded(n) not in known}.values())
        new += LabelNames([*old, *new]).additions(cells)
        if new:
            self.relabel([*old, *new])
        return new

    def take_back(self, remembered: Mapping[str, Any], labels: int) -> None:
        if labels:
            self.relabel(self.head.names[:-labels])

    def relabel(self, names: Sequence[str]) -> None:
        self.resize(names)
        self.head = Classes(tuple(names))
