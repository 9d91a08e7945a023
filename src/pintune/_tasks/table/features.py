"""The columns of a table as a vector: standardised numbers and one-hot categories."""

import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

import torch
from torch import Tensor

from pintune._formats.cells import Cell, folded, is_missing, listed, loose, quoted
from pintune._formats.numbers import Numbers, readings
from pintune._formats.ranges import ends, is_range, numbers_or_ranges
from pintune._formats.samples import Sample
from pintune._formats.table import Table
from pintune._notes import note
from pintune._tasks.boxes.task import Row

_FARTHEST = 1e6  # standard deviations; far beyond it float32 overflows inside the network


@dataclass(frozen=True)
class Numeric:
    name: str
    mean: float
    scale: float
    gaps: bool
    """Whether the model is told that a value is missing. Either way it gets the mean."""

    @property
    def size(self) -> int:
        return 1 + self.gaps

    def encode(self, values: Sequence[Cell], samples: Sequence[Sample]) -> Tensor:
        rows = []
        for value, sample in zip(values, samples, strict=True):
            number = readings(value).get(".") if isinstance(value, str) else value
            z = 0.0 if number is None else (number - self.mean) / self.scale
            if abs(z) > _FARTHEST or (number is None and value is not None):
                raise ValueError(
                    f"{sample.where}, column {quoted(self.name)}: {quoted(value)} is nowhere "
                    f"near the numbers that the model was trained on (about {self.mean:.4g})"
                )
            rows.append((z, float(number is None)))
        return torch.tensor(rows, dtype=torch.float64)[:, : self.size]


@dataclass(frozen=True)
class Categorical:
    name: str
    categories: Sequence[str]
    """Folded. A missing value, and any category not among these, is all zeros."""

    @property
    def size(self) -> int:
        return len(self.categories)

    def category(self, cell: Cell) -> str | None:
        return None if is_missing(cell) and folded(cell) not in self.categories else folded(cell)

    def require_one(self, cell: Cell, where: str) -> None:
        """Several would pass for an unknown category, and so for a missing value."""
        if cell is None or folded(cell) in self.categories:
            return
        parts = [folded(part) for part in str(cell).split("|")]
        ranged = is_range(cell) and all(map(readings, ends(cell)))
        if ranged or (parts[1:] and any(part in self.categories for part in parts)):
            raise ValueError(
                f"{where}, column {quoted(self.name)}: {quoted(cell)} stands for several "
                "categories; write a row for each"
            )

    def encode(self, values: Sequence[Cell], samples: Sequence[Sample]) -> Tensor:
        positions = {category: i for i, category in enumerate(self.categories)}
        hot = torch.tensor([positions.get(folded(value), self.size) for value in values])
        return torch.zeros(len(values), self.size + 1).scatter_(1, hot[:, None], 1.0)[:, :-1]


Feature = Numeric | Categorical


