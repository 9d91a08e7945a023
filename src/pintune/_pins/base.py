"""What every kind of pin provides. docs/pin-kinds.md describes the public part."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from pintune._files import digest
from pintune._inputs.arrays import MASK, as_samples
from pintune._inputs.inputs import Inputs, Streamed
from pintune._inputs.readers import Items, reader_of
from pintune._model.calling import Caller
from pintune._model.probe import Traits
from pintune._model.readout import Readout
from pintune._runtimes.base import Runtime
from pintune._runtimes.eager import Eager

Set = TypeVar("Set", bound="PinSet")
KINDS: dict[str, type["PinSet"]] = {}
NOT_PINNED = -100


class PinRef(NamedTuple):
    """One pin: the position of its set, and its row there."""

    set: int
    row: int


@dataclass(frozen=True)
class Clearance:
    """How far inside its bounds a pin should sit, in the units of its slack."""

    aim: float  # Of a fix.
    usual: float  # The most that a pin which holds aims to keep.
    noise: float  # Less slack than this may not survive another batch size.
    limit: float = math.inf  # No pin can have more slack than this.
    forgiven: float = 0.0  # A kept pin that misses by less is a near tie: it is kept, and mended.
    obstacle: str = ""  # A sentence on what may keep them from holding, whatever the weights.
    crowded: bool = False  # Many such pins hold by less than the error of a step.


class PinSet(Readout, ABC):
    """Inputs ``x`` with the answers ``y`` that a model must give them.

    ``recorded`` tells answers read from a model from answers that someone stated.
    ``pins[rows]`` is the set of those rows. ``x`` may be a memory map or a ``Dataset``, which is
    read as needed; a dataset of ``(x, y)`` pairs needs no ``y``.

    A new kind of pin is a subclass with ``margins``. It may also set:

    Attributes:
        kind: Its name in a file of pins. Without one it can't be saved.
        headroom: The margin that a fix aims for by default.
        per_token: The second axis of ``y`` and of the outputs follows the tokens of ``x``. Both
            may then be cut to a batch's longest sequence, and −100 in ``y`` must pin nothing.
    """

    kind: ClassVar[str | None] = None
    headroom: ClassVar[float] = 0.5
    _leeway = 0.0  # How far a server's own preprocessing may move a margin.
    _probabilistic = False  # It has `_odds`.
    _sets_of_inputs = False  # Each pin stands for many, and a call's confidence passes it by.
    _writes: ClassVar[bool] = False  # Its answers are decoded, a token at a time.
    _padding: ClassVar[int] = NOT_PINNED
    _joinable: ClassVar[bool] = False  # `settings` tell all. A subclass must say so again.
    _confidence: Tensor | None = None

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        own = vars(cls)
        cls._joinable = own.get("_joinable", False)
        if kind := own.get("kind"):
            known = KINDS.setdefault(kind, cls)
            if (known.__module__, known.__qualname__) != (cls.__module__, cls.__qualname__):
                raise ValueError(f"the kind {kind!r} is taken by {known.__qualname__}")
            KINDS[kind] = cls
        elif "margins" in own:
            cls.kind = None  # Under its parent's name it would load as another promise.
        if "margins" in own:
            cls._probabilistic = "_odds" in own
            cls._odds = own.get("_odds", Readout._odds)  # type: ignore[method-assign]

    def __init__(self, x: Any, y: Any = None, *, recorded: bool = False) -> None:
        if y is None:
            x, y = _with_answers(x)
        self._inputs = Inputs.of(x)
        self.y = as_samples(y, "y").cpu()
        self.recorded = bool(recorded)
        if len(self.y) != len(self._inputs):
            raise ValueError(f"x has {len(self._inputs)} rows but y has {len(self.y)}")

    @abstractmethod
    def margins(self, outputs: Tensor, y: Tensor) -> Tensor:
        """``(samples, ...)``, differentiable: a pin holds when all its margins are above zero.

        ``outputs`` are the model's for some samples, in float64 on the CPU, and ``y`` their rows.
        """

    def settings(self) -> dict[str, Any]:
        """The constructor's arguments beside ``x``, ``y`` and ``recorded``, fit for JSON."""
        return {}

    def check(self, shape: tuple[int, ...]) -> None:
        """Raise ``ValueError`` if the pins don't suit one sample's outputs of this shape.

        With ``per_token``, the number of tokens is given as −1.
        """
        return

    def agrees(self, y: Tensor, other: Tensor) -> bool:
        """Can one input have both answers, each a row of ``y``?"""
        return y.shape == other.shape and bool((y == other).all())

    @property
    def x(self) -> Any:
        return self._inputs.assemble(self._inputs.take(slice(None)))

    @property
    def confidence(self) -> Tensor:
        """The probability that each pin's answer must have; zero where none was promised."""
        return torch.zeros(len(self)).double() if self._confidence is None else self._confidence

    @property
    def _checks_confidence(self) -> bool:
        return self._probabilistic

    @property
    def _fields(self) -> tuple[str, ...]:
        """Tensors with an entry for each pin."""
        return ("y",) if self._confidence is None else ("y", "_confidence")

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self: Set, rows: Any) -> Set:
        index = np.arange(len(self))[rows.cpu().numpy() if isinstance(rows, Tensor) else rows]
        picked = torch.from_numpy(np.array(index).reshape(-1))
        subset = copy.copy(self)
        subset._inputs = self._inputs.subset(picked)
        for name in self._fields:
            setattr(subset, name, getattr(self, name)[picked])
        return subset

    def __repr__(self) -> str:
        settings = "".join(f", {key}={value}" for key, value in self.settings().items())
        return f"{type(self).__name__}({len(self)} pins{settings}, recorded={self.recorded})"

    @classmethod
    def _restore(cls, inputs: Inputs, y: Tensor, **settings: Any) -> "PinSet":
        return cls(inputs, y, **settings)

    def _extras(self) -> dict[str, Any]:
        """What ``_restore`` takes beside the settings: tensors, and lists for JSON."""
        return {}

    def _resume(self, partitions: Sequence[str]) -> None:
        """Let each pin's next proof start from that of an earlier one."""
        return

    def _absorb(self, other: "PinSet") -> None:
        """Take what ``other`` knows beside its tensors, as the two become one set."""
        return

    def _record(self, call: Caller, x: Any) -> "PinSet":
        """Pins like these, on what a model answers to ``x``."""
        raise ValueError(
            f"for {type(self).__name__}, pass a set of pins that was recorded on the model"
        )

    def _differs(self, other: "PinSet", row: int) -> bool:
        """Whether another ``_record`` of the same inputs has another answer there."""
        return not self._agrees(row, other, row, strict=True)

    def _shown(self, row: int) -> Any:
        return _unpadded(self, row).tolist()

    def _fingerprint(self) -> str:
        """Differs between sets with other inputs or answers."""
        fields = {name: getattr(self, name) for name in self._fields}
        return digest({"x": self._inputs.checksums(), **fields})

    def _for(self, model: nn.Module) -> "PinSet":
        """These pins as ``model`` is to be given them. Raises if it can't be."""
        return self

    def _promised(self, call: Caller, *, taught: bool) -> "PinSet":
        """These pins with all that they are to promise on this model, as fixes or as kept ones."""
        return self

    def _bind(self: Set, traits: Traits) -> Set:
        """This set, checked against a model's outputs and with its defaults filled in."""
        self.check(traits.shape)
        return self

    def _runtime(self, call: Caller) -> Runtime:
        """How users serve this kind of answer."""
        return Eager()

    def _margins(self, outputs: Tensor, rows: Tensor) -> Tensor:
        margins = self.margins(outputs, self._answers(outputs, rows))
        if margins.shape[:1] != rows.shape:
            raise ValueError(
                f"{type(self).__name__}.margins gave shape {tuple(margins.shape)} for "
                f"{len(rows)} samples; it must have the samples first"
            )
        return margins

    def _values(self, outputs: Tensor, rows: Tensor) -> Tensor:
        """A promised confidence is one more rival of each answer."""
        margins = self._margins(outputs, rows)
        if self._confidence is None or (odds := self._odds(outputs, rows)) is None:
            return margins
        least = self._confidence[rows].logit().view(-1, *[1] * (odds.ndim - 1))
        return torch.cat([margins, (odds - least)[..., None]], -1)

    def _answers(self, outputs: Tensor, rows: Tensor) -> Tensor:
        y, tokens = self.y[rows], outputs.shape[1:2].numel()
        if self.per_token and (tokens > y.shape[1] or (y[:, tokens:] != self._padding).any()):
            raise ValueError(f"y is for {y.shape[1]} tokens, but the model gives {tokens}")
        return y[:, :tokens] if self.per_token else y

    def _clearance(self, traits: Traits, headroom: float | None) -> Clearance:
        # A margin is mostly the difference of two outputs.
        noise = max(2 * traits.noise, self._leeway)
        aim = self.headroom if headroom is None else headroom
        return Clearance(max(aim, 2 * noise), max(min(aim, self.headroom), 2 * noise), noise)

    def _agrees(self, row: int, other: "PinSet", other_row: int, *, strict: bool) -> bool:
        """Can one output satisfy both pins? With ``strict``, not counting on any tolerance."""
        if other._banded:
            return other._agrees(other_row, self, row, strict=strict)
        related = isinstance(other, type(self)) or isinstance(self, type(other))
        return not related or self.agrees(_unpadded(self, row), _unpadded(other, other_row))


def from_tensors(kind: type[Set], inputs: Any, y: Tensor, recorded: bool = False) -> Set:
    """For a kind whose constructor takes texts."""
    pins = object.__new__(kind)
    PinSet.__init__(pins, inputs, y, recorded=recorded)
    return pins


def with_confidence(pins: Set, confidence: float | Tensor) -> Set:
    """These pins, each held to at least its ``confidence`` too. Zero promises nothing."""
    values = torch.as_tensor(confidence, dtype=torch.float64).expand(len(pins))
    promising = copy.copy(pins)
    promising._confidence = values.maximum(pins.confidence)
    return promising


def _unpadded(pins: PinSet, row: int) -> Tensor:
    if not pins.per_token or pins._inputs.mask is None:
        return pins.y[row]
    return pins.y[row][pins[row].x[MASK][0].cpu() != 0]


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
