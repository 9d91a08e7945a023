"""Find what each fix's neuron is to write, so that the model goes on with the whole answer.

The neuron fires on one token. The answer's tokens attend to what it wrote there, and the text after
the answer is to ignore it.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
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
from pintune._model.state import borrowed, device_of

STEP, DECAY, BETAS = 0.3, 0.95, (0.7, 0.95)  # Adam's. A step's length is in units of a value's.
LEAST_STEP = 0.04
MOST_STEPS = 120
AIM = 3.0  # In logits: the lead of each token of the answer, at which a fix is done.
CALM = 0.3  # And the mean KL divergence of the tokens after it, for the first steps.
CALMING_STEPS = 12
CANDIDATES = 32  # The likeliest tokens. The others are left out of the loss.
WEAKEST = 0.1  # A rewording may set a neuron off less, so the descent damps it by up to this.
SHORT_OPENING = 64  # Tokens. After a longer one, a cache for each text would take too much memory.
QUIET, QUIET_WEIGHT = -48.0, 0.005  # The drive that higher neurons are to stay below.
ROWS = 20  # Texts in a batch. They are cached as far as the shortest prompt allows.


class Goal(NamedTuple):
    """The text's ``rest`` starts with the ``answer``, and ends with tokens to ``spare``."""

    text: Text
    answer: int
    spare: int = 0

    @property
    def scored(self) -> list[int]:
        """The places that predict those tokens."""
        places = range(len(self.text.prompt) - 1, len(self.text.ids) - 1)
        return [*places[: self.answer], *places[len(places) - self.spare :]]


class Above(NamedTuple):
    """Earlier fixes' neurons in a higher layer. A value would set some of them off by chance."""

    layer: Layer
    gate: int
    neurons: Tensor


@dataclass
class _Batch:
    opening: Opening
    owners: Tensor
    goals: list[Goal]
    below: list[Tensor] = field(default_factory=list)  # What the blocks under the layer give.
    usual: list[Tensor] = field(default_factory=list)  # For each goal, today's log-probabilities.


