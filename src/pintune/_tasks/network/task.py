"""A network in an ONNX file. Its pins are VNN-LIB properties, or rows of numbers."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pintune._errors import explained
from pintune._formats.cells import Cell, quoted
from pintune._formats.numbers import Numbers
from pintune._formats.ranges import numbers_or_ranges, spelt
from pintune._formats.samples import Answer, Pin, Prediction, Sample
from pintune._formats.table import Names, ReadOptions, Table
from pintune._huggingface.checkpoint import MARKS, Checkpoint
from pintune._pins.base import PinSet
from pintune._regions import vnnlib
from pintune._regions.regions import Regions
from pintune._runtimes.names import require_extra
from pintune._tasks import NETWORK
from pintune._tasks.boxes.answers import OneOf, Property
from pintune._tasks.boxes.task import BoxTask, Row
from pintune._tasks.heads.classes import Classes
from pintune._tasks.heads.label_names import Label
from pintune._tasks.heads.regression import Regression
from pintune._tasks.network.module import OnnxNetwork
from pintune._tasks.network.pins import FileRegions, in_file


class _Stated(str):
    """A cell with a property of a VNN-LIB file."""

    answer: Property


class NetworkTask(BoxTask):
    module: OnnxNetwork
    regions_type = FileRegions
    runtimes = ()
    advice = "A network's inputs are the columns X_0, X_1, and so on."

    def __init__(self, module: OnnxNetwork) -> None:
        classes = tuple(map(str, range(module.outputs)))
        super().__init__(Classes(classes) if classes[1:] else Regression())
        self.module, self._names = module, [f"X_{i}" for i in range(module.size)]

    @classmethod
    def takes(cls, checkpoint: Checkpoint) -> bool:
        path = Path(checkpoint.name)
        if path.is_dir():
            return (path / NETWORK).is_file() and not any((path / own).is_file() for own in MARKS)
        return path.suffix.lower() == ".onnx"

    @classmethod
    def load(cls, checkpoint: Checkpoint) -> "NetworkTask":
        path = Path(checkpoint.name)
        require_extra("an ONNX network", "regions")
        if not (path := path / NETWORK if path.is_dir() else path).is_file():
            raise ValueError(f"{path}: no such file")
        with explained(f"cannot load {path}"):
            return cls(OnnxNetwork(path))

    def save(self, folder: Path) -> None:
        (folder / NETWORK).write_bytes(self.module.serialised())

    def read_with(self, options: ReadOptions) -> None:
        super().read_with(options)
        self.module.sign = -1 if options.lowest_wins and self.head.names else 1

    def remembered(self, learn: Sequence[Pin]) -> dict[str, Any]:
        return super().remembered(learn) | {"lowest_wins": self.module.sign < 0}

    def require_as_meant(self, remembered: Mapping[str, Any], pins: Sequence[Pin]) -> None:
        theirs, own = remembered.get("lowest_wins"), self.options.lowest_wins
        labelled = any(isinstance(pin.answer, Label | OneOf) for pin in pins)
        if labelled and own is not None and own != bool(theirs):
            end = "lowest" if theirs else "highest"
            raise ValueError(
                f"a folder's labels are for the {end} output, and `lowest_wins=` can't change that"
            )

    def require_plain_outputs(self) -> None:
        if self.module.sign < 0:
            raise ValueError("with `lowest_wins=True`, pins are rows or VNN-LIB files, not tensors")

    def columns(self) -> tuple[list[Names], list[Names]]:
        return [(name,) for name in self._names], []

    def own_table(self, name: str, labelled: bool) -> Table | None:
        if Path(name).suffix.lower() != vnnlib.SUFFIX:
            return None
        low, high, y = vnnlib.read_property(name)
        if (sizes := (low.shape[1], y.shape[3] - 1)) != (self.module.size, self.module.outputs):
            raise ValueError(
                f"{name} is about {sizes[0]:,} inputs and {sizes[1]:,} outputs, but the network "
                f"has {self.module.size:,} and {self.module.outputs:,}"
            )
        rows, boxes = [], zip(low.tolist(), high.tolist(), y.tolist(), strict=True)
        for number, (least, most, clauses) in enumerate(boxes, 1):
            cell = _Stated("property")
            cell.answer = Property(tuple(tuple(map(tuple, own)) for own in clauses))
            rows.append((number, [*map(spelt, least, most), cell]))
        columns = [*self._names, self.label_names[0]]
        return Table(name, columns, rows, Path(name).parent, decimal=".", numbered=len(rows) > 1)

    def arranged(self, table: Table, *, answers: bool) -> Table:
        return table if _states_properties(table) else super().arranged(table, answers=answers)

    def samples(self, table: Table) -> list[Sample]:
        numbers, source, samples = Numbers(table), Path(table.name).name, list[Sample]()
        columns = [numbers_or_ranges(numbers, table, table.position((n,))) for n in self._names]
        for (number, _), *values in zip(table.rows, *columns, strict=True):
            if None in values:
                empty = quoted(self._names[values.index(None)])
                raise ValueError(f"{table.where(number)}: column {empty} has no number")
            inputs = dict(zip(self._names, values, strict=True))
            samples.append(Row(inputs, source, number if table.numbered else None))
        return samples

    def answers(self, table: Table, position: int) -> Sequence[Answer | None]:
        cells: list[Any] = [own[position] for _, own in table.rows]
        stated = _states_properties(table)
        return [cell.answer for cell in cells] if stated else super().answers(table, position)

    def translate(self, answer: Answer) -> Answer | None:
        if isinstance(answer, Property):
            return answer if len(answer.clauses[0][0]) == self.module.outputs + 1 else None
        return super().translate(answer)

    def ranged(self, sample: Sample) -> dict[str, int]:
        if len(sample.inputs) != len(self._names):
            raise ValueError(
                f"{sample.where} has {len(sample.inputs):,} inputs, and the network has "
                f"{len(self._names):,}"
            )
        return {n: at for at, n in enumerate(self._names) if isinstance(sample.inputs[n], str)}

    def vectors(self, samples: Sequence[Sample]) -> Tensor:
        rows = [[sample.inputs[name] for name in self._names] for sample in samples]
        return torch.tensor(rows, dtype=torch.float64)

    def pin_set(self, samples: Sequence[Sample], answers: Sequence[Any], recorded: bool) -> PinSet:
        pins = super().pin_set(samples, answers, recorded)
        return pins if isinstance(pins, Regions) else in_file(pins)

    def _regions(self, low: Tensor, high: Tensor, answers: Sequence[Any]) -> Regions:
        if not isinstance(answers[0], Property):
            return super()._regions(low, high, answers)
        y = low.new_tensor([own.clauses for own in answers])
        y[..., :-1] *= self.module.sign
        return FileRegions._of_clauses(low, high, y, self.options.max_boxes)

    def predict(self, samples: Sequence[Sample]) -> list[Prediction]:
        return self.head.predict(self.module.served(self.encode(samples)), self.options)

    def _said(self, wanted: Answer, outputs: Tensor) -> Prediction:
        if not isinstance(wanted, Property):
            return super()._said(wanted, outputs)
        values = enumerate((self.module.sign * outputs).tolist())
        return Prediction(Answer(), ", ".join(f"Y_{i}={value:.7g}" for i, value in values))

    def add_labels(
        self, name: str, declared: Sequence[str], pins: Sequence[Pin], cells: list[tuple[Cell, str]]
    ) -> list[str]:
        if declared:
            raise ValueError("an ONNX network keeps its outputs, so it takes no `new_label=`")
        return []

    def resize(self, names: Sequence[str]) -> None:
        raise NotImplementedError


def _states_properties(table: Table) -> bool:
    return any(isinstance(cells[-1], _Stated) for _, cells in table.rows[:1])
