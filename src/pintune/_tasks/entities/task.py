"""Token classifiers: a tag for each word, which is that of the word's first piece."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import torch
from transformers.models.auto import modeling_auto as models

from pintune._formats.cells import Cell, as_cell, counted, is_blank, quoted, text_of
from pintune._formats.records import structured
from pintune._formats.samples import Answer, Pin, Prediction, Sample
from pintune._formats.table import Names, Table, preferring
from pintune._huggingface.checkpoint import Checkpoint
from pintune._huggingface.tokenizers import ensure_padding, token_limit
from pintune._model.answers import answers as outputs
from pintune._model.readout import BY_TOKEN
from pintune._pins.base import NOT_PINNED
from pintune._pins.token_labels import TokenLabels
from pintune._tasks.base import Role, Score, through
from pintune._tasks.batches import predictions
from pintune._tasks.entities import conll
from pintune._tasks.entities.answers import UNSAID, Sentence, WordTags, sentence_of, words_of
from pintune._tasks.entities.schemes import as_the_model_tags, starts_inside
from pintune._tasks.entities.tags import (
    OUTSIDE,
    RAW,
    TAGS,
    TOKENS,
    Tags,
    entities,
    entity_f1,
    from_spans,
    from_word_rows,
    prefix_of,
)
from pintune._tasks.entities.words import Part, Words
from pintune._tasks.heads.file_classes import by_name
from pintune._tasks.heads.label_names import LabelNames
from pintune._tasks.pretrained import Labelling, class_names

PIPELINE = 'pipeline("ner", aggregation_strategy="first")'
_UNSAID = (UNSAID, "", "-", "?", "*", str(NOT_PINNED))
_ASKED = 50  # Rows that show how the model starts an entity.
_OTHER_TAGS = ("spans", "entities", "tag", "label")


def _f1(pins: Sequence[Pin], said: Sequence[Prediction]) -> float:
    return entity_f1(*([cast(Any, own.answer).tags for own in rows] for rows in (pins, said)))


class TokenTask(Labelling):
    auto = models.AutoModelForTokenClassification
    noun, joins_rows = "token classifier", True
    answer_types, sample_type, input_names = (WordTags,), Sentence, ({TOKENS}, {TOKENS, RAW})
    advice = (
        "Name them with `text_column=` and `label_column=`, or end a CoNLL file's name in .conll."
    )
    measures = (Score("f1", "entity F1 of the held-out rows", _f1),)
    caveats = (
        "A word's tag is that of its first piece, in the words joined by single spaces, or in the "
        "text itself if the entities were given by their characters.",
    )
    probabilistic = True

    @classmethod
    def takes(cls, checkpoint: Checkpoint) -> bool:
        own = models.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES
        return checkpoint.is_for("TOKEN_CLS", own, "TokenClassification")

    def __init__(self, module: Any, tokenizer: Any) -> None:
        super().__init__(module, tokenizer)
        ensure_padding(tokenizer, module)
        self.labels = LabelNames(class_names(module.config))

    @property
    def label_names(self) -> Names:
        return preferring(self.options.label_column, TAGS, "ner_tags", "labels", *_OTHER_TAGS)

    def columns(self) -> tuple[list[Names], list[Names]]:
        return [preferring(self.options.text_column, TOKENS, "words", "text", "word", "token")], [
            (RAW,)
        ]

    def own_table(self, name: str, labelled: bool) -> Table | None:
        if Path(name).suffix.lower() not in conll.ENDINGS or not Path(name).is_file():
            return None
        return conll.read_conll(name, (TOKENS, TAGS), self.options, self.labels.names)

    def arranged(self, table: Table, *, answers: bool) -> Table:
        words, tags = table.position(self.columns()[0][0]), table.find(self.label_names)
        verbatim = bool(self.options.verbatim)
        table = from_spans(table, words, tags, answers=answers)
        table = from_word_rows(table, words, tags, verbatim=verbatim)
        named = answers and tags is not None and not verbatim
        return by_name(table, cast(int, tags), self.labels) if named else table

    def samples(self, table: Table) -> list[Sample]:
        position, raw, samples = table.position(self.columns()[0][0]), table.find((RAW,)), []
        for row in table.rows:
            where = table.where(row[0])
            words = [*map(text_of, _listed(table.text(row, position, nested=True), where, TOKENS))]
            if not words:
                raise ValueError(f"{where}: there are no words")
            inputs, text = {TOKENS: as_cell(words)}, "" if raw is None else text_of(row[1][raw])
            if text != " ".join(words) and "".join(text.split()) == "".join(words):
                inputs[RAW] = text
            samples.append(Sentence(inputs, Path(table.name).name, row[0]))
        return list(samples)

    def answers(self, table: Table, position: int) -> list[WordTags | None]:
        column, rows = table.find(self.columns()[0][0]), []
        for number, cells in table.rows:
            where = table.where(number)
            given = [] if is_blank(cells[position]) else _listed(cells[position], where, "tags")
            count = len(given if column is None else _listed(cells[column], where, TOKENS))
            if given and len(given) != count:
                raise ValueError(
                    f"{where}: {counted(len(given), 'tag')} for {counted(count, 'word')}. Each "
                    f"word needs one, or {UNSAID} to leave it as it is"
                )
            rows.append([self._written(cell) for cell in given])
        if not self.options.verbatim:
            rows = as_the_model_tags(rows, self.labels.names, spans=RAW in table.columns)
            self._require_same_start(table, rows)
        places = (table.where(number) for number, _ in table.rows)
        found = (
            tuple(tag and self.labels.label(tag, where).label for tag in tags)
            for tags, where in zip(rows, places, strict=True)
        )
        return [WordTags(tags) if any(tags) else None for tags in found]

    def stated(self, table: Table, position: int) -> list[Prediction | None]:
        """A model's own tags are in its scheme, whatever they look like."""
        task = through(self, None)
        task.options = replace(self.options, verbatim=True)
        return Labelling.stated(task, table, position)

    def review(self, learn: Sequence[Pin]) -> list[Pin]:
        for pin in () if self.options.verbatim else learn:
            if not pin.recorded and (cause := self._unfound(pin)):
                raise ValueError(
                    f"{pin.sample.where}: {PIPELINE} {cause}, whatever the weights. If you serve "
                    "the model by the first piece of each word instead, pass `verbatim=True`"
                )
        return self._unsaid(learn)

    def call(self, pins: Sequence[Pin]) -> str:
        others = sum(bool(self._unfound(pin)) for pin in pins)
        if not others:
            return f"{PIPELINE}, with each text alone"
        return f"the first piece of each word; {PIPELINE} may differ on {counted(others, 'pin')}"

    def translate(self, answer: Answer) -> Answer | None:
        known, own = {None, *self.labels.names}, cast(WordTags, answer)
        return answer if known.issuperset((*own.tags, *own.parts)) else None

    def prepared(self, pins: Sequence[Pin], role: Role) -> Sequence[Pin]:
        """A word's tag goes on to its further parts: in a kept row, to those that have it today."""
        whole, rows = [*pins], range(0 if role == "judge" else len(pins))
        parted = {row: own for row in rows if (own := self._encode([pins[row].sample])[1][0].parts)}
        asked = [pins[row].sample for row in parted if role != "learn"]
        todays = dict(zip(parted, self._today(asked) if asked else (), strict=False))
        for row, parts in parted.items():
            tags = cast(WordTags, pins[row].answer).tags
            wanted = [self._continued(tags[word]) for word, _ in parts]
            today = todays[row].parts if todays else wanted
            kept = tuple(a if a == b else None for a, b in zip(wanted, today, strict=True))
            whole[row] = replace(pins[row], answer=WordTags(tags, kept if any(kept) else ()))
        return whole

    def pin_set(
        self, samples: Sequence[Sample], answers: Sequence[WordTags], recorded: bool
    ) -> TokenLabels:
        x, words = self._encode(samples)
        y = torch.full_like(x["input_ids"], NOT_PINNED)
        for row, (sample, answer) in enumerate(zip(samples, answers, strict=True)):
            for word, tag, first in zip(
                words_of(sample), answer.tags, words[row].firsts, strict=True
            ):
                if tag and first is not None:
                    y[row, first] = self.labels.names.index(tag)
                elif tag not in (None, OUTSIDE):
                    raise ValueError(
                        f"{sample.where}: the model has no token for the word {quoted(word)}, "
                        "which is invisible or cut off"
                    )
            for (_, token), tag in _beside(words[row].parts, answer):
                y[row, token] = self.labels.names.index(tag)
            if (y[row] == NOT_PINNED).all():
                raise ValueError(f"{sample.where}: the model has no token for any tagged word")
        return TokenLabels(x, y, recorded=recorded)

    def predict(self, samples: Sequence[Sample]) -> list[Prediction]:
        return self._said(samples, [None] * len(samples))

    def attempt(self, pins: Sequence[Pin]) -> list[Prediction]:
        return self._said([pin.sample for pin in pins], [cast(Any, pin.answer) for pin in pins])

    def _unsaid(self, learn: Sequence[Pin]) -> list[Pin]:
        """The words that no fix speaks of keep today's tags."""
        stated, pins = defaultdict(list), []
        for pin in learn:
            stated[pin.sample.key].append(pin)
        todays = self._today([own[0].sample for own in stated.values()])
        for own, today in zip(stated.values(), todays, strict=True):
            said = (cast(WordTags, pin.answer).tags for pin in own)
            unsaid = [not any(tags) for tags in zip(*said, strict=True)]
            if any(unsaid) and not any(pin.recorded for pin in own):
                (words,) = self._encode([sample := own[0].sample])[1]
                firsts, parts = words.firsts, words.parts
                rows = zip(today.tags, unsaid, firsts, strict=True)
                tags = tuple(tag if free and at is not None else None for tag, free, at in rows)
                more = tuple(tag if unsaid[at[0]] else None for at, tag in _beside(parts, today))
                pins += [Pin(sample, WordTags(tags, more), recorded=True)] * any(tags)
        return pins

    def _written(self, cell: Cell) -> str | None:
        """The model's own name for it, if it has one."""
        text, found = text_of(cell).strip(), self.labels.matches(cell)
        if text in _UNSAID and text not in self.labels.names:
            return None
        named = len(found) == 1 and len(self.labels.matches(self.labels.names[found[0]])) == 1
        return self.labels.names[found[0]] if named else text

    def _require_same_start(self, table: Table, rows: Sequence[Tags]) -> None:
        """IOB1 and IOB2 have the same tags, so only the model's answers show which it uses."""
        if starts_inside(rows) and "B" in map(prefix_of, self.labels.names):
            said = [own.tags for own in self._today(self.samples(table)[:_ASKED])]
            starts = [prefix_of(tags[start]) for tags in said for _, start, _ in entities(tags)]
            if 2 * starts.count("B") > len(starts):
                raise ValueError(
                    f"{table.name} starts its entities with I-, as IOB1 does, and the model starts "
                    "them with B-. Write B- there, or pass `verbatim=True` to teach it these tags"
                )

    def _unfound(self, pin: Pin) -> str | None:
        """Why the pipeline may not find just the entities of a pin that holds."""
        answer, text = cast(WordTags, pin.answer), words_of(pin.sample)
        (words,) = self._encode([pin.sample])[1]
        parts = answer.parts if len(answer.parts) == len(words.parts) else ()
        groups = words.groups(answer.tags, parts)
        for name, start, end in entities(answer.tags):
            if None in words.firsts[start:end]:  # No pin can be made of that.
                continue
            what = quoted(" ".join(text[start:end]))
            if joined := [text[w] for w in words.joined if w in (start, end)]:
                return (
                    f"takes {quoted(joined[0])} for a part of the word before, and so misses {what}"
                )
            if (name, start, end) not in groups and prefix_of(answer.tags[start]):
                return f"groups tags only by B- and I-, and so doesn't find {what} as one entity"
        return None

    def _continued(self, tag: str | None) -> str | None:
        inside = re.sub("^B-", "I-", tag or "")
        return inside if inside in self.labels.names else tag

    def _today(self, samples: Sequence[Sample]) -> list[WordTags]:
        return [cast(WordTags, said.answer) for said in predictions(self, samples)]

    def _said(
        self, samples: Sequence[Sample], wanted: Sequence[WordTags | None]
    ) -> list[Prediction]:
        """The probability is the least among the words that ``wanted`` speaks of."""
        (x, words), names = self._encode(samples), self.labels.names
        firsts, parts = [own.firsts for own in words], [own.parts for own in words]
        best, index = outputs(self.answering, x, readout=BY_TOKEN).double().softmax(2).max(2)
        unseen, said = OUTSIDE if OUTSIDE in names else None, []
        for row, (own, answer) in enumerate(zip(firsts, wanted, strict=True)):
            tags = WordTags(
                tuple(unseen if at is None else names[index[row, at]] for at in own),
                tuple(names[index[row, at]] for _, at in parts[row]),
            )
            judged = [*zip(own, (answer or tags).tags, strict=True)]
            shown = [tag or UNSAID for tag in tags.tags]
            for (word, at), tag in _beside(parts[row], answer) if answer else ():
                judged.append((at, tag))
                shown[word] += "" if tag == (now := names[index[row, at]]) else f"+{now}"
            chances = [float(best[row, at]) for at, tag in judged if tag and at is not None]
            said.append(Prediction(tags, " ".join(shown), min(chances, default=None)))
        return said

    def _encode(self, samples: Sequence[Sample]) -> tuple[Any, list[Words]]:
        most, texts = token_limit(self.module, self.processor), [*map(sentence_of, samples)]
        x = self.processor(
            texts,
            truncation=True,
            max_length=most + (0 if self.options.truncate else 1),
            padding=len(samples) > 1,
            return_attention_mask=True,
            return_offsets_mapping=True,
            return_tensors="pt",
        )
        found = []
        for row, sample in enumerate(samples):
            if x["attention_mask"][row].sum() > most:
                raise ValueError(
                    f"{samples[row].where}: the text is too long for this model, which takes "
                    f"{most:,} tokens. Split it, or pass `truncate=True` if it is served so"
                )
            found.append(Words.of(self.processor, x, row, texts[row], words_of(sample)))
        return {key: value for key, value in x.items() if key != "offset_mapping"}, found


def _beside(parts: Sequence[Part], answer: WordTags) -> list[tuple[Part, str]]:
    """Those that ``answer`` speaks of. Another tokenizer has other parts."""
    pairs = zip(parts, answer.parts, strict=True) if len(parts) == len(answer.parts) else ()
    return [(part, tag) for part, tag in pairs if tag]


def _listed(cell: Cell, where: str, column: str) -> list[Cell]:
    """A JSON array, or items between spaces."""
    text = text_of(cell).strip()
    if re.fullmatch(r"\[\s*'.*'\s*\]", text, re.S):
        raise ValueError(f"{where}: {column} is a list as Python prints it; save it as JSON Lines")
    if not re.fullmatch(r'\[\s*(".*|null.*|-?\d+\s*(,.*)?)?\]', text, re.S):
        return [*text.split()]
    return [*map(as_cell, structured(text, where, column))]
