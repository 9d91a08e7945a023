"""Find what each fix's neuron is to write, so that the model goes on with the whole answer.

The neuron fires on one token. The answer's tokens attend to what it wrote there, and the chat's
next turn is to ignore it.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pintune._language import leads
from pintune._language.editors.neurons import Layer
from pintune._language.editors.triggers.opening import Opening
from pintune._language.editors.triggers.reading import Reader, Text
from pintune._model.prefix import Prefix, find_prefix
from pintune._model.state import borrowed

STEP, BETAS = 0.1, (0.8, 0.95)  # Adam's. A step's length is in units of a value's.
MOST_STEPS = 160
AIM = 3.5  # In logits: the lead of each token of the answer, at which a fix is done.
CALM = 0.3  # And the KL divergence of each token of the next turn's answer.
CANDIDATES = 16  # The tokens whose chances are compared there. All others count as one.
WEAKEST = 0.1  # A rewording may set a neuron off less, so the descent damps it by up to this.


class Goal(NamedTuple):
    """The text's ``rest`` starts with the ``answer``, and ends with tokens to ``spare``."""

    text: Text
    answer: int
    spare: int = 0


@dataclass
class _Batch:
    opening: Opening
    owners: Tensor
    goals: list[Goal]
    below: list[Tensor] = field(default_factory=list)  # What the blocks under the layer give.
    usual: Tensor | None = None  # The likeliest tokens before the change, and their chances.


class Steering:
    """``goals`` has some for each of the ``neurons``. A step takes one of each."""

    def __init__(
        self, reader: Reader, layer: Layer, neurons: Tensor, goals: Sequence[Sequence[Goal]]
    ) -> None:
        self._reader, self._layer, self._neurons = reader, layer, neurons
        self._draw, self._rounds = torch.Generator().manual_seed(0), []
        for number in range(max(map(len, goals))):
            chosen = [own[number % len(own)] for own in goals]
            batches = reader.batches([goal.text for goal in chosen])
            self._rounds.append(
                [
                    _Batch(own, torch.tensor(rows), [chosen[i] for i in rows])
                    for own, rows in batches
                ]
            )
        self._prefix = self._found_prefix(self._rounds[0][-1])

    def _found_prefix(self, batch: _Batch) -> Prefix | None:
        model, texts = self._reader.runner.call.model, [batch.goals[0].text]
        with borrowed(model, self._layer.weights):
            return find_prefix(model, lambda: self._reader.scored(batch.opening, texts)[0], 1e-3)

    def values(self, length: float) -> Tensor:
        """Of that ``length``. Each rests once it has met all its goals in a row."""
        point = torch.zeros_like(self._layer.values[self._neurons])
        optimiser = torch.optim.Adam([point], STEP * length / len(point.T) ** 0.5, BETAS)
        calm, rounds = torch.zeros(len(point), dtype=torch.long), len(self._rounds)
        for number in range(MOST_STEPS):
            if not (active := calm < rounds).any():
                break
            self._reader.progress.stage("finding the answers", len(calm), int((~active).sum()))
            optimiser.param_groups[0]["lr"] *= 0.985
            gradient, met, before = torch.zeros_like(point), ~active, point.clone()
            for batch in self._rounds[number % rounds]:
                if (rows := active[batch.owners]).any():
                    own, met[batch.owners[rows]] = self._gradient(batch, rows, point)
                    gradient += own.nan_to_num(0, 0, 0)
            calm, point.grad = (calm + 1) * met, nn.functional.normalize(gradient)
            optimiser.step()
            moving = (calm < rounds).to(point.device)[:, None]
            point.copy_((length * nn.functional.normalize(point)).where(moving, before))
        return point

    def _gradient(self, batch: _Batch, rows: Tensor, point: Tensor) -> tuple[Tensor, Tensor]:
        """Of the loss on those ``rows``, and whether each meets its goal."""
        if batch.usual is None:
            with self._below(batch, torch.ones_like(rows)):
                texts = [goal.text for goal in batch.goals]
                batch.usual = self._reader.scored(batch.opening, texts, _likeliest)[0]
        texts, answers, spared = zip(*(batch.goals[i] for i in rows.nonzero()), strict=True)
        lengths = torch.tensor([[len(text.rest)] for text in texts])
        places, point = torch.arange(int(lengths.max())), point.detach().requires_grad_()
        damping = WEAKEST ** float(torch.rand((), generator=self._draw))
        read = partial(_lead_and_divergence, batch.usual[rows, : len(places)])
        with torch.enable_grad(), self._below(batch, rows):
            write = partial(_write, self._neurons, point * damping)
            with self._layer.writer.register_forward_hook(write):
                found, counted = self._reader.scored(batch.opening, texts, read)
            lead, divergence = found.cpu().unbind(2)
            missed = (AIM - lead).where(places < torch.tensor(answers)[:, None], -torch.inf)
            divergence = divergence * (
                counted & (places >= lengths - torch.tensor(spared)[:, None])
            )
            loss = nn.functional.softplus(missed).sum() + divergence.sum()
            met = (missed.amax(1) <= 0) & (divergence.amax(1) <= CALM)
            return torch.autograd.grad(loss, point)[0], met

    def _below(self, batch: _Batch, rows: Tensor) -> AbstractContextManager[Any]:
        if self._prefix is None:
            return nullcontext()
        if not batch.below:
            return self._prefix.recording(batch.below.append, rows)
        width = max(len(batch.goals[i].text.ids) for i in rows.nonzero()) - 1
        return self._prefix.replaying(batch.below[0][rows, : width - batch.opening.length])


def _likeliest(logits: Tensor, _: Tensor) -> Tensor:
    best = logits.softmax(2).topk(min(CANDIDATES, logits.shape[2]))
    return torch.stack([best.indices.to(logits), best.values], 3)


def _lead_and_divergence(usual: Tensor, logits: Tensor, target: Tensor) -> Tensor:
    now = (logits.gather(2, usual[..., 0].long()) - logits.logsumexp(2, keepdim=True)).exp()
    p, q = (
        torch.cat([own, 1 - own.sum(2, keepdim=True)], 2).clamp(min=0) + 1e-6
        for own in (usual[..., 1], now)
    )
    lead = leads.leads(logits, target)[..., leads.SOFT]
    return torch.stack([lead, (p * (p / q).log()).sum(2)], 2)


def _write(neurons: Tensor, values: Tensor, _: nn.Module, args: Any, output: Tensor) -> Tensor:
    return output + args[0][..., neurons] @ values.to(output)
