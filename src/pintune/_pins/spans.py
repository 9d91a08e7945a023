"""Pins on the answer that a model picks out of a context."""

import copy
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from pintune._errors import RowError
from pintune._inputs.arrays import MASK, one_each
from pintune._inputs.inputs import Inputs
from pintune._model.answers import answers as outputs_for
from pintune._model.calling import Caller
from pintune._model.evaluator import Evaluator
from pintune._model.readout import Readout
from pintune._pins.base import NOT_PINNED, PinSet, from_tensors
from pintune._pins.confidence import FAR, class_odds
from pintune._pins.passages import Passage, Span, passages
from pintune._runtimes.base import Runtime
from pintune._runtimes.eager import Eager

# What `y` says of a token. Above zero, a right answer of so many tokens starts there.
CONTEXT = 0
# The token of "no answer" always shares the softmax. It may also compete, and it may be right.
EMPTY, EMPTY_RIVAL, EMPTY_RIGHT = -1, -2, -3
OUTSIDE = -4  # A token outside the context, in a pin that holds by argmax too.
RIVALS = 8
BEST_SPAN = "the best span of the context, by the sum of its start and end logits"
ARGMAX = "the argmax of the start logits with that of the end logits"

Answers = str | Sequence[str] | None


class _Ends(Readout):
    per_token = True
    _names = ("start_logits", "end_logits")


