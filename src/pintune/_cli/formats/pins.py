"""Pins in the user's own terms: texts, images and label names, not tensors and indices.

That is what lets a model with another tokenizer, scaling or order of labels be held to them.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from pintune._cli.formats.cells import printable, text_of

Inputs = Mapping[str, str | float | None]


@dataclass(frozen=True)
class Sample:
    """One input, and where it came from."""

    inputs: Inputs
    source: str
    row: int | None
    name: str | None = None
    """What the user calls an image."""
    picture: Path | None = None
    """Where that image can be read now."""

    @property
    def key(self) -> frozenset[tuple[str, object]]:
        return frozenset(self.inputs.items())

    @property
    def where(self) -> str:
        return self.source if self.row is None else f"{self.source}, row {self.row}"

    @property
    def texts(self) -> tuple[str, ...]:
        """The input for a person to read: one entry, or two for a pair of texts."""
        if self.name is not None:
            return (self.name,)
        if self.inputs.keys() in ({"prompt"}, {"message"}):
            return tuple(map(text_of, self.inputs.values()))
        if "text" in self.inputs and self.inputs.keys() <= {"text", "text_pair"}:
            return tuple(map(text_of, self.inputs.values()))
        return (", ".join(f"{k}={text_of(v) or 'NA'}" for k, v in self.inputs.items()),)

    def __str__(self) -> str:
        return f'{printable(self.where, 200)} "{printable(" | ".join(self.texts))}"'


@dataclass(frozen=True)
class Label:
    """A class. ``index`` tells equal names apart, and serves models whose classes have none."""

    label: str
    index: int

    def __str__(self) -> str:
        return self.label


@dataclass(frozen=True)
class Tags:
    """All the classes that a multi-label model must give."""

    labels: tuple[str, ...]

    def __str__(self) -> str:
        return "|".join(self.labels) or "(none)"


@dataclass(frozen=True)
class Value:
    value: float
    tolerance: float

    def __str__(self) -> str:
        return f"{self.value:.7g} ± {self.tolerance:g}"


@dataclass(frozen=True)
class Completion:
    """What a language model must go on with."""

    completion: str
    end: bool = False
    """Whether it must stop there."""
    subject: str | None = field(default=None, compare=False)
    tokens: tuple[int, ...] | None = field(default=None, compare=False)
    """How the model spelt it, if it was recorded."""

    def __str__(self) -> str:
        return self.completion


Answer = Label | Tags | Value | Completion


@dataclass(frozen=True)
class Prediction:
    answer: Answer
    text: str
    probability: float | None = None

    def satisfies(self, wanted: Answer) -> bool:
        if isinstance(wanted, Value) and isinstance(self.answer, Value):
            return abs(self.answer.value - wanted.value) <= wanted.tolerance
        if isinstance(wanted, Completion) and isinstance(self.answer, Completion):
            # A prediction has a fixed number of tokens, so it may stop short of what is wanted.
            said = self.answer.completion[: len(wanted.completion)]
            stopped = self.text == wanted.completion or len(said) < len(wanted.completion)
            return wanted.completion.startswith(said) and (stopped or not wanted.end)
        return self.answer == wanted


@dataclass(frozen=True)
class Pin:
    sample: Sample
    answer: Answer
    recorded: bool = False
    """Whether the answer was taken from the model, and not stated by the user."""
    round: int = 0
    """The round that added it to a folder; 0 until one has."""

    @property
    def key(self) -> tuple[object, Answer]:
        return self.sample.key, self.answer

    def __str__(self) -> str:
        since = f", pinned in round {self.round}" if self.round else ""
        return f"{self.sample} -> {printable(str(self.answer))}{since}"
