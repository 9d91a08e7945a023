"""What the commands need of a model: its weights, its inputs, and what its outputs mean."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

from torch import nn

from pintune._cli.formats.pins import Sample
from pintune._cli.formats.table import Names, Table
from pintune._cli.integrations.options import Options
from pintune._cli.integrations.tasks import Task


class Encoder(Protocol):
    """From the rows of a table to the tensors that one model takes."""

    @property
    def kind(self) -> str: ...

    @property
    def chunk(self) -> int:
        """How many samples to encode at once where they need not all be in memory."""

    @property
    def label_column(self) -> str: ...

    def columns(self, options: Options) -> tuple[list[Names], list[Names]]:
        """The columns that hold an input: the required ones, and the optional ones."""

    def samples(self, table: Table, options: Options) -> list[Sample]:
        """One for each row. A row that is no input is a ``ValueError`` that names it."""

    def shapes(self, samples: Sequence[Sample], options: Options) -> Sequence[object]:
        """A key for each. Only samples with equal keys may be encoded together."""

    def encode(self, samples: Sequence[Sample], options: Options) -> Any:
        """The ``x`` of a set of pins."""

    def remarks(self, samples: Sequence[Sample]) -> list[str]:
        """What the user should know about how these are read."""


class Checkpoint(Protocol):
    @property
    def module(self) -> nn.Module: ...

    @property
    def encoder(self) -> Encoder: ...

    @property
    def task(self) -> Task: ...

    def relabelled(self, names: Sequence[str]) -> "Checkpoint":
        """With classes added at the end, or the last ones taken off. This one is used up.

        An added class is no input's answer yet, and taking it off again restores every bit.
        """

    def save(self, folder: Path) -> None: ...
