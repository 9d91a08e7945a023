"""Sets of pins bound to a model, numbered straight through."""

import copy
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from pintune._errors import RowError
from pintune._inputs.numbering import Numbering
from pintune._model import language
from pintune._model.feed import Runner
from pintune._model.probe import Traits
from pintune._model.rows import Rows
from pintune._pins.base import PinRef, PinSet
from pintune._progress import Progress

# Each backward pass writes a gradient the size of the model, so it is worth more padding.
ENOUGH_FOR_GRADIENTS = 640  # Tokens.


def named(role: str, sets: list[PinSet]) -> dict[str, PinSet]:
    """Sets by the names that messages give them."""
    return {role if len(sets) == 1 else f"{role}[{i}]": pins for i, pins in enumerate(sets)}


class Board:
    """Measures pins on the model as it is now. Empty sets are passed over."""

    def __init__(self, runner: Runner, sets: Mapping[str, PinSet], progress: Progress) -> None:
        self.progress = progress
        self.names = list(sets)
        self.positions = [i for i, pins in enumerate(sets.values()) if len(pins)]
        self.sizes = [len(pins) for pins in sets.values()]
        self.sets: list[PinSet] = []
        self.traits: list[Traits] = []
        for name, pins in sets.items():
            if len(pins):
                try:
                    pins._check(runner.call.model)
                    self.traits.append(runner.traits(pins._inputs))
                    self.sets.append(pins._bind(self.traits[-1]))
                except ValueError as error:
                    raise ValueError(f"{name}: {error}") from error
        self.numbering = Numbering([len(pins) for pins in self.sets])
        # After many rounds there are many small sets. Neighbours of one form are scored as one.
        self._scorers = [_as_one(list(alike)) for _, alike in groupby(self.sets, _form)]
        self._scoring = Numbering([len(pins) for pins in self._scorers])
        self.feeds = runner.feeds([pins._inputs for pins in self.sets])
        self._model, self._budget = runner.call.model, runner.budget
        # Whether the last word on some pins is the model's generate().
        self.decodes = (
            runner.call.forward is None
            and hasattr(self._model, "generate")
            and any(pins._inputs.structure == language.CONTINUATION for pins in self.sets)
        )

    def __len__(self) -> int:
        return self.numbering.total

    def refs(self, pins: Tensor, first_set: int = 0) -> list[PinRef]:
        """Sets count from ``first_set``."""
        which, rows = self.numbering.locate(pins)
        pairs = zip(which.tolist(), rows.tolist(), strict=True)
        return [PinRef(self.positions[number] - first_set, row) for number, row in pairs]

    def subsets(self, pins: Tensor) -> Iterator[tuple[PinSet, Tensor]]:
        """What each set has of ``pins``, with their numbers. Sets that have none are left out."""
        for number, at, rows in self.numbering.split(pins):
            yield self.sets[number][rows], pins[at]

    def describe(self, pins: Tensor, most: int = 6) -> str:
        words = [f"{self.names[ref.set]} row {ref.row}" for ref in self.refs(pins[:most])]
        return ", ".join(words) + (f" and {len(pins) - most} more" if len(pins) > most else "")

    def spread(self, per_set: list[float]) -> Tensor:
        """One value per set, repeated for each of its pins."""
        values = torch.tensor(per_set, dtype=torch.float64)
        return values.repeat_interleave(torch.tensor(self.numbering.sizes, dtype=torch.long))

    def slack(self, pins: Tensor, *, real: bool = False, most: int | None = None) -> Tensor:
        """Each pin's slack: positive if it holds, and −∞ if its outputs aren't finite."""
        slack = torch.empty(len(pins), dtype=torch.float64)
        rest = torch.ones(len(pins), dtype=torch.bool)
        if real and self.decodes and (texts := self.continued(pins)):
            at = list(texts)
            slack[at] = self._budget.fitting(partial(self._decoded, list(texts.values()), most))
            rest[at] = False
            self.progress.advance(len(at))
        positions = rest.nonzero()[:, 0]
        for part in self.sweep(pins[positions], real, most):
            slack[positions[part.at]] = part.slack()
            self.progress.advance(len(part.at))
        return slack

    def require_sound(self, pins: Tensor, slack: Tensor) -> Tensor:
        if len(bad := pins[slack == -math.inf]):
            raise ValueError(f"the model's output is NaN or infinite for {self.describe(bad)}")
        return slack

    def continued(self, pins: Tensor) -> dict[int, language.Continued]:
        """The prompt and the completion of those ``pins`` that have them, by position."""
        texts: dict[int, language.Continued] = {}
        for number, at, rows in self.numbering.split(pins):
            texts.update(zip(at.tolist(), self.sets[number]._continued(rows), strict=False))
        return texts

    def _decoded(self, texts: list[language.Continued], most: int | None) -> Tensor:
        most = most or max(1, int(language.DECODING_ROWS * self._budget.share))
        slack = torch.empty(len(texts), dtype=torch.float64)
        for at in language.alike([prompt for prompt, _ in texts], most):
            slack[at] = language.decoded_slack(self._model, [texts[i] for i in at])
        return slack

    def read(self, pins: Tensor, known: "Reading | None" = None) -> "Reading":
        """Run a few pins, and keep their outputs.

        ``known`` has some of them at these same weights. The pins must then be ascending.
        """
        if known is None:
            parts = list(self.sweep(pins, False, None))
        else:
            old, new = torch.searchsorted(pins, known.pins), ~torch.isin(pins, known.pins)
            parts = [replace(part, at=old[part.at]) for part in known._batches]
            for part in self.sweep(pins[new], False, None):
                parts.append(replace(part, at=new.nonzero()[part.at, 0]))
        slack = torch.empty(len(pins), dtype=torch.float64)
        for part in parts:
            slack[part.at] = part.slack()
        return Reading(pins, slack, parts)

    @torch.enable_grad()
    def differentiable(self, pins: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Batches of positions in ``pins``, and their flat outputs in float64, with their graph."""
        for feed, positions, samples in self.feeds.split(pins):
            for batch in feed.batches(samples, feed.tokens, enough=ENOUGH_FOR_GRADIENTS):
                outputs = feed.run(samples[batch]).reshape(len(batch), -1)
                yield positions[batch], outputs.cpu().double()

    def sweep(self, pins: Tensor, real: bool, most: int | None) -> Iterator["_Batch"]:
        for feed, positions, samples in self.feeds.split(pins):
            try:
                for batch, outputs in feed.sweep(samples, real=real, most=most):
                    at, flat = positions[batch], outputs.reshape(len(batch), -1)
                    for number, own, rows in self._scoring.split(pins[at]):
                        yield _Batch(self._scorers[number], at[own], rows, flat[own].double())
            except RowError as error:
                pin = self.describe(pins[positions[samples == error.row]])
                raise ValueError(f"{pin}: {error.cause}") from error


def _form(pins: PinSet) -> tuple[Any, ...]:
    own = "_inputs", "y", "recorded", "_memo", "_tokenizer"
    settings = {name: value for name, value in vars(pins).items() if name not in own}
    return type(pins), pins.y.shape[1:], pins.y.dtype, settings


def _as_one(sets: list[PinSet]) -> PinSet:
    """A set with the answers of all ``sets``. Only its answers may be used."""
    if len(sets) == 1:
        return sets[0]
    joined = copy.copy(sets[0])
    joined.y = torch.cat([pins.y for pins in sets])
    return joined


@dataclass(frozen=True, eq=False)
class _Batch:
    pins: PinSet
    at: Tensor
    rows: Tensor
    outputs: Tensor

    def slack(self) -> Tensor:
        slack = self.pins._slack(self.outputs, self.rows)
        # A logit of −∞ is how models rule a class out. It shows in the slack if it matters.
        sound = (self.outputs.amax(1) < math.inf) & ~slack.isnan()
        return slack.where(sound, -math.inf)


@dataclass(frozen=True, eq=False)
class Reading:
    """The outputs of some pins at one setting of the weights."""

    pins: Tensor
    slack: Tensor
    _batches: list[_Batch]

    def rows(self, below: Tensor, rivals: Tensor) -> Rows:
        """The rows with less slack than ``below``. Their samples are positions in ``pins``."""
        parts = []
        for batch in self._batches:
            rows = batch.pins._rows(batch.outputs, batch.rows, below[batch.at], rivals[batch.at])
            parts.append(rows.on(batch.at[rows.sample]))
        return Rows.join(parts)

    def values(self, rows: Rows) -> Tensor:
        if len({batch.outputs.shape[1] for batch in self._batches}) == 1:
            place = torch.cat([batch.at for batch in self._batches]).argsort()
            outputs = torch.cat([batch.outputs for batch in self._batches])
            return rows.on(place[rows.sample]).read(outputs)
        values = torch.empty(len(rows), dtype=torch.float64)
        for batch in self._batches:
            place = torch.full((len(self.pins),), -1)
            place[batch.at] = torch.arange(len(batch.at))
            local = rows.on(place[rows.sample])
            inside = local.sample >= 0
            values[inside] = local[inside].read(batch.outputs)
        return values