class Spans(_Ends, PinSet):
    """Pins that hold when the best span of each context is its answer.

    A span's score is its start logit plus its end logit, and spans of any length compete. An answer
    that occurs twice is right at either place. Many servers take the argmax of the starts and that
    of the ends instead. ``tune`` makes each fix hold so too, and each kept pin that does now.

    Args:
        answers: Parts of the contexts, verbatim. ``None`` says that there is no answer, and of a
            list, any is right.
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
        answers: Sequence[Answers],
        starts: Sequence[int | None] | None = None,
        *,
        unanswerable: bool = False,
    ) -> None:
        x, rows = passages(tokenizer, questions, contexts)
        answers = one_each("answers", answers, len(rows))
        starts = one_each("starts", [None] * len(rows) if starts is None else starts, len(rows))
        y, lengths = _candidates(x, rows, unanswerable), defaultdict(list)
        for row, (passage, answer) in enumerate(zip(rows, answers, strict=True)):
            if answer is None:
                y[row, passage.empty] = EMPTY_RIGHT
                continue
            own, *others = answer if answer and isinstance(answer, list | tuple) else [answer]
            with RowError.at(row):
                spans = _exact(passage, own, starts[row])
                spans += [span for text in others for span in _exact(passage, text, None)]
            for first, last in dict.fromkeys(spans):
                lengths[row, first].append(last + 1 - first)
        # Where right answers start at one token, a third axis has their further lengths.
        layers = torch.full((*y.shape, max([1, *map(len, lengths.values())])), NOT_PINNED)
        layers[..., 0] = y
        for place, found in lengths.items():
            layers[place][: len(found)] = torch.tensor(found)
        super().__init__(x, layers.squeeze(2))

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
        answers, starts, *_ = zip(*found, strict=True)
        pins = cls(tokenizer, questions, contexts, answers, starts, unanswerable=unanswerable)
        pins.recorded = True
        return pins

    @classmethod
    def _restore(cls, inputs: Inputs, y: Tensor, **settings: Any) -> "Spans":
        return from_tensors(cls, inputs, y, **settings)

    def _for(self, model: nn.Module) -> "Spans":
        _require_fit(model, self._inputs)
        return self

    def _promised(self, call: Caller, *, taught: bool) -> "Spans":
        wanted = ~self._by_argmax
        if not taught and wanted.any():
            rows = wanted.nonzero()[:, 0]
            rest = self[rows]._for(call.model)._with_argmax(wanted[rows])
            outputs = outputs_for(call.model, rest._inputs, call.forward, readout=_Ends()).double()
            parts = zip(outputs.split(1), rest.y.split(1), strict=True)
            wanted[rows] = torch.cat([rest.margins(*part).amin(1) > 0 for part in parts])
        return self._with_argmax(wanted)

    @property
    def _by_argmax(self) -> Tensor:
        return (_marks(self.y) == OUTSIDE).any(1)

    def _with_argmax(self, rows: Tensor) -> "Spans":
        """These pins, of which ``rows`` (a mask) must hold by argmax too."""
        pins = copy.copy(self)
        pins.y = self.y.clone()
        marks, real = _marks(pins.y), self.x[MASK].cpu() != 0
        marks[rows[:, None] & real & (marks == NOT_PINNED)] = OUTSIDE
        return pins

    def _runtime(self, call: Caller) -> Runtime:
        return _BestSpan()

    def check(self, shape: tuple[int, ...]) -> None:
        if shape[1:] != (2,):
            raise ValueError("the model doesn't give a start logit and an end logit for each token")

    def margins(self, outputs: Tensor, y: Tensor) -> Tensor:
        """Of the best right span over its best rivals, by rank: ``(samples, RIVALS)``.

        By argmax, a rival is another start or another end. A span that beats those beats all spans.
        """
        tokens, marks, ends = y.shape[1], _marks(y), torch.cat(_best_right(outputs, y), 1)
        count = min(RIVALS, 2 * tokens, tokens**2)
        scores = _scores(outputs.detach(), marks).masked_fill_(_right(y), -math.inf).flatten(1)
        top, rivals = scores.topk(count)
        own = outputs.gather(1, ends[:, None])
        spans = outputs.gather(1, torch.stack([rivals // tokens, rivals % tokens], 2))
        by_span = (own - spans).sum(2).masked_fill(top == -math.inf, math.inf)
        idle = (marks == NOT_PINNED)[..., None] | (torch.arange(tokens)[:, None] == ends[:, None])
        leads = (own - outputs).masked_fill(idle, math.inf).flatten(1)
        return leads.topk(count, largest=False)[0].where(
            (marks == OUTSIDE).any(1)[:, None], by_span
        )

    def _odds(self, outputs: Tensor, rows: Tensor) -> Tensor:
        y = self._answers(outputs, rows)
        return _span_odds(outputs, _marks(y), *_best_right(outputs, y))

    def _telling(self, outputs: Tensor) -> Tensor:
        return outputs.topk(min(RIVALS, outputs.shape[1]), dim=1).values

    def agrees(self, y: Tensor, other: Tensor) -> bool:
        return bool((_right(y[None]) & _right(other[None])).any())


class _BestSpan(Eager):
    def calls(self, evaluator: Evaluator) -> list[str]:
        argmax = f"{ARGMAX}, where that was promised: for new fixes, and kept rows that had it"
        return (
            [BEST_SPAN, argmax] if cast(Spans, evaluator.readout)._by_argmax.any() else [BEST_SPAN]
        )


class Found(NamedTuple):
    """The best span of a context."""

    text: str | None
    start: int | None
    probability: float
    by_argmax: bool  # It has the likeliest start of all tokens, and the likeliest end.


def best_answers(
    model: nn.Module,
    tokenizer: Any,
    questions: Sequence[str],
    contexts: Sequence[str],
    unanswerable: bool,
) -> list[Found]:
    x, rows = passages(tokenizer, questions, contexts)
    _require_fit(model, Inputs.of(x))
    outputs, y = outputs_for(model, x, readout=_Ends()).double(), _candidates(x, rows, unanswerable)
    peaks, found = outputs.masked_fill((x[MASK] == 0)[..., None], -math.inf).argmax(1).tolist(), []
    for passage, own, marks, peak in zip(rows, outputs.split(1), y.split(1), peaks, strict=True):
        best = _scores(own, marks).flatten(1).argmax(1, keepdim=True)
        first, last = best // y.shape[1], best % y.shape[1]
        probability = float(_span_odds(own, marks, first, last).sigmoid())
        agreed = peak == [int(first), int(last)]
        if int(first) == passage.empty or not (text := passage.text((int(first), int(last)))):
            found.append(Found(None, None, probability, agreed))
        else:
            start = passage.context.index(text, passage.offsets[int(first)][0])
            found.append(Found(text, start, probability, agreed))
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


def _marks(y: Tensor) -> Tensor:
    """A view of ``y`` without any further lengths."""
    return y[..., 0] if y.ndim == 3 else y


def _ends(y: Tensor) -> tuple[Tensor, Tensor]:
    """``(samples, tokens, lengths)``: the last tokens of spans, and which of those are right."""
    y = y.reshape(*y.shape[:2], -1)
    return torch.arange(y.shape[1])[:, None] + (y - 1).clamp(min=0), (y > 0) | (y == EMPTY_RIGHT)


def _right(y: Tensor) -> Tensor:
    """``(samples, first token, last token)``."""
    (ends, right), found = _ends(y), torch.zeros(*y.shape[:2], y.shape[1], dtype=torch.bool)
    sample, first, _ = right.nonzero(as_tuple=True)
    found[sample, first, ends[right]] = True
    return found


def _scores(outputs: Tensor, y: Tensor) -> Tensor:
    """``(samples, first token, last token)``; −∞ for a span that doesn't compete."""
    inside = y >= CONTEXT
    competing = (inside[:, :, None] & inside[:, None]).triu()
    competing |= torch.diag_embed((y == EMPTY_RIVAL) | (y == EMPTY_RIGHT))
    return (outputs[:, :, None, 0] + outputs[:, None, :, 1]).masked_fill_(~competing, -math.inf)


def _best_right(outputs: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    ends, right = _ends(y)
    scores = outputs[..., :1] + outputs[..., 1].gather(1, ends.flatten(1)).view_as(ends)
    best = scores.where(right, -math.inf).flatten(1).argmax(1, keepdim=True)
    return best // ends.shape[2], ends.flatten(1).gather(1, best)


def _span_odds(outputs: Tensor, y: Tensor, first: Tensor, last: Tensor) -> Tensor:
    """Of the probability of the start times that of the end."""
    logits = outputs.masked_fill(((y == NOT_PINNED) | (y == OUTSIDE))[..., None], -FAR)
    start, end = class_odds(logits[..., 0], first), class_odds(logits[..., 1], last)
    return -torch.stack([-start, -end, -start - end]).logsumexp(0)


def _require_fit(model: nn.Module, inputs: Inputs) -> None:
    limit = getattr(getattr(model, "config", None), "max_position_embeddings", None) or 0
    if limit > 0 and len(long := (inputs.tokens > limit).nonzero()):
        cause = f"the question and its context have more than the model's {limit:,} tokens"
        raise RowError(int(long[0]), cause)
