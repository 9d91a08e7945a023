"""Pins on the answer that a model picks out of a context."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pintune._errors import RowError
from pintune._inputs.arrays import one_each
from pintune._inputs.inputs import Inputs
from pintune._model.answers import answers as outputs_for
from pintune._model.readout import Readout
from pintune._pins.base import NOT_PINNED, PinSet
from pintune._pins.confidence import FAR, class_odds
from pintune._pins.passages import Passage, Span, passages

# What `y` says of a token. Above zero, a right answer of so many tokens starts there.
CONTEXT = 0
# The token of "no answer" always shares the softmax. It may also compete, and it may be right.
EMPTY, EMPTY_RIVAL, EMPTY_RIGHT = -1, -2, -3
RIVALS = 8


class _Ends(Readout):
    per_token = True
    _names = ("start_logits", "end_logits")


class Spans(_Ends, PinSet):
    """Pins that hold when the best span of each context is its answer.

    A span's score is its start logit plus its end logit, and spans of any length compete. An answer
    that occurs twice is right at either place.

    Args:
        answers: Parts of the contexts, verbatim. ``None`` says that there is no answer.
        starts: Where each answer starts, in characters. Only one inside a longer word needs it.
        unanswerable: "No answer" competes in every row, as in SQuAD 2.0.
    """

    kind = "spans"
    _joinable = True

    def __init__(
        self,
        tokenizer: Any,
        questions: Sequence[str],
        contexts: Sequence[str],
        answers: Sequence[str | None],
        starts: Sequence[int | None] | None = None,
        *,
        unanswerable: bool = False,
    ) -> None:
        x, rows = passages(tokenizer, questions, contexts)
        answers = one_each("answers", answers, len(rows))
        starts = one_each("starts", [None] * len(rows) if starts is None else starts, len(rows))
        y = _candidates(x, rows, unanswerable)
        for row, (passage, answer) in enumerate(zip(rows, answers, strict=True)):
            if answer is None:
                y[row, passage.empty] = EMPTY_RIGHT
                continue
            with RowError.at(row):
                for first, last in _exact(passage, answer, starts[row]):
                    y[row, first] = last + 1 - first
        super().__init__(x, y)

    @classmethod
    def record(
        cls,
        model: nn.Module,
        tokenizer: Any,
        questions: Sequence[str],
        contexts: Sequence[str],
        *,
        unanswerable: bool = False,
    ) -> "Spans":
        """Pin the answers that ``model`` gives today."""
        found = best_answers(model, tokenizer, questions, contexts, unanswerable)
        answers, starts, _ = zip(*found, strict=True)
        pins = cls(tokenizer, questions, contexts, answers, starts, unanswerable=unanswerable)
        pins.recorded = True
        return pins

    @classmethod
    def _restore(cls, inputs: Inputs, y: Tensor, **settings: Any) -> "Spans":
        return cls._bare(inputs, y, **settings)

    def _for(self, model: nn.Module) -> "Spans":
        _require_fit(model, self._inputs)
        return self

    def check(self, shape: tuple[int, ...]) -> None:
        if shape[1:] != (2,):
            raise ValueError("the model doesn't give a start logit and an end logit for each token")

    def margins(self, outputs: Tensor, y: Tensor) -> Tensor:
        """Of the best right span over the best wrong ones, by rank: ``(samples, RIVALS)``."""
        tokens = y.shape[1]
        right = torch.diag_embed(y == EMPTY_RIGHT)
        right |= (y > 0)[..., None] & (_ends(y)[..., None] == torch.arange(tokens))
        scores = _scores(outputs.detach(), y).masked_fill_(right, -math.inf).flatten(1)
        top, rivals = scores.topk(min(RIVALS, tokens**2))
        first, last = _best_right(outputs, y)
        first, last = torch.cat([first, rivals // tokens], 1), torch.cat([last, rivals % tokens], 1)
        picked = outputs[..., 0].gather(1, first) + outputs[..., 1].gather(1, last)
        return (picked[:, :1] - picked[:, 1:]).masked_fill(top == -math.inf, math.inf)

    def _odds(self, outputs: Tensor, rows: Tensor) -> Tensor:
        y = self._answers(outputs, rows)
        return _span_odds(outputs, y, *_best_right(outputs, y))

    def _telling(self, outputs: Tensor) -> Tensor:
        return outputs.topk(min(RIVALS, outputs.shape[1]), dim=1).values

    def agrees(self, y: Tensor, other: Tensor) -> bool:
        return bool(((y == other) & ((y > 0) | (y == EMPTY_RIGHT))).any())


def best_answers(
    model: nn.Module,
    tokenizer: Any,
    questions: Sequence[str],
    contexts: Sequence[str],
    unanswerable: bool,
) -> list[tuple[str | None, int | None, float]]:
    """What ``model`` answers, where that starts, and its probability."""
    x, rows = passages(tokenizer, questions, contexts)
    _require_fit(model, Inputs.of(x))
    outputs, y = outputs_for(model, x, readout=_Ends()).double(), _candidates(x, rows, unanswerable)
    found: list[tuple[str | None, int | None, float]] = []
    for passage, own, marks in zip(rows, outputs.split(1), y.split(1), strict=True):
        best = _scores(own, marks).flatten(1).argmax(1, keepdim=True)
        first, last = best // y.shape[1], best % y.shape[1]
        probability = float(_span_odds(own, marks, first, last).sigmoid())
        if int(first) == passage.empty or not (text := passage.text((int(first), int(last)))):
            found.append((None, None, probability))
        else:
            start = passage.context.index(text, passage.offsets[int(first)][0])
            found.append((text, start, probability))
    return found


def _exact(passage: Passage, answer: str, start: int | None) -> list[Span]:
    if not isinstance(answer, str) or not answer.strip():
        raise ValueError("the answer must be a text, or None for no answer")
    if start is not None:
        start += len(answer) - len(answer.lstrip())
    spans = passage.spans(answer := answer.strip(), start)
    if not (exact := [span for span in spans if passage.text(span) == answer]):
        nearest = f"; the nearest is {passage.text(spans[-1])!r}" if spans else ""
        raise ValueError(f"no span of the model's tokens is {answer!r}{nearest}")
    return exact


def _candidates(x: dict[str, Tensor], rows: Sequence[Passage], unanswerable: bool) -> Tensor:
    y = torch.full_like(x["input_ids"], NOT_PINNED)
    for row, passage in enumerate(rows):
        y[row, list(passage.offsets)] = CONTEXT
        y[row, passage.empty] = EMPTY_RIVAL if unanswerable else EMPTY
    return y


def _ends(y: Tensor) -> Tensor:
    """Of the right span that starts at each token."""
    return torch.arange(y.shape[1]) + (y - 1).clamp(min=0)


def _scores(outputs: Tensor, y: Tensor) -> Tensor:
    """``(samples, first token, last token)``; −∞ for a span that doesn't compete."""
    inside = y >= CONTEXT
    competing = (inside[:, :, None] & inside[:, None]).triu()
    competing |= torch.diag_embed((y == EMPTY_RIVAL) | (y == EMPTY_RIGHT))
    return (outputs[:, :, None, 0] + outputs[:, None, :, 1]).masked_fill_(~competing, -math.inf)


def _best_right(outputs: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    scores = outputs[..., 0] + outputs[..., 1].gather(1, _ends(y))
    first = scores.where((y > 0) | (y == EMPTY_RIGHT), -math.inf).argmax(1, keepdim=True)
    return first, _ends(y).gather(1, first)


def _span_odds(outputs: Tensor, y: Tensor, first: Tensor, last: Tensor) -> Tensor:
    """Of the probability of the start times that of the end."""
    logits = outputs.masked_fill((y == NOT_PINNED)[..., None], -FAR)
    start, end = class_odds(logits[..., 0], first), class_odds(logits[..., 1], last)
    return -torch.stack([-start, -end, -start - end]).logsumexp(0)


def _require_fit(model: nn.Module, inputs: Inputs) -> None:
    limit = getattr(getattr(model, "config", None), "max_position_embeddings", None) or 0
    if limit > 0 and len(long := (inputs.tokens > limit).nonzero()):
        cause = f"the question and its context have more than the model's {limit:,} tokens"
        raise RowError(int(long[0]), cause)
