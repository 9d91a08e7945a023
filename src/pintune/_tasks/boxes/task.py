"""A model of a vector of numbers. A row with a range for some of them is a region."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

from torch import Tensor

from pintune._formats.cells import Cell, text_of
from pintune._formats.layouts import choices
from pintune._formats.numbers import Numbers
from pintune._formats.ranges import ends, is_range, numbers_or_ranges
from pintune._formats.samples import Answer, Inputs, Pin, Plane, Prediction, Sample
from pintune._formats.table import Table
from pintune._pins.base import PinSet
from pintune._regions.regions import Regions
from pintune._regions.slices import slice_of
from pintune._runtimes.proof import Proof
from pintune._tasks.base import Task
from pintune._tasks.boxes.answers import OneOf, Property
from pintune._tasks.classifier import Classifier
from pintune._tasks.heads.label_names import Label
from pintune._tasks.heads.regression import Value

MEETS, FAILS = "as wanted", "not as wanted"


class Row(Sample):
    @property
    def texts(self) -> tuple[str, ...]:
        return (", ".join(f"{k}={text_of(v) or 'NA'}" for k, v in self.inputs.items()),)


class BoxTask(Classifier):
    answer_types = (*Classifier.answer_types, OneOf, Property)
    sample_type = Row
    input_names = None
    regions_type: ClassVar[type[Regions]] = Regions

    @abstractmethod
    def vectors(self, samples: Sequence[Sample]) -> Tensor:
        """In float64, of samples without ranges. A larger number never gives a smaller entry."""

    @abstractmethod
    def ranged(self, sample: Sample) -> dict[str, int]:
        """Its columns that have a range, each with its place in a vector."""

    def is_region(self, pin: Pin) -> bool:
        return isinstance(pin.answer, OneOf | Property) or bool(self.ranged(pin.sample))

    def shapes(self, samples: Sequence[Sample]) -> Sequence[object]:
        return [bool(self.ranged(sample)) for sample in samples]

    def encode(self, samples: Sequence[Sample]) -> Tensor:
        for sample in filter(self.ranged, samples):
            raise ValueError(
                f"{sample.where} has a range, so it has no one answer. It can only be a pin that "
                "states its answer"
            )
        return self.vectors(samples).float()

    def answers(self, table: Table, position: int) -> Sequence[Answer | None]:
        """A row with a range may allow several classes, or give a range for its answer."""
        cells = [(number, own) for number, own in table.rows if any(map(is_range, own))]
        if not cells:
            return super().answers(table, position)
        if self.head.names:
            found: dict[int, Answer | None] = {n: self._one_of(own[position]) for n, own in cells}
        else:
            part = replace(table, rows=cells)
            values = zip(cells, numbers_or_ranges(Numbers(part), part, position), strict=True)
            found = {n: _between(value) for (n, _), value in values if isinstance(value, str)}
        for number, answer in found.items():
            if isinstance(answer, OneOf) and len(answer.allowed) == len(self.head.names):
                raise ValueError(f"{table.where(number)} allows every class, and so asks nothing")
        rest = replace(table, rows=[row for row in table.rows if not found.get(row[0])])
        others = iter(super().answers(rest, position))
        return [found.get(number) or next(others) for number, _ in table.rows]

    def _one_of(self, cell: Cell) -> OneOf | None:
        labels = self.head.labels
        parts = [] if labels.matches(cell) else choices(cell) or text_of(cell).split("|")
        found = [labels.matches(part) for part in parts]
        if len(found) < 2 or any(len(own) != 1 for own in found):
            return None
        return OneOf(tuple(labels.names[i] for i in sorted({own[0] for own in found})))

    def add_labels(
        self, name: str, declared: Sequence[str], pins: Sequence[Pin], cells: list[tuple[Cell, str]]
    ) -> list[str]:
        single = [(cell, where) for cell, where in cells if not self._one_of(cell)]
        return super().add_labels(name, declared, pins, single)

    def translate(self, answer: Answer) -> Answer | None:
        if isinstance(answer, OneOf):
            return answer if all(map(self.head.labels.matches, answer.allowed)) else None
        return super().translate(answer)

    def pin_set(self, samples: Sequence[Sample], answers: Sequence[Any], recorded: bool) -> PinSet:
        if not self.is_region(Pin(samples[0], answers[0])):
            return super().pin_set(samples, answers, recorded)
        low, high = (self.vectors([self._at(own, end) for own in samples]) for end in (0, 1))
        return self._regions(low, high, answers)

    def _regions(self, low: Tensor, high: Tensor, answers: Sequence[Any]) -> Regions:
        head: Any = self.head
        if isinstance(answers[0], Label):
            wanted: dict[str, Any] = {"y": [own.index for own in answers]}
        elif isinstance(answers[0], OneOf):
            matches = head.labels.matches
            wanted = {"allowed": [[matches(name)[0] for name in own.allowed] for own in answers]}
        else:
            values = [[[own.value + s * own.tolerance] for own in answers] for s in (-1, 1)]
            wanted = {"within": [*(low.new_tensor(values) - head.mean) / head.scale]}
        return self.regions_type(low, high, max_boxes=self.options.max_boxes, **wanted)

    def _at(self, sample: Sample, end: int) -> Sample:
        corner = {name: float(ends(sample.inputs[name])[end] or 0) for name in self.ranged(sample)}
        return replace(sample, inputs={**sample.inputs, **corner})

    def counterexample(self, pin: Pin, proof: Proof) -> tuple[Inputs, Prediction]:
        assert proof.counterexample is not None
        assert proof.outputs is not None
        corners = [self._at(pin.sample, end) for end in (0, 1)]
        (low, high), inputs = self.vectors(corners), dict(pin.sample.inputs)
        shares = ((proof.counterexample - low) / (high - low)).nan_to_num().clamp(0, 1).tolist()
        for name, at in self.ranged(pin.sample).items():
            least, most = (float(own.inputs[name] or 0) for own in corners)
            inputs[name] = min(most, least + shares[at] * (most - least))
        return inputs, self._said(pin.answer, proof.outputs)

    def _said(self, wanted: Answer, outputs: Tensor) -> Prediction:
        return self.head.predict(outputs[None], self.options)[0]

    def plane(self, pin: Pin, old: Task) -> Plane | None:
        region, names = self.pin_set([pin.sample], [pin.answer], False), self.ranged(pin.sample)
        if not names or len(old.classes) != len(self.classes):
            return None
        assert isinstance(region, Regions)
        found, columns = slice_of(region, old.module, self.module), {v: k for k, v in names.items()}
        axes = [f"{columns[at]}={pin.sample.inputs[columns[at]]}" for at in found.inputs]
        if not isinstance(pin.answer, Label | OneOf):
            grids = [
                [[(FAILS, MEETS)[on] for on in row] for row in g.tolist()] for g in found.holds
            ]
            return Plane(axes, grids, [MEETS])
        winners = (own.argmax(2).tolist() for own in found.outputs)
        grids = [[[self.head.names[i] for i in row] for row in grid] for grid in winners]
        return Plane(axes, grids, getattr(pin.answer, "allowed", [str(pin.answer)]))


def _between(cell: str) -> Value:
    low, high = (float(end or 0) for end in ends(cell))
    return Value((low + high) / 2, (high - low) / 2)
