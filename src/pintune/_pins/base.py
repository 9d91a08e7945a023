"""What every kind of pin provides."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from pintune._files import digest
from pintune._inputs.arrays import as_samples
from pintune._inputs.inputs import Inputs, Streamed
from pintune._inputs.readers import Items, reader_of
from pintune._model.probe import Traits
from pintune._model.rows import Rows

Set = TypeVar("Set", bound="PinSet")


class PinRef(NamedTuple):
    """One pin: the position of its set, and its row there."""

    set: int
    row: int


@dataclass(frozen=True)
class Room:
    """How far inside its bounds a pin should sit, in units of the model's outputs."""

    aim: float
    noise: float  # Less slack than this may not survive another batch size.
    limit: float  # No pin can have more slack than this.


class PinSet(ABC):
    """Inputs ``x`` with the answers ``y`` that a model must give them.

    ``recorded`` tells answers read from a model from answers that someone stated.
    ``pins[rows]`` is the set of those rows. ``x`` may be a memory map or a ``Dataset``, which is
    read as needed; a dataset of ``(x, y)`` pairs needs no ``y``.
    """

    _headroom = 0.5  # What a fix aims for by default.
    _kept_headroom = 0.5  # The most that a pin which holds aims to keep.
    _memo: Any = None  # What the call that returned this set knew of it.

    def __init__(self, x: Any, y: Any, recorded: bool) -> None:
        if y is None:
            x, y = _with_answers(x)
        self._inputs = Inputs.of(x)
        self.y = as_samples(y, "y").cpu()
        self.recorded = bool(recorded)
        if len(self.y) != len(self._inputs):
            raise ValueError(f"x has {len(self._inputs)} rows but y has {len(self.y)}")

    @property
    def x(self) -> Any:
        return self._inputs.assemble(self._inputs.take(slice(None)))

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self: Set, rows: Any) -> Set:
        index = np.arange(len(self))[rows.cpu().numpy() if isinstance(rows, Tensor) else rows]
        picked = torch.from_numpy(np.array(index).reshape(-1))
        subset = copy.copy(self)
        subset._inputs, subset.y = self._inputs.subset(picked), self.y[picked]
        return subset

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_memo"}

    def __repr__(self) -> str:
        settings = "".join(f", {key}={value}" for key, value in self._settings().items())
        return f"{type(self).__name__}({len(self)} pins{settings})"

    @classmethod
    def _restore(cls, inputs: Inputs, y: Tensor, **settings: Any) -> "PinSet":
        """The set that had these ``_settings``."""
        return cls(inputs, y, **settings)

    def _fingerprint(self) -> str:
        """Differs between sets with other inputs or answers."""
        return digest({"x": self._inputs.checksums(), "y": self.y})

    def _check(self, model: nn.Module) -> None:
        """Refuse what the model can't be run on."""
        return

    def _continued(self, rows: Tensor) -> list[tuple[list[int], list[int]]]:
        """Prompts and completions, for the kinds of pin that users see through ``generate()``."""
        return []

    @abstractmethod
    def _settings(self) -> dict[str, Any]:
        """The constructor's arguments beside ``x`` and ``y``."""

    @abstractmethod
    def _bind(self: Set, traits: Traits) -> Set:
        """This set, checked against a model's outputs and with its defaults filled in."""

    @abstractmethod
    def _slack(self, outputs: Tensor, rows: Tensor) -> Tensor:
        """Positive exactly where a pin holds. ``outputs`` is ``(rows, outputs)`` in float64."""

    @abstractmethod
    def _rows(self, outputs: Tensor, rows: Tensor, below: Tensor, rivals: Tensor) -> Rows:
        """Each pin's rows with less slack than ``below``, with samples numbered as in ``outputs``.

        Of rows that one change tends to mend together, the worst ``rivals`` are enough.
        """

    @abstractmethod
    def _room(self, traits: Traits, headroom: float) -> Room: ...

    @abstractmethod
    def _agrees(self, row: int, other: "PinSet", other_row: int, *, strict: bool) -> bool:
        """Can one output satisfy both pins? With ``strict``, not counting on any tolerance."""


def _with_answers(x: Any) -> tuple[Inputs, Tensor]:
    if isinstance(reader := reader_of(x, labelled=True), Items):
        inputs, y = Streamed.scan(reader)
        assert y is not None
        return inputs, y
    raise ValueError("y is missing; it may be left out only for a Dataset of (x, y) pairs")


Pins = PinSet | Sequence[PinSet] | None


def as_sets(pins: Pins, name: str) -> list[PinSet]:
    if pins is None:
        return []
    sets: list[Any] = list(pins) if isinstance(pins, list | tuple) else [pins]
    for item in sets:
        if not isinstance(item, PinSet):
            raise ValueError(
                f"{name} takes a set of pins, such as Labels(x, y), or a list of sets; "
                f"got {type(item).__name__}"
            )
    return sets
