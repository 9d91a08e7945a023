"""Extractive question answering: the answer is the best span of a context."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import torch
from transformers.models.auto import modeling_auto as models

from pintune._formats.cells import (
    Nested,
    counted,
    folded,
    loose,
    quoted,
    text_of,
)
from pintune._formats.records import structured
from pintune._formats.samples import Answer, Pin, Prediction, Sample
from pintune._formats.table import Names, Table, preferring
from pintune._huggingface.checkpoint import Checkpoint
from pintune._huggingface.tokenizers import ensure_padding, token_limit
from pintune._notes import note
from pintune._pins.passages import Passage, passages
from pintune._pins.spans import Spans, best_answers
from pintune._tasks.base import Role, Score, located
from pintune._tasks.batches import predictions
from pintune._tasks.measures import answer_f1
from pintune._tasks.pretrained import Pretrained
from pintune._tasks.questions.answers import (
    CONTEXT,
    IMPOSSIBLE,
    NO_ANSWER,
    QUESTION,
    START,
    Span,
    any_of,
    span_in,
)
from pintune._tasks.questions.squad import read_squad


def _f1(pins: Sequence[Pin], said: Sequence[Prediction]) -> float:
    wanted, given = ([cast(Span, own.answer) for own in rows] for rows in (pins, said))
    return answer_f1([(s.answer or "", *s.others) for s in wanted], [s.answer or "" for s in given])


class QuestionTask(Pretrained):
    auto = models.AutoModelForQuestionAnswering
    noun = "model of extractive question answering"
    answer_types, input_names = (Span,), ({QUESTION, CONTEXT},)
    advice = "Name the columns with `text_column=`, `pair_column=` and `label_column=`."
    measures = (Score("f1", "answer F1 of the held-out rows", _f1),)
    caveats = (
        "The answer is the best span of any length, with the whole context in one window. A server "
        "that cuts it into windows, or allows only shorter answers, may give another.",
    )
    probabilistic = True

    @classmethod
    def takes(cls, checkpoint: Checkpoint) -> bool:
        own = models.MODEL_FOR_QUESTION_ANSWERING_MAPPING_NAMES
        return checkpoint.is_for("QUESTION_ANS", own, "ForQuestionAnswering")

    def __init__(self, module: Any, tokenizer: Any) -> None:
        super().__init__(module, tokenizer)
        ensure_padding(tokenizer, module)

    @property
    def label_names(self) -> Names:
        return preferring(self.options.label_column, "answer", "answers")

    def columns(self) -> tuple[list[Names], list[Names]]:
        question = preferring(self.options.text_column, QUESTION)
        return [question, preferring(self.options.pair_column, CONTEXT)], [(START,), (IMPOSSIBLE,)]

    def own_table(self, name: str, labelled: bool) -> Table | None:
        usable = Path(name).suffix.lower() == ".json" and Path(name).is_file()
        return read_squad(name, self.options) if usable else None

    def samples(self, table: Table) -> list[Sample]:
        named = zip((QUESTION, CONTEXT), map(table.position, self.columns()[0]), strict=True)
        positions, source = dict(named), Path(table.name).name
        return [
            Sample({key: table.text(row, at) for key, at in positions.items()}, source, row[0])
            for row in table.rows
        ]

    def answers(self, table: Table, position: int) -> list[Span | None]:
        samples, column = self.samples(table), table.find((START,))
        nested, impossible = loose(table.columns[position]) == "answers", table.find((IMPOSSIBLE,))
        found: list[Span | None] = []
        for sample, (number, cells) in zip(samples, table.rows, strict=True):
            where, start = table.where(number), None if column is None else cells[column]
            if impossible is not None and folded(cells[impossible]) in ("true", "1"):
                found.append(Span(None))
            elif isinstance(cell := cells[position], Nested) or (
                nested and text_of(cell).startswith(("[", "{"))
            ):
                found.append(any_of(structured(cells[position], where, "answers"), where))
            else:
                found.append(span_in(cells[position], start, where, typed=table.separator is None))
            if given := found[-1]:
                self._aligned(sample, given, where)
        if Span(None) in found and not self.options.unanswerable:
            note(f"{table.name} has questions without an answer, so that competes in every row")
            self.options = replace(self.options, unanswerable=True)
        return found

    def stated(self, table: Table, position: int) -> list[Prediction | None]:
        texts = (text_of(cells[position]).strip() for _, cells in table.rows)
        return [Prediction(Span(None if t == NO_ANSWER else t), t) if t else None for t in texts]

    def outwardly(self, answer: Answer) -> Answer:
        return replace(cast(Span, answer), argmax=False)

    def _widened(self, pins: Sequence[Pin]) -> Sequence[Pin]:
        """An answer that starts or ends inside a token is widened to it."""
        found = [self._aligned(p.sample, cast(Span, p.answer), p.sample.where) for p in pins]
        if widened := sum(not _is_among(a, p) for a, p in zip(found, pins, strict=True)):
            note(f"widened {counted(widened, 'answer')} to whole tokens of the model")
        return [replace(pin, answer=own) for pin, own in zip(pins, found, strict=True)]

    def prepared(self, pins: Sequence[Pin], role: Role) -> Sequence[Pin]:
        """A fix must hold by argmax too, and so must a kept row that does today."""
        if role == "judge":
            return self._widened(pins)
        if role == "keep":
            pins = self._widened(pins)
            said = predictions(self, [pin.sample for pin in pins])
            return [
                _by_argmax(p, cast(Span, s.answer).argmax) for p, s in zip(pins, said, strict=True)
            ]
        for pin in () if self.options.widen else pins:
            own = self._aligned(pin.sample, cast(Span, pin.answer), pin.sample.where)
            if not _is_among(own, pin):
                raise ValueError(
                    f"{pin.sample.where}: the model answers in whole tokens, so it can't say "
                    f"{quoted(str(pin.answer))}. To teach it {quoted(str(own))}, pass `widen=True`"
                )
        return [_by_argmax(pin, True) for pin in self._widened(pins)]

    def pin_set(self, samples: Sequence[Sample], answers: Sequence[Span], recorded: bool) -> Spans:
        right = [[own.answer, *own.others] if own.answer else None for own in answers]
        with located(samples):
            given = *self._texts(samples), right, [own.answer_start for own in answers]
            pins = Spans(self.processor, *given, unanswerable=bool(self.options.unanswerable))
        pins.recorded = recorded
        return pins._with_argmax(torch.tensor([own.argmax for own in answers]))

    def predict(self, samples: Sequence[Sample]) -> list[Prediction]:
        with located(samples):
            texts, optional = self._texts(samples), bool(self.options.unanswerable)
            found = best_answers(self.answering, self.processor, *texts, optional)
        spans = [Span(own.text, own.start, argmax=own.by_argmax) for own in found]
        return [Prediction(s, str(s), own.probability) for s, own in zip(spans, found, strict=True)]

    def attempt(self, pins: Sequence[Pin]) -> list[Prediction]:
        return [
            replace(said, text=f"{said.text}, but not by argmax")
            if self.outwardly(pin.answer).is_met_by(said) > pin.answer.is_met_by(said)
            else said
            for pin, said in zip(pins, super().attempt(pins), strict=True)
        ]

    def _aligned(self, sample: Sample, given: Span, where: str) -> Span:
        if given.answer is None:
            return given
        with located([sample]):
            passage = self._passage(*self._texts([sample]))
        try:
            spans = passage.spans(given.answer, given.answer_start)
        except ValueError as error:
            cut = len(passage.context) < len(str(sample.inputs[CONTEXT]))
            raise ValueError(f"{where}: {error}{', as truncated' if cut else ''}") from None
        others = tuple(text for text in given.others if _can_say(passage, text))
        if not spans or any(passage.text(span) == given.answer for span in spans):
            return replace(given, others=others)
        if others:
            return Span(others[0], None, others[1:])
        text = passage.text(spans[-1])
        return Span(text, passage.context.index(text, passage.offsets[spans[-1][0]][0]))

    def _passage(self, questions: Sequence[str], contexts: Sequence[str]) -> Passage:
        return passages(self.processor, questions, contexts)[1][0]

    def _texts(self, samples: Sequence[Sample]) -> tuple[list[str], list[str]]:
        """The questions, and their contexts as far as the model takes them."""
        questions, contexts = ([str(s.inputs[key]) for s in samples] for key in (QUESTION, CONTEXT))
        most = token_limit(self.module, self.processor)
        for row, ids in enumerate(self.processor(questions, contexts, verbose=False)["input_ids"]):
            excess = len(ids) - most
            while excess > 0:
                offsets = [*self._passage([questions[row]], [contexts[row]]).offsets.values()]
                if not self.options.truncate or excess >= len(offsets):
                    raise ValueError(
                        f"{samples[row].where}: the question and its context are too long for this "
                        f"model, which takes {most:,} tokens. Shorten the context, or pass "
                        "`truncate=True` if the model is served with truncation"
                    )
                # The tokens of one character all have its place, so it may have to go too.
                contexts[row] = contexts[row][: min(offsets[-excess - 1][1], offsets[-excess][0])]
                again = self.processor(questions[row], contexts[row], verbose=False)
                excess = len(again["input_ids"]) - most
        return questions, contexts


def _is_among(own: Span, pin: Pin) -> bool:
    return not own.contradicts(pin.answer)


def _by_argmax(pin: Pin, argmax: bool) -> Pin:
    return replace(pin, answer=replace(cast(Span, pin.answer), argmax=argmax))


def _can_say(passage: Passage, text: str) -> bool:
    return text in passage.context and text in map(passage.text, passage.spans(text))
