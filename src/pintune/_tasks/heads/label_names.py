"""Match the labels in a user's file to the classes of a model."""

import difflib
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from pintune._formats.cells import Cell, folded, is_missing, listed, loose, quoted, text_of
from pintune._formats.numbers import readings
from pintune._formats.samples import Answer

_DIGITS = re.compile(r"\d+")
_PLACEHOLDER = re.compile(r"LABEL_\d+")


@dataclass(frozen=True)
class Label(Answer):
    """A class. ``index`` tells equal names apart, and serves models whose classes have none."""

    label: str
    index: int
    categorical = True

    def __str__(self) -> str:
        return self.label


class LabelNames:
    def __init__(self, names: Sequence[str]) -> None:
        self.names = tuple(names)
        self._unnamed = all(_PLACEHOLDER.fullmatch(name) for name in names)
        self._numeric = all(readings(name) for name in names)
        # Among classes named 3, 4 and 5, nobody could tell whether 2 is a name or an index.
        self._indexed = all(folded(n) == str(i) for i, n in enumerate(names) if readings(n))
        self._exact: dict[str, list[int]] = defaultdict(list)
        self._folded: dict[str, list[int]] = defaultdict(list)
        self._synonyms: dict[str, list[int]] = defaultdict(list)
        for index, name in enumerate(names):
            self._exact[name].append(index)
            self._folded[folded(name)].append(index)
            for synonym in {folded(part) for part in name.split(", ")}:  # ImageNet's way
                self._synonyms[synonym].append(index)

    def go_by_number(self, names: Iterable[str]) -> bool:
        """Whether a file's ``names`` for its classes can tell this model nothing."""
        return self._unnamed or (self._numeric and not all(map(self.matches, names)))

    def resembles(self, name: str, index: int) -> bool:
        """Whether ``name`` is that class's, or short for it."""
        if found := self.matches(name):
            return index in found
        return [index] == [
            i for i, own in enumerate(self.names) if loose(own).startswith(loose(name))
        ]

    def matches(self, cell: Cell) -> list[int]:
        """The classes that ``cell`` could name. A number is an index, unless names are numbers."""
        key = folded(cell)
        found = (
            self._exact.get(text_of(cell).strip())
            or self._folded.get(key)
            or self._synonyms.get(key)
        )
        if found or not self._indexed or not key.isdecimal() or len(key) > 9:
            return found or []
        return [int(key)] if int(key) < len(self.names) else []

    def label(self, cell: Cell, where: str) -> Label:
        found = self.matches(cell)
        if len(found) == 1:
            return Label(self.names[found[0]], found[0])
        if found:
            indices = " or ".join(map(str, found))
            raise ValueError(f"{where}: {quoted(cell)} names several classes; write {indices}")
        raise ValueError(self._unknown(cell, where))

    def require_clear(self, cells: Iterable[tuple[Cell, str]]) -> None:
        """Refuse numbers that could be indices, or the numbers in names such as "4 stars".

        One that is in no name, as 0 is there, shows that all are indices.
        """
        numbered = {
            int(found[0]): index
            for index, name in enumerate(self.names)
            if len(found := _DIGITS.findall(name)) == 1 and len(found[0]) < 10
        }
        if 2 * len(numbered) <= len(self.names) or not self._indexed:
            return
        keys = ((folded(cell), where) for cell, where in cells)
        numbers = {
            int(key): where
            for key, where in keys
            if key.isdecimal() and len(key) < 10 and key not in self._folded
        }
        moved = [n for n in numbers if numbered.get(n) != n and n < len(self.names)]
        if moved and numbers.keys() <= numbered.keys():
            named, indexed = self.names[numbered[moved[0]]], self.names[moved[0]]
            raise ValueError(
                f"{numbers[moved[0]]}: {moved[0]} could mean {quoted(named)} or, as an index from "
                f"0, {quoted(indexed)}; write the names of the labels"
            )

    def index(self, label: Label) -> int | None:
        """Where this model has a class that another model's pin names, if it has it."""
        in_range = label.index < len(self.names)
        if in_range and folded(self.names[label.index]) == folded(label.label):
            return label.index
        if found := self._folded.get(folded(label.label)):
            return found[0]
        by_position = self._unnamed or _PLACEHOLDER.fullmatch(label.label)
        return label.index if in_range and by_position else None

    def additions(self, cells: Sequence[tuple[Cell, str]]) -> list[str]:
        """The new classes among the labels of a file, given with their places.

        A label that is more likely a slip than a class is refused.
        """
        self.require_clear(cells)
        given = [(cell, where) for cell, where in cells if not is_missing(cell)]
        unknown = [(cell, where) for cell, where in given if not self.matches(cell)]
        counts = Counter(folded(cell) for cell, _ in unknown)
        other_scheme = len(unknown) == len(given) and (
            self._unnamed or len(counts) >= len(self.names)
        )
        new: dict[str, str] = {}
        for cell, where in unknown:
            if folded(cell) in new:
                continue
            nested = text_of(cell).lstrip().startswith(("[", "{"))
            parts = re.split("[#|;]", text_of(cell))
            several = all(parts) and any(self._folded.get(folded(part)) for part in parts)
            if several or (nested and not text_of(cell)[1:-1].isalpha()):
                raise ValueError(f"{self._unknown(cell, where)} It takes one label, not a list.")
            bad_index = bool(readings(cell)) and not self._numeric
            if other_scheme or bad_index or counts[folded(cell)] == 1 or self._nearest(cell):
                advice = f"If it is a new class, add `new_label={quoted(text_of(cell).strip())}`."
                raise ValueError(f"{self._unknown(cell, where)} {advice}")
            new[folded(cell)] = text_of(cell).strip()
        return list(new.values())

    def _nearest(self, cell: Cell) -> str | None:
        """The name that ``cell`` may be a slip for. class_3 is no slip for class_2."""
        key, digits = loose(cell), _DIGITS.findall(loose(cell))
        names = {loose(n): n for n in self.names if _DIGITS.findall(loose(n)) == digits}
        if readings(cell):
            return None
        near = difflib.get_close_matches(key, names, n=1, cutoff=0.82)
        near += [name for name in names if len(key) > 2 and name.startswith(key)]
        return names[near[0]] if near else None

    def _unknown(self, cell: Cell, where: str) -> str:
        nearest = self._nearest(cell)
        hint = f" (did you mean {quoted(nearest)}?)" if nearest else ""
        indices = f", or 0 to {len(self.names) - 1}" if self._indexed and not self._numeric else ""
        known = f"The model's labels are {listed(self.names)}{indices}."
        return f"{where}: unknown label {quoted(cell)}{hint}. {known}"
