"""Extractive question answering: the answer is the best span of a context."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, cast

from transformers.models.auto import modeling_auto as models

from pintune._cli.console import note
from pintune._cli.formats.cells import Cell, counted, is_blank, loose, quoted, text_of
from pintune._cli.formats.pins import Answer, Marked, Pin, Prediction, Sample
from pintune._cli.formats.records import structured
from pintune._cli.formats.squad import read_squad
from pintune._cli.formats.table import Names, Table, preferring
from pintune._cli.huggingface.checkpoint import Checkpoint
from pintune._cli.huggingface.tokenizers import ensure_padding, token_limit
from pintune._cli.measures import answer_f1
from pintune._cli.tasks.base import SHOWN, Score, located
from pintune._cli.tasks.pretrained import Pretrained
from pintune._pins.passages import Passage, passages
from pintune._pins.spans import Spans, best_answers

QUESTION, CONTEXT, START = "question", "context", "answer_start"
NO_ANSWER = "(no answer)"


@dataclass(frozen=True)
class Span(Answer):
    answer: str | None
    answer_start: int | None = field(default=None, compare=False)

    def __str__(self) -> str:
        return self.answer or NO_ANSWER


def _f1(pins: Sequence[Pin], said: Sequence[Prediction]) -> float:
    return answer_f1(*([cast(Span, r.answer).answer or "" for r in rows] for rows in (pins, said)))


class QuestionTask(Pretrained):
    auto = models.AutoModelForQuestionAnswering
    noun = "model of extractive question answering"
    answer_types, input_names = (Span,), ({QUESTION, CONTEXT},)
    advice = "Name the columns with --text-column, --pair-column and --label-column."
    measures = (Score("f1", "answer F1 of the held-out rows", _f1),)
    caveats = (
        "The answer is the best span of any length, with the whole context in one window. A server "
        "that cuts it into windows, or allows only shorter answers, may give another.",
    )
    no_answer = f"; if the context has none, write {NO_ANSWER}"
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
        return preferring(self.reading.label_column, "answer", "answers")

    def columns(self) -> tuple[list[Names], list[Names]]:
        question = preferring(self.reading.text_column, QUESTION)
        return [question, preferring(self.reading.pair_column, CONTEXT)], [(START,)]

    def own_table(self, name: str, labelled: bool) -> Table | None:
        usable = Path(name).suffix.lower() == ".json" and Path(name).is_file()
        return read_squad(name, self.reading) if usable else None

    def samples(self, table: Table) -> list[Sample]:
        named = zip((QUESTION, CONTEXT), map(table.position, self.columns()[0]), strict=True)
        positions, source = dict(named), Path(table.name).name
        return [
            Sample({key: table.text(row, at) for key, at in positions.items()}, source, row[0])
            for row in table.rows
        ]

    def answers(self, table: Table, position: int) -> list[Span | None]:
        """One that starts or ends inside a token is widened to it."""
        samples, column, widened = self.samples(table), table.find((START,)), []
        nested, found = loose(table.columns[position]) == "answers", []
        for sample, (number, cells) in zip(samples, table.rows, strict=True):
            where, start = table.where(number), None if column is None else cells[column]
            if nested and text_of(cells[position]).startswith(("[", "{")):
                given: Span | None = _first_of(structured(cells[position], where, "answers"), where)
            else:
                given = _plain(cells[position], start, where, typed=table.separator is None)
            found.append(given and self._aligned(sample, given, where))
            widened += [f"{quoted(str(given))} to {quoted(str(found[-1]))}"] * (found[-1] != given)
        if widened:
            note(
                f"{table.name}: widened {counted(len(widened), 'answer')} to whole tokens of the "
                f"model, as from {widened[0]}"
            )
        if Span(None) in found and not self.reading.unanswerable:
            note(f"{table.name} has questions without an answer, so that competes in every row")
            self.reading = replace(self.reading, unanswerable=True)
        return found

    def stated(self, table: Table, position: int) -> list[Prediction | None]:
        texts = (text_of(cells[position]).strip() for _, cells in table.rows)
        return [Prediction(Span(None if t == NO_ANSWER else t), t) if t else None for t in texts]

    def pin_set(self, samples: Sequence[Sample], answers: Sequence[Span], recorded: bool) -> Spans:
        given = [own.answer for own in answers], [own.answer_start for own in answers]
        with located(samples):
            options: dict[str, Any] = {"unanswerable": bool(self.reading.unanswerable)}
            pins = Spans(self.processor, *self._texts(samples), *given, **options)
        pins.recorded = recorded
        return pins

    def predict(self, samples: Sequence[Sample]) -> list[Prediction]:
        with located(samples):
            texts, optional = self._texts(samples), bool(self.reading.unanswerable)
            found = best_answers(self.answering, self.processor, *texts, optional)
        return [Prediction(Span(text, start), text or NO_ANSWER, p) for text, start, p in found]

    def marked(self, sample: Sample, answer: Answer) -> Sequence[Marked]:
        (question, context), span = super().marked(sample, answer), cast(Span, answer)
        if span.answer:
            whole = str(sample.inputs[CONTEXT])
            start = whole.find(span.answer, span.answer_start)
            before, after, most = whole[:start], whole[start + len(span.answer) :], SHOWN // 4
            before = before if len(before) <= most else f"…{before[-most:]}"
            after = after if len(after) <= most else f"{after[:most]}…"
            context = [(before, None), (span.answer, ""), (after, None)]
        return [question, context]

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
        if not spans or any(passage.text(span) == given.answer for span in spans):
            return given
        text = passage.text(spans[-1])
        return Span(text, passage.context.index(text, passage.offsets[spans[-1][0]][0]))

    def _passage(self, questions: Sequence[str], contexts: Sequence[str]) -> Passage:
        return passages(self.processor, questions, contexts)[1][0]

    def _texts(self, samples: Sequence[Sample]) -> tuple[list[str], list[str]]:
        """The questions, and their contexts as far as the model takes them."""
        questions, contexts = ([str(s.inputs[key]) for s in samples] for key in (QUESTION, CONTEXT))
        most = token_limit(self.module, self.processor)
        for row, ids in enumerate(self.processor(questions, contexts, verbose=False)["input_ids"]):
            if (excess := len(ids) - most) > 0:
                offsets = [*self._passage([questions[row]], [contexts[row]]).offsets.values()]
                if not self.reading.truncate or excess >= len(offsets):
                    raise ValueError(
                        f"{samples[row].where}: the question and its context are too long for this "
                        f"model, which takes {most:,} tokens. Shorten the context, or pass "
                        "--truncate if the model is served with truncation"
                    )
                contexts[row] = contexts[row][: offsets[-excess - 1][1]]
        return questions, contexts


def _plain(cell: Cell, start: Cell, where: str, *, typed: bool) -> Span | None:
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


def _first_of(answers: Any, where: str) -> Span | None:
    """From SQuAD's list of objects, or from an object of lists."""
    try:
        if isinstance(answers, dict):
            listed = {key: v if isinstance(v, list) else [v] for key, v in answers.items()}
            first = {key: own[0] for key, own in listed.items() if own}
        else:
            first = answers[0] if answers else {}
        first = {"text": first} if isinstance(first, str) else first
        return _plain(first["text"] if first else "", first.get(START), where, typed=True)
    except (AttributeError, TypeError, KeyError):
        raise ValueError(f"{where}: answers must have a text, and may have an {START}") from None
