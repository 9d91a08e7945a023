"""The edit with a ``reach``: each subject gets a neuron, and a least change mends the rest."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from torch import nn

from pintune._jacobian.metric import Metric
from pintune._language import corpus, decoding
from pintune._language.corpus import first
from pintune._language.editors.neurons import Layer
from pintune._language.editors.pinned import edits_in, pinned_texts
from pintune._language.editors.split import Effort, SplitEdit, effort_for
from pintune._language.editors.subject_neurons import SubjectNeurons
from pintune._language.editors.wordings import Edit, Wordings
from pintune._model.parameters import repeated_blocks
from pintune._model.precision import solvers_view
from pintune._model.state import read, write
from pintune._solver.objective import Objective
from pintune._tune.holdout import VariationScore
from pintune._tune.methods.base import Attempt, Method, draw
from pintune._tune.problem import Problem

# The blocks that give neurons, in twelfths of the stack. Below them a subject's last token doesn't
# yet tell the whole of it, so a neuron fires on related words too. Above them it fires less surely,
# and too few blocks are left to read what it writes.
FEW_NEURONS, MANY_NEURONS = (4, 5), (4, 5, 6)
MOSTLY = 0.8
# Each neuron disturbs the text after its subject. Past this many, they share the same reach.
FULL_REACH = 100
DETECTOR_TOKENS = 1536  # Of ordinary text, and again of the pins, that a neuron learns to ignore.


@dataclass(frozen=True, kw_only=True)
class NeuronEdit(SplitEdit):
    reach: float

    splits = False

    def _usual(self, blocks: Sequence[nn.Module]) -> set[nn.Parameter]:
        return super()._usual(blocks).union(*(layer.weights for layer in self._spare(blocks)))

    def _spare(self, blocks: Sequence[nn.Module]) -> list[Layer]:
        """The layers that may give neurons."""
        twelfths = MANY_NEURONS if self.named > FULL_REACH else FEW_NEURONS
        places = sorted({k * len(blocks) // 12 for k in twelfths} if self.named and blocks else ())
        return [layer for place in places if (layer := Layer.of(blocks[place]))]

    def _ready(self, model: nn.Module) -> list[Layer]:
        """Those that are being tuned."""
        layers = self._spare(repeated_blocks(model))
        return [layer for layer in layers if all(w.requires_grad for w in layer.weights)]

    def _effort(self, model: nn.Module) -> Effort:
        """An edit that gets a neuron does little harm, and needs no more text."""
        return effort_for(self.edits - self.named * bool(self._ready(model)))

    def stepped(self, problem: Problem) -> list[nn.Parameter]:
        """Where neurons do most of the work, their own layers are enough for the rest."""
        blocks, tuned = repeated_blocks(problem.model), super().stepped(problem)
        if set(tuned) != self._usual(blocks):
            return tuned
        chosen = {layer.weights[-1] for layer in self._spare(blocks)}
        if not chosen or self.named < MOSTLY * self.edits:
            chosen |= super()._usual(blocks)
        return [parameter for parameter in tuned if parameter in chosen]

    @contextmanager
    def objectives(self, attempt: Attempt, metric: Metric) -> Iterator[list[Objective]]:
        problem, tuned = attempt.problem, list(attempt.problem.tuned.values())
        rounding = problem.options.storage(tuned)
        with solvers_view(problem.model):
            neurons, carried = self._carry(attempt, metric)
            point = read(tuned)
        if carried:
            write(tuned, rounding(point))
            problem.remark = (
                f"{len(carried):,} of the edits are tied to their subjects, which may change the "
                "answers to other questions about those"
            )
            with solvers_view(problem.model):
                attempt.working.restart()
        with super().objectives(attempt, metric) as objectives:
            yield objectives
        if neurons and carried:
            with solvers_view(problem.model):
                tried, right = neurons.score(carried)
            problem.variations = VariationScore(tried, right) if tried else None

    def _carry(self, attempt: Attempt, metric: Metric) -> tuple[SubjectNeurons | None, list[Edit]]:
        problem, holds, text = attempt.problem, attempt.holds, attempt.reference.spared
        model, evaluators, pins = problem.model, problem.bound.evaluators, problem.wanted
        known = {attempt.parameters[i]: whitener for i, whitener in metric.whiteners.items()}
        layers = {
            own: known[own.weights[-1]] for own in self._ready(model) if own.weights[-1] in known
        }
        edits = edits_in(pinned_texts(evaluators, pins[~holds]))
        if not (layers and edits and text):
            return None, []
        kept = [(ids[:n], ids[n:]) for ids, n, _ in pinned_texts(evaluators, pins[holds])]
        others = first(text, DETECTOR_TOKENS)
        others += corpus.scrambled(first(others, DETECTOR_TOKENS // 2), model)
        some = pinned_texts(evaluators, draw(pins, evaluators.lengths, DETECTOR_TOKENS))
        wordings = Wordings(self.tokenizer, text, decoding.context_length(model) or math.inf)
        share, progress = min(1, FULL_REACH / max(1, self.named)), problem.bound.progress
        neurons = SubjectNeurons(evaluators.runner, layers, wordings, progress, self.reach, share)
        return neurons, neurons.carry(edits, kept, others, [ids for ids, _, _ in some])

    @property
    def fallback(self) -> Method:
        return self.extended(
            SplitEdit, edits=self.edits, named=self.named, tokenizer=self.tokenizer
        )