class Steering:
    """``goals`` has as many for each of the ``neurons``. A step takes one of each."""

    def __init__(
        self,
        reader: Reader,
        layer: Layer,
        neurons: Tensor,
        goals: Sequence[Sequence[Goal]],
        above: Sequence[Above] = (),
    ) -> None:
        self._above = above
        self._reader, self._layer, self._neurons = reader, layer, neurons
        self._model: Any = reader.runner.call.model
        self._draw = torch.Generator().manual_seed(0)
        self._prefix: Prefix | None = None
        self._rounds = [[*self._batches(own)] for own in zip(*goals, strict=True)]
        with borrowed(self._model, layer.weights):
            first = partial(self._logits, self._rounds[0][-1], torch.tensor([0]))
            self._prefix = find_prefix(self._model, lambda: first()[1][:1], 1e-3)

    def _batches(self, goals: Sequence[Goal]) -> Iterator[_Batch]:
        texts = [goal.text._replace(rest=()) for goal in goals]
        for opening, rows in self._reader.batches(texts):
            for start in range(0, len(rows), ROWS):
                own, cached = rows[start : start + ROWS], opening
                if opening.length <= SHORT_OPENING:
                    end = min(texts[row].trigger for row in own)
                    cached = opening.extended(
                        [texts[row].prompt[opening.length : end] for row in own]
                    )
                yield _Batch(cached, torch.tensor(own), [goals[row] for row in own])

    def values(self, length: float) -> Tensor:
        """Of that ``length``. Each rests once it has met all its goals in a row."""
        point = torch.zeros_like(self._layer.values[self._neurons])
        unit = length / len(point.T) ** 0.5
        optimiser = torch.optim.Adam([point], unit, BETAS)
        calm, rounds = torch.zeros(len(point), dtype=torch.long), len(self._rounds)
        for number in range(MOST_STEPS):
            if not (active := calm < rounds).any():
                break
            self._reader.progress.stage("finding the answers", len(calm), int((~active).sum()))
            optimiser.param_groups[0]["lr"] = unit * max(LEAST_STEP, STEP * DECAY**number)
            gradient, met, before = torch.zeros_like(point), ~active, point.clone()
            for batch in self._rounds[number % rounds]:
                if len(rows := active[batch.owners].nonzero()[:, 0]):
                    own, said, calmed = self._gradient(batch, rows, point)
                    met[batch.owners[rows]] = said & (calmed | (number >= CALMING_STEPS))
                    gradient += own.nan_to_num(0, 0, 0)
            calm, point.grad = (calm + 1) * met, nn.functional.normalize(gradient)
            optimiser.step()
            moving = (calm < rounds).to(point.device)[:, None]
            point.copy_((length * nn.functional.normalize(point)).where(moving, before))
        return point

    def _gradient(
        self, batch: _Batch, rows: Tensor, point: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Of the loss on those ``rows``, and whether each says its answer and spares the rest."""
        if not batch.usual:
            logits = self._logits(batch, torch.arange(len(batch.goals)))[0]
            top = logits.log_softmax(1).topk(min(CANDIDATES, logits.shape[1]))
            pairs = torch.stack([top.indices.to(logits), top.values], 2)
            batch.usual += pairs.split([len(goal.scored) for goal in batch.goals])
        goals, usual = [batch.goals[i] for i in rows], torch.cat([batch.usual[i] for i in rows])
        marks = [
            (i, k < g.answer, g.text.ids[p + 1])
            for i, g in enumerate(goals)
            for k, p in enumerate(g.scored)
        ]
        owners, answer, target = torch.tensor(marks, device=point.device).T
        point, damping = (
            point.detach().requires_grad_(),
            WEAKEST ** float(torch.rand((), generator=self._draw)),
        )
        with torch.enable_grad():
            write = partial(_write, self._neurons, point * damping)
            with (
                self._layer.writer.register_forward_hook(write),
                self._muted(batch, rows) as drives,
            ):
                logits, states = self._logits(batch, rows)
            pick = partial(self._picked, logits, states)
            best = logits.detach().topk(usual.shape[1]).indices
            missed = (
                AIM - _lead(pick(target[:, None]), pick(best), best == target[:, None])
            ).where(answer > 0, -torch.inf)
            divergence = _divergence(usual, pick(usual[..., 0].long()), pick(best), best) * (
                answer == 0
            )
            loud = (torch.cat([point.new_zeros(len(goals), 0), *drives], 1) - QUIET).relu()
            loss = nn.functional.softplus(missed).sum() + divergence.sum()
            loss = loss + QUIET_WEIGHT * loud.sum()
            (gradient,) = torch.autograd.grad(loss, point)
        worst = missed.new_full((len(goals),), -torch.inf).scatter_reduce(0, owners, missed, "amax")
        total = torch.zeros_like(worst).index_add(0, owners, divergence).cpu()
        said = (worst <= 0) & (loud < -QUIET / 2).all(1)
        return gradient, said.cpu(), total <= CALM * torch.tensor([g.spare for g in goals])

    @contextmanager
    def _muted(self, batch: _Batch, rows: Tensor) -> Iterator[list[Tensor]]:
        """The higher neurons write nothing at the triggers. Gives their drives there."""
        places = [batch.goals[i].text.trigger - batch.opening.length for i in rows]
        at, drives = (torch.arange(len(rows)), torch.tensor(places)), list[Tensor]()

        def by_row(tokens: Tensor) -> Tensor:
            return tokens.view(len(rows), -1, tokens.shape[-1])  # OPT flattens them.

        def see(own: Above, _: nn.Module, args: Any) -> None:
            drives.append(own.layer.drive(own.gate, by_row(args[0])[at], own.neurons))

        def mute(own: Above, _: nn.Module, args: Any) -> tuple[Tensor]:
            activations = args[0].clone()
            by_row(activations)[at[0][:, None], at[1][:, None], own.neurons] = 0
            return (activations,)

        with ExitStack() as stack:
            for own in self._above:
                stack.enter_context(
                    own.layer.readers[0].register_forward_pre_hook(partial(see, own))
                )
                stack.enter_context(own.layer.writer.register_forward_pre_hook(partial(mute, own)))
            yield drives

    def _picked(self, logits: Tensor, states: Tensor, tokens: Tensor) -> Tensor:
        """Their logits, with a gradient that needn't pass through the whole vocabulary."""
        rows = self._model.get_output_embeddings().weight.detach()[tokens]
        return logits.gather(1, tokens) + (rows @ (states - states.detach())[..., None])[..., 0]

    def _logits(self, batch: _Batch, rows: Tensor) -> tuple[Tensor, Tensor]:
        """At the scored places of those ``rows``, and what the output layer made them from."""
        goals, skip, states = [batch.goals[i] for i in rows], batch.opening.length, []
        own = [goal.text.ids[skip:-1] for goal in goals]
        width = max(map(len, own))
        at = [i * width + place - skip for i, goal in enumerate(goals) for place in goal.scored]

        def pick(_: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor]:
            states.append(args[0].flatten(0, 1)[at])
            return (states[0].detach()[None],)

        mask = leads.padded([[1] * len(ids) for ids in own], width, 0)
        ids, device = leads.padded(own, width, 0), device_of(self._model)
        with (
            ExitStack() as stack,
            self._reader.runner.call.fresh.kept(),
            batch.opening.taken_as_read(rows),
        ):
            stack.enter_context(self._model.get_output_embeddings().register_forward_pre_hook(pick))
            if self._prefix and batch.below:
                stack.enter_context(self._prefix.replaying(batch.below[0][rows, :width]))
            elif self._prefix:
                stack.enter_context(self._prefix.recording(batch.below.append, rows))
            output = self._model(
                input_ids=ids.to(device), attention_mask=mask.to(device), use_cache=False
            )
        return output.logits[0], states[0]


def _lead(own: Tensor, best: Tensor, same: Tensor) -> Tensor:
    """Over a soft maximum of the rivals."""
    return (
        own[:, 0]
        - (best.masked_fill(same, -torch.inf) / leads.SOFTNESS).logsumexp(1) * leads.SOFTNESS
    )


def _divergence(usual: Tensor, now: Tensor, best: Tensor, tokens: Tensor) -> Tensor:
    """Of the tokens that were the likeliest before, among themselves and those that are now."""
    known = (tokens[:, :, None] == usual[:, None, :, 0]).any(2)
    total = torch.cat([now, best.masked_fill(known, -torch.inf)], 1).logsumexp(1, keepdim=True)
    before = usual[..., 1].log_softmax(1)
    return (before.exp() * (before - now + total)).sum(1)


def _write(neurons: Tensor, values: Tensor, _: nn.Module, args: Any, output: Tensor) -> Tensor:
    return output + args[0][..., neurons] @ values.to(output)