@dataclass(frozen=True)
class TableEncoder:
    features: Sequence[Feature]
    label_column: str

    @property
    def size(self) -> int:
        return sum(feature.size for feature in self.features)

    @property
    def roles(self) -> str:
        """In words, so that a column of codes that was taken for numbers shows."""
        kinds = {"numbers": Numeric, "categories": Categorical}.items()
        names = {
            role: [f.name for f in self.features if isinstance(f, kind)] for role, kind in kinds
        }
        return "; ".join(f"{role} from {listed(own, 8)}" for role, own in names.items() if own)

    def samples(self, table: Table) -> list[Sample]:
        refuse_totals(table)
        numbers, source = Numbers(table), Path(table.name).name
        columns: list[Sequence[str | float | None]] = []
        names = [feature.name for feature in self.features]
        for feature, position in zip(self.features, self._positions(table), strict=True):
            if isinstance(feature, Numeric):
                columns.append(numbers_or_ranges(numbers, table, position))
            else:
                for cell, number in {cells[position]: n for n, cells in table.rows[::-1]}.items():
                    feature.require_one(cell, table.where(number))
                columns.append([feature.category(cells[position]) for _, cells in table.rows])
        return [
            Row(dict(zip(names, values, strict=True)), source, number)
            for (number, _), *values in zip(table.rows, *columns, strict=True)
        ]

    def _positions(self, table: Table) -> list[int]:
        """Names match loosely, but ``price`` is not ``price %``."""
        names = [feature.name for feature in self.features]
        positions = [table.position((name,)) for name in names]
        served = Counter([*positions, table.find((self.label_column,))])
        for name, position in zip(names, positions, strict=True):
            found = table.columns[position]
            if served[position] > 1 and folded(found) != folded(name):
                raise ValueError(
                    f"{table.name} has no column {quoted(name)}; its {quoted(found)} is another "
                    "of the model's"
                )
            if _symbols(found) != _symbols(name):
                note(f"{table.name}: column {quoted(found)} is taken for {quoted(name)}")
        return positions

    def encode(self, samples: Sequence[Sample], dtype: torch.dtype = torch.float32) -> Tensor:
        parts = [f.encode(self._values(f.name, samples), samples) for f in self.features]
        return torch.cat(parts, dim=1).to(dtype)

    def ranged(self, sample: Sample) -> dict[str, int]:
        """By the sample's own names for its columns."""
        texts = (name for name, own in sample.inputs.items() if type(own) is str and ".." in own)
        if not (names := [name for name in texts if is_range(sample.inputs[name])]):
            return {}
        starts = zip(
            self.features, accumulate((f.size for f in self.features), initial=0), strict=False
        )
        places = {f.name: at for f, at in starts if isinstance(f, Numeric)}
        own = {feature.name: feature for feature in self.features}
        for name in names:  # A pin of another model, in which that column is a number.
            if isinstance(feature := own.get(name), Categorical):
                feature.require_one(sample.inputs[name], sample.where)
        similar = {loose(name): at for name, at in places.items()}
        found = {n: places.get(n) if n in own else similar.get(loose(n)) for n in names}
        return {name: at for name, at in found.items() if at is not None}

    def warn_of_unknown(self, table: Table, samples: Sequence[Sample]) -> None:
        for feature in self.features:
            if isinstance(feature, Categorical):
                seen = {folded(value) for value in self._values(feature.name, samples)}
                if unknown := sorted(seen - {"", *feature.categories}):
                    note(
                        f"{table.name}, column {quoted(feature.name)}: the model has no input for "
                        f"{listed(unknown, 5)}, and takes that as a missing value"
                    )

    def _values(self, name: str, samples: Sequence[Sample]) -> list[Cell]:
        """Pins from another model's folder may spell the column's name differently."""
        values: list[Cell] = []
        key, own = name, {feature.name for feature in self.features}
        for sample in samples:
            if key not in sample.inputs:
                others = (other for other in sample.inputs if other not in own)
                key = next((other for other in others if loose(other) == loose(name)), name)
            if key not in sample.inputs:
                raise ValueError(
                    f"the model needs a column {quoted(name)}, which {sample.where} lacks"
                )
            values.append(sample.inputs[key])
        return values


def _symbols(name: str) -> set[str]:
    return {c for c in folded(name) if c in "%‰#" or unicodedata.category(c)[0] == "S"}


def refuse_totals(table: Table) -> None:
    """A spreadsheet's last row is often a sum, which would pass for a huge sample."""
    *body, (number, last) = table.rows
    for position, cell in enumerate(last):
        if loose(cell) in ("total", "totals", "grandtotal", "sum") and body:
            alone = all(loose(cells[position]) != loose(cell) for _, cells in body)
            others = [other for other in last if other is not cell and not is_missing(other)]
            if alone and all(map(readings, others)):
                raise ValueError(f"{table.where(number)} is a row of totals; delete it")
