"""Choose the inputs that shape the whitened metric."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from pintune._inputs.arrays import MASK
from pintune._inputs.inputs import Inputs
from pintune._jacobian.metric import Metric, whitened
from pintune._language import corpus
from pintune._language.completions import Completions
from pintune._language.defaults import Effort
from pintune._language.metric import Weighted, whitened_by_tokens
from pintune._model.feed import Runner
from pintune._model.language import Continued
from pintune._pins.board import Board
from pintune._solver.working import WorkingSet

TOKENS = 2048  # Enough for a classifier's moments; more would cost as much as a sweep.
SAMPLES = 1024  # But at least this many sequences, as often only one token of each counts.
TEXT_TOKENS = 6144  # Ordinary text weighs as much as this many tokens. No more are sampled.
# The tokens of an edit's prompt outside its subject count this many times, so that the change lands
# on the subject, and not on wording that other prompts share.
TEMPLATE_WEIGHT = 100.0
# Likewise for the subject before its last token: a first name or a syllable is shared with others.
OPENING_WEIGHT = 30.0
# A kept pin's tokens count this many times, so that few such pins break and need mending.
KEPT_WEIGHT = 10.0


class SampleMetric:
    """From the pins, and from reference inputs of the same kind."""

    def __init__(self, runner: Runner, board: Board, reference: Any) -> None:
        self._runner = runner
        inputs = None if reference is None else Inputs.of(reference)
        self._reference = runner.feed(inputs) if inputs else None

    def measure(self, parameters: Sequence[Tensor], working: WorkingSet) -> Metric:
        feeds, progress = working.board.feeds, working.board.progress
        pins = _sample(working.wanted, torch.cat([feed.lengths for feed in feeds.feeds]))
        samples = [(feed, rows) for feed, _, rows in feeds.split(pins)]
        if feed := self._reference:
            samples.append((feed, _sample(torch.arange(len(feed.inputs)), feed.lengths, 4)))
        progress.stage("measuring the metric", sum(len(rows) for _, rows in samples))
        margins = bool(working.goals.limit.isinf().all())
        return whitened(parameters, samples, self._runner.budget, progress, margins=margins)


class TextMetric:
    """From ordinary text, the kept pins, and the wording of the edits."""

    def __init__(self, runner: Runner, board: Board, reference: Any, effort: Effort) -> None:
        self._runner, self._effort = runner, effort
        own = (pins._tokenizer for pins in board.sets if isinstance(pins, Completions))
        tokenizer = next((found for found in own if found is not None), None)
        self._text: list[list[int]] = []
        if reference is not None:
            self._text = corpus.windows(reference, tokenizer, 2 * TEXT_TOKENS)

    def measure(self, parameters: Sequence[Tensor], working: WorkingSet) -> Metric:
        board, call, wanted = working.board, self._runner.call, working.wanted
        effort, lengths = self._effort, torch.cat([feed.lengths for feed in board.feeds.feeds])
        holds = working.slack[wanted] > 0
        edits = _texts(board, _draw(wanted[~holds], lengths, TEXT_TOKENS))
        kept = _texts(board, _draw(wanted[holds], lengths, 2 * TEXT_TOKENS))
        text = self._text
        if not text and board.decodes:
            board.progress.stage("sampling text", 1)
            openings = [token for ids, _, _ in edits + kept for token in ids]
            text = corpus.sampled(call.model, openings, min(TEXT_TOKENS, effort.tokens))
        counts = Counter(token for ids in text for token in ids)
        text = _first(text, effort.tokens)
        share = TEXT_TOKENS / max(effort.tokens // 2, sum(map(len, text)))
        weighted: list[Weighted] = [(ids, [share] * len(ids)) for ids in text]
        for ids, length, template in kept:
            if any(template):  # An earlier edit lives on the last token of its subject.
                weights = [TEMPLATE_WEIGHT * (w == 0) for w in _weights(template[:length])]
                weighted.append((ids[:length], weights))
            else:
                weighted.append((ids, [KEPT_WEIGHT] * len(ids)))
        for ids, length, template in edits:
            marks = template[:length] if any(template) else _common(ids[:length], counts)
            weighted.append((ids[:length], _weights(marks)))
        text = [ids for ids in _first(text, effort.gradient_tokens) if len(ids) > 1]
        continued: list[Continued] = [(ids[:1], ids[1:]) for ids in text]
        some = _draw(wanted[~holds], lengths, effort.gradient_tokens)
        continued += board.continued(some).values()
        board.progress.stage("measuring the metric", len(weighted) + len(continued))
        budget = self._runner.budget
        return whitened_by_tokens(call, parameters, weighted, continued, budget, board.progress)


def _first(text: list[list[int]], tokens: int) -> list[list[int]]:
    return text[: bisect_right(list(accumulate(map(len, text))), tokens)]


def _weights(template: list[int]) -> list[float]:
    pairs = zip(template, [*template[1:], 1], strict=True)
    return [TEMPLATE_WEIGHT if own else 0.0 if after else OPENING_WEIGHT for own, after in pairs]


def _common(prompt: list[int], counts: Counter[int]) -> list[int]:
    """Without a subject, words that ordinary text is full of stand for the template."""
    marks = [int(counts[token] >= 3) for token in prompt]
    return marks if not all(marks) else [0] * len(marks)


def _texts(board: Board, pins: Tensor) -> list[tuple[list[int], int, list[int]]]:
    """Each pin's tokens, the length of its prompt, and its template."""
    texts = []
    for number, _, rows in board.numbering.split(pins):
        if isinstance(own := board.sets[number], Completions):
            x = own[rows].x
            columns = (
                x["input_ids"],
                x[MASK].sum(1),
                (x["answer"] > 0).byte().argmax(1),
                x["template"],
            )
            for ids, size, last, template in zip(*(c.tolist() for c in columns), strict=True):
                texts.append((ids[:size], last + 1, template))
    return texts


def _draw(rows: Tensor, lengths: Tensor, tokens: int, least: int = 1) -> Tensor:
    """A fixed draw of ``rows`` with up to ``tokens`` tokens, but at least ``least`` rows."""
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    return rows[: max(least, int((lengths[rows].cumsum(0) <= tokens).sum()))].sort().values


def _sample(rows: Tensor, lengths: Tensor, plenty: int = 1) -> Tensor:
    return _draw(rows, lengths, plenty * TOKENS, plenty * SAMPLES)
