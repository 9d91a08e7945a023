"""Pins in the user's own terms: texts, images and label names, not tensors and indices.

That is what lets a model with another tokenizer, scaling or order of labels be held to them.
"""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

from pintune._formats.cells import printable, text_of

SHOWN = 600  # Characters of a text in the report.

Inputs = Mapping[str, str | float | None]
Marked = Sequence[tuple[str, str | None]]
"""A text in pieces. One that has a label, if only an empty one, is highlighted."""


@dataclass(frozen=True)
class Sample:
    """One input, and where it came from."""

    inputs: Inputs
    source: str
    row: int | None
    name: str | None = None
    """What the user calls an image or a recording."""
    file: Path | None = None
    """Where that can be read now."""
    file_key: ClassVar[str | None] = None
    """The input that names the folder's copy of it,"""
    file_home: ClassVar[str] = ""
    """and where in the folder that is."""
    pictured: ClassVar[bool] = False

    @property
    def key(self) -> frozenset[tuple[str, object]]:
        return frozenset(self.inputs.items())

    @property
    def content(self) -> object:
        """Equal for samples that are the same to a model, however a file divides them."""
        return self.key

    @property
    def id(self) -> str:
        """The same for an input in every folder. The letter keeps spreadsheets from rounding it."""
        return "p" + hashlib.sha256(json.dumps(sorted(self.key)).encode()).hexdigest()[:16]

    @property
    def cells(self) -> Inputs:
        """The input for another program to read."""
        path = {self.file_key: str(self.file.resolve())} if self.file_key and self.file else {}
        return {**self.inputs, **path}

    @property
    def where(self) -> str:
        return self.source if self.row is None else f"{self.source}, row {self.row}"

    @property
    def texts(self) -> tuple[str, ...]:
        """The input for a person to read."""
        return tuple(map(text_of, [self.name] if self.name else self.inputs.values()))

    def __str__(self) -> str:
        return f'{printable(self.where, 200)} "{printable(" | ".join(self.texts))}"'


@dataclass(frozen=True)
class Answer:
    """What a pin asks of a model. A task defines its own kinds, each with a ``__str__``.

    The fields are the keys that a folder stores: JSON's values, with tuples for lists.
    """

    exact: ClassVar[bool] = True
    """Whether a model that meets it says just this, so that a report need not ask the model."""
    numeric: ClassVar[bool] = False
    categorical: ClassVar[bool] = False
    """Whether it is one of a few that many inputs share."""
    nothing: ClassVar[str] = ""
    """What a user writes where the right answer is that there is none."""

    @property
    def group(self) -> object:
        """Only answers of one group may share a set of pins."""
        return None

    def is_met_by(self, prediction: "Prediction") -> bool:
        return prediction.answer == self

    def contradicts(self, other: "Answer") -> bool:
        return other != self

    def shown(self, sample: Sample, text: str) -> str:
        """In the report, where a model said it as ``text``."""
        return text

    def marked(self, sample: Sample) -> Sequence[Marked]:
        """The input in the report, with the place of this answer highlighted."""
        cut = (text if len(text) <= SHOWN else f"{text[: SHOWN - 1]}…" for text in sample.texts)
        return [[(text, None)] for text in cut]


@dataclass(frozen=True)
class Prediction:
    answer: Answer
    text: str
    probability: float | None = None
    whole: bool = True
    """False if the model was stopped before it had ended."""
    scores: tuple[float, ...] = ()
    """Of the candidates, where the answer is an order."""

    def differs(self, other: "Prediction") -> bool:
        """A number does once it has moved by more than its tolerance."""
        return not self.answer.is_met_by(other) if self.answer.numeric else self.text != other.text


@dataclass(frozen=True)
class Plane:
    """What an old model and a new one answer on a grid through a region, and around it."""

    axes: Sequence[str]
    grids: Sequence[Sequence[Sequence[str]]]
    wanted: Sequence[str]


@dataclass(frozen=True)
class Pin:
    sample: Sample
    answer: Answer
    recorded: bool = False
    """Whether the answer was taken from the model, and not stated by the user."""
    round: int = 0
    """The round that added it to a folder; 0 until one has."""
    confidence: float = 0.0
    """The probability that its answer must have, if one was promised."""
    partition: str = field(default="", compare=False, repr=False)
    """Of a region: the boxes of its last proof."""

    @property
    def key(self) -> tuple[object, Answer]:
        return self.sample.key, self.answer

    def __str__(self) -> str:
        since = f", pinned in round {self.round}" if self.round else ""
        return f"{self.sample} -> {printable(str(self.answer))}{since}"
