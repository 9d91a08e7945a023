"""Ordinary text: what an edit spares, and what its perplexity is measured on."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from pintune._language import corpus, decoding
from pintune._language.corpus import MEASURED_TOKENS, Corpus, first
from pintune._language.editors.pinned import Pinned, edits_in, pinned_texts
from pintune._model.precision import solvers_view
from pintune._pins.bound import blaming
from pintune._solver.outcome import Reason, Stuck
from pintune._tune.holdout import Perplexity
from pintune._tune.methods.base import UNMEASURABLE, Reference, draw
from pintune._tune.problem import Problem

TEXT_TOKENS = 6144  # Ordinary text weighs as much as this many tokens. No more are sampled.
NO_TEXT = (
    "no text can be sampled with forward= or without generate(), so nothing spares ordinary text "
    "and its perplexity isn't measured; pass some as reference="
)


class TextReference(Reference):
    """The user's text, or else ``tokens`` that are sampled from the model when first needed."""

    def __init__(self, problem: Problem, given: Any, tokenizer: Any, tokens: int) -> None:
        with blaming("reference"):
            text = None if given is None else Corpus.given(given, tokenizer, 2 * TEXT_TOKENS)
        super().__init__(problem, text)
        self._tokens = min(TEXT_TOKENS, tokens)
        self._before: float | None = None

    def read(self) -> Corpus:
        if self._given is None:
            with solvers_view(self._problem.model):
                self._given = self._sampled(
                    0 if self._problem.options.repairing else MEASURED_TOKENS
                )
            self._problem.cautions += [] if self._given.spared else [NO_TEXT]
        if self._before is None and self._given.measured:
            self._before = self._perplexity()
        return self._given

    @contextmanager
    def measured(self) -> Iterator[None]:
        problem, most = self._problem, self._problem.options.limits.max_perplexity_rise
        if most not in (None, math.inf) and not self.read().measured:
            raise ValueError(UNMEASURABLE)
        yield
        if self._before is not None:
            problem.perplexity = Perplexity(self._before, self._perplexity())
            if excess := problem.perplexity.excess(most):
                advice = "Raise `max_perplexity_rise=` to accept that"
                raise Stuck(Reason.OVER_BUDGET, problem.wanted[:0], f"{excess}. {advice}")

    def _perplexity(self) -> float:
        runner = self._problem.bound.evaluators.runner
        with solvers_view(self._problem.model):  # Many CPUs are far slower in half precision.
            return runner.budget.fitting(partial(corpus.perplexity, runner, self._given.measured))

    def _sampled(self, apart: int) -> Corpus:
        """So many tokens more are kept ``apart``, for measuring."""
        problem, evaluators = self._problem, self._problem.bound.evaluators
        if not decoding.decodes(evaluators.runner.call):
            return Corpus([], [])
        problem.bound.progress.stage("sampling text", 1)
        pins = draw(torch.arange(len(evaluators.lengths)), evaluators.lengths, 3 * TEXT_TOKENS)
        openings = _openings([*pinned_texts(evaluators, pins)]) or [0]

        def sampled() -> list[list[int]]:
            rows = int(corpus.SAMPLING_ROWS * problem.budget.share)
            return corpus.sampled(problem.model, openings, self._tokens + apart, rows)

        text = problem.budget.fitting(sampled)
        unseen = first(text, apart)
        return Corpus(text[len(unseen) :], unseen)


def _openings(texts: Sequence[Pinned]) -> list[int]:
    """First tokens for ordinary text. One from a subject would make it a text about that."""
    named = {token for edit in edits_in(texts) for token in edit.subject}
    return [token for ids, _, _ in texts for token in ids[:-1] if token not in named]
