"""What the kinds share that pin a model's tokens, by each one's lead over its rivals."""

import copy
import math
from abc import abstractmethod
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from pintune._model.budget import Budget
from pintune._model.calling import Caller
from pintune._model.evaluator import Runner
from pintune._model.probe import Traits
from pintune._model.readout import Readout
from pintune._model.rows import Rows
from pintune._model.state import borrowed
from pintune._pins.base import Clearance, PinSet
from pintune._pins.bound import BoundPins
from pintune._pins.clashes import Clashes, clashes_of, settled

NO_TOKEN = -1
RIVALS = 6
SOFT = RIVALS  # See `leads`.
SOFTNESS = 0.5  # In logits, like the next.
TIED = 0.5  # Between rivals.

Tokens = Sequence[int]


def leads(logits: Tensor, target: Tensor) -> Tensor:
    """``(samples, tokens, RIVALS + 2)``: by how much each target beats its best rivals.

    Then come its lead over a soft maximum of many rivals, and its own logit, which shows the scale
    of the rounding.
    """
    target = target[..., None]
    best = logits.detach().scatter(2, target, -math.inf).topk(min(64, logits.shape[2] - 1)).indices
    picked = logits.gather(2, torch.cat([target, best], 2))
    own, rivals = picked[..., :1], picked[..., 1:]
    soft = (rivals / SOFTNESS).logsumexp(2, keepdim=True) * SOFTNESS
    return torch.cat([own - rivals[..., :RIVALS], own - soft, own], 2)


def padded(rows: Sequence[Tokens], width: int, fill: int) -> Tensor:
    flat = torch.tensor([[*row, *[fill] * (width - len(row))] for row in rows], dtype=torch.long)
    return flat.view(len(rows), width)


def choices(row: int, context: Hashable, tokens: Tokens) -> Iterator[tuple[int, Hashable, int]]:
    """Each token after a hash of what came before. A collision only costs a look at ``_agrees``."""
    for token in tokens:
        yield row, context, token
        context = hash((context, token))


class Leads(Readout):
    """Outputs are not logits here, but their ``leads``. A shorter answer repeats its last token."""

    per_token = _causal = True
    _read = staticmethod(leads)  # What `_outputs` makes of logits and targets.

    def _telling(self, outputs: Tensor) -> Tensor:
        return outputs[..., SOFT]


class Generations(Leads, PinSet):
    """``y`` has the tokens, padded with −1."""

    headroom = 1.0
    _kept_headroom: ClassVar[float] = 0.1  # Most tokens of free text win by less than a label does.
    _padding, _writes = NO_TOKEN, True

    def margins(self, outputs: Tensor, y: Tensor) -> Tensor:
        return outputs[..., :-1]

    def _margins(self, outputs: Tensor, rows: Tensor) -> Tensor:
        return self.margins(outputs, self.y[rows])

    @abstractmethod
    def _choices(self) -> Iterator[tuple[int, Hashable, Hashable]]:
        """Rows, contexts and the tokens that they choose there."""

    def _counts(self, rows: Tensor) -> Tensor:
        """Of the positions in the outputs that aren't repeats."""
        return (self.y[rows] != NO_TOKEN).sum(1)

    def _slack(self, values: Tensor, rows: Tensor) -> Tensor:
        return values[..., 0].amin(1)

    def _rows(self, values: Tensor, rows: Tensor, below: Tensor, rivals: Tensor) -> Rows:
        """One soft row stands for all the rivals of a token, which keeps steps few and cheap.

        Where that keeps missing, tied rivals get a row each. They count by rank, so that a row
        stays the same while the tokens behind it change.
        """
        tokens = torch.arange(values.shape[1]) < self._counts(rows)[:, None]
        best, stubborn = values[..., :1], rivals[:, None, None] > 4 * RIVALS
        wanted = stubborn & (values < best + TIED)
        wanted[..., SOFT] = ~stubborn[..., 0]
        wanted &= best < below[:, None, None]
        sample, token, rival = (wanted & tokens[..., None]).nonzero(as_tuple=True)
        # The soft margin lies below the true one, and so does its bound.
        low = (values - best).clamp(max=0)[sample, token, rival]
        return Rows(sample, token * values.shape[2] + rival, low, low + math.inf)

    def _clearance(self, traits: Traits, headroom: float | None) -> Clearance:
        aim, noise = self.headroom if headroom is None else headroom, 2 * traits.noise
        aim, usual = max(aim, 2 * noise), max(min(aim, self._kept_headroom), 2 * noise)
        # A recorded near tie may fall the other way in another batch.
        return Clearance(aim, usual, noise, forgiven=noise * self.recorded, crowded=True)

    def _probabilities(self, model: nn.Module) -> list[float]:
        """Of each whole answer, by the model's plain softmax."""
        found = torch.empty(len(self), dtype=torch.float64)
        with borrowed(model):
            pins: Any = copy.copy(self._for(model))
            pins._read, rows = log_probabilities, torch.arange(len(self))
            counts = pins._counts(rows)
            first = counts - (pins.y != NO_TOKEN).sum(1)
            evaluator = Runner(Caller(model), Budget()).evaluator(pins._inputs, pins)
            for at, logs in evaluator.sweep(rows):
                places = torch.arange(logs.shape[1])
                counted = (places >= first[at, None]) & (places < counts[at, None])
                found[at] = logs[..., 0].double().where(counted, 0).sum(1)
        return found.exp().tolist()


@clashes_of.register(Generations)
def _in_one_context(_: object, bound: BoundPins, learned: int, replace: bool) -> Clashes:
    """Pins that choose different tokens after the same text."""
    made: dict[Hashable, dict[tuple[int, int, int], Hashable]] = {}
    for number, pins in enumerate(bound.sets):
        (first,) = bound.numbering.items([(number, 0)])
        for row, context, token in pins._choices() if isinstance(pins, Generations) else ():
            made.setdefault(context, {})[first + row, number, row] = token
    groups = ([*own] for own in made.values() if len({*own.values()}) > 1)
    return settled(groups, bound, learned, replace)


def log_probabilities(logits: Tensor, target: Tensor) -> Tensor:
    return logits.float().log_softmax(2).gather(2, target[..., None])
