"""The answer to a question, and the ways in which files write one."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from typing import Any, cast

from pintune._formats.cells import Cell, is_blank, quoted, text_of
from pintune._formats.samples import SHOWN, Answer, Marked, Prediction, Sample

QUESTION, CONTEXT, START = "question", "context", "answer_start"
NO_ANSWER, IMPOSSIBLE = "(no answer)", "is_impossible"


@dataclass(frozen=True)
class Span(Answer):
    answer: str | None
    answer_start: int | None = field(default=None, compare=False)
    others: tuple[str, ...] = ()
    """Answers that are right too."""
    argmax: bool = field(default=False, compare=False)
    """Whether it has the likeliest start of all tokens, and the likeliest end."""
    exact, nothing = False, NO_ANSWER

    def is_met_by(self, prediction: Prediction) -> bool:
        said = cast(Span, prediction.answer)
        return said.answer in (self.answer, *self.others) and said.argmax >= self.argmax

    def contradicts(self, other: Answer) -> bool:
        own = cast(Span, other)
        return {self.answer, *self.others}.isdisjoint({own.answer, *own.others})

    def marked(self, sample: Sample) -> Sequence[Marked]:
        question, context = super().marked(sample)
        if self.answer:
            whole = str(sample.inputs[CONTEXT])
            start = whole.find(self.answer, self.answer_start)
            before, after, most = whole[:start], whole[start + len(self.answer) :], SHOWN // 4
            before = before if len(before) <= most else f"…{before[-most:]}"
            after = after if len(after) <= most else f"{after[:most]}…"
            context = [(before, None), (self.answer, ""), (after, None)]
        return [question, context]

    def __str__(self) -> str:
        return self.answer or NO_ANSWER


def span_in(cell: Cell, start: Cell, where: str, *, typed: bool) -> Span | None:
    """A ``typed`` file can tell an empty text, which is no answer, from a missing one."""
    text, place = text_of(cell), text_of(start).strip()
    if text.strip().lower() == NO_ANSWER or (
        is_blank(cell) and (place == "-1" or (typed and cell == ""))
    ):
        return Span(None)
    if is_blank(cell):
        return None
    if place and not place.removesuffix(".0").isdecimal():
        raise ValueError(f"{where}: {START} is {quoted(place)}, and not a number of characters")
    spaces = len(text) - len(text.lstrip())
    return Span(text.strip(), int(float(place)) + spaces if place else None)


def any_of(answers: Any, where: str) -> Span | None:
    """From SQuAD's list of objects, or from an object of lists."""
    try:
        if isinstance(answers, dict):
            lists = {key: v if isinstance(v, list) else [v] for key, v in answers.items()}
            rows = zip_longest(*lists.values())
            answers = [dict(zip(lists, row, strict=True)) for row in rows]
        first, *rest = [{"text": a} if isinstance(a, str) else a for a in answers] or [{"text": ""}]
        own = span_in(first["text"], first.get(START), where, typed=True)
        texts = dict.fromkeys(text_of(other["text"]).strip() for other in rest)
        if own is None or own.answer is None:
            return own
        return replace(own, others=tuple(text for text in texts if text not in ("", own.answer)))
    except (AttributeError, TypeError, KeyError):
        raise ValueError(f"{where}: answers must have a text, and may have an {START}") from None
