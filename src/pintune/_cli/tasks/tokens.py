"""Token classifiers: a tag for each word, which is that of the word's first piece."""

import json
import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path
from typing import Any, cast

import torch
from transformers.models.auto import modeling_auto as models

from pintune._cli.formats import conll
from pintune._cli.formats.cells import Cell, as_cell, counted, is_blank, quoted, text_of
from pintune._cli.formats.pins import Answer, Marked, Pin, Prediction, Sample
from pintune._cli.formats.records import structured
from pintune._cli.formats.table import Names, Table, preferring
from pintune._cli.heads.label_names import LabelNames
from pintune._cli.huggingface.checkpoint import Checkpoint
from pintune._cli.huggingface.tokenizers import ensure_padding, starts_word, token_limit
from pintune._cli.measures import OUTSIDE, entities, entity_f1
from pintune._cli.tasks.base import Score
from pintune._cli.tasks.pretrained import Labelling, class_names
from pintune._model.answers import answers as outputs
from pintune._model.readout import BY_TOKEN
from pintune._pins.base import NOT_PINNED
from pintune._pins.token_labels import TokenLabels

TOKENS, UNSAID = "tokens", "_"
_UNSAID = (UNSAID, "", "-", "?", "*", str(NOT_PINNED))

Part = tuple[int, int]  # A word, and a token after its first.


class Sentence(Sample):
    @property
    def texts(self) -> tuple[str, ...]:
        return (" ".join(_words(self)),)


@dataclass(frozen=True)
class WordTags(Answer):
    tags: tuple[str | None, ...]
    """``None`` where it says nothing."""
    parts: tuple[str | None, ...] = ()
    """The same for the further parts of words, which a pipeline takes for words of their own."""
    exact = False

    def is_met_by(self, prediction: Prediction) -> bool:
        said = cast(WordTags, prediction.answer)
        pairs = [*zip(self.tags, said.tags, strict=False)]
        pairs += zip(self.parts, said.parts, strict=False)
        return len(said.tags) == len(self.tags) and all(own in (None, tag) for own, tag in pairs)

    def contradicts(self, other: Answer) -> bool:
        pairs = zip(self.tags, cast(WordTags, other).tags, strict=True)
        return any(a and b and a != b for a, b in pairs)

    def __str__(self) -> str:
        return " ".join(tag or UNSAID for tag in self.tags)


def _f1(pins: Sequence[Pin], said: Sequence[Prediction]) -> float:
    return entity_f1(*([cast(Any, own.answer).tags for own in rows] for rows in (pins, said)))


class TokenTask(Labelling):
    auto = models.AutoModelForTokenClassification
    noun = "token classifier"
    answer_types, sample_type, input_names = (WordTags,), Sentence, ({TOKENS},)
    advice = (
        "Name them with --text-column and --label-column, or end a CoNLL file's name in .conll."
    )
    measures = (Score("f1", "entity F1 of the held-out rows", _f1),)
    caveats = (
        "A word's tag is that of its first piece, in the words joined by single spaces. Serve it "
        'so, as a pipeline does with aggregation_strategy="first".',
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
        return preferring(self.reading.label_column, "tags", "ner_tags", "labels")

    def columns(self) -> tuple[list[Names], list[Names]]:
        return [preferring(self.reading.text_column, TOKENS, "words", "text")], []

    def own_table(self, name: str, labelled: bool) -> Table | None:
        if Path(name).suffix.lower() not in conll.ENDINGS or not Path(name).is_file():
            return None
        return conll.read_conll(name, (TOKENS, "tags"), self.reading, self.labels.names)

    def samples(self, table: Table) -> list[Sample]:
        position, samples = table.position(self.columns()[0][0]), []
        for row in table.rows:
            where = table.where(row[0])
            words = [*map(text_of, _listed(table.text(row, position, nested=True), where, TOKENS))]
            if not words:
                raise ValueError(f"{where}: there are no words")
            samples.append(Sentence({TOKENS: as_cell(words)}, Path(table.name).name, row[0]))
        return list(samples)

    def answers(self, table: Table, position: int) -> list[WordTags | None]:
        column, answers = table.find(self.columns()[0][0]), []
        for number, cells in table.rows:
            where = table.where(number)
            given = [] if is_blank(cells[position]) else _listed(cells[position], where, "tags")
            count = len(given if column is None else _listed(cells[column], where, TOKENS))
            if given and len(given) != count:
                raise ValueError(
                    f"{where}: {counted(len(given), 'tag')} for {counted(count, 'word')}. Each "
                    f"word needs one, or {UNSAID} to leave it as it is"
                )
            tags = tuple(self._tag(cell, where) for cell in given)
            answers.append(WordTags(tags) if any(tags) else None)
        return answers

    def translate(self, answer: Answer) -> Answer | None:
        known, own = {None, *self.labels.names}, cast(WordTags, answer)
        return answer if known.issuperset((*own.tags, *own.parts)) else None

    def in_full(self, pins: Sequence[Pin], *, taught: bool) -> Sequence[Pin]:
        """A word's tag goes on to its further parts: in a kept row, to those that have it today."""
        whole = [*pins]
        for row, pin in enumerate(pins):
            if parts := self._encode([pin.sample])[2][0]:
                tags = cast(WordTags, pin.answer).tags
                wanted = [self._continued(tags[word]) for word, _ in parts]
                today = wanted if taught else self._today(pin.sample).parts
                kept = tuple(a if a == b else None for a, b in zip(wanted, today, strict=True))
                whole[row] = replace(pin, answer=WordTags(tags, kept if any(kept) else ()))
        return whole

    def pin_set(
        self, samples: Sequence[Sample], answers: Sequence[WordTags], recorded: bool
    ) -> TokenLabels:
        x, firsts, parts = self._encode(samples)
        y = torch.full_like(x["input_ids"], NOT_PINNED)
        for row, (sample, answer) in enumerate(zip(samples, answers, strict=True)):
            for word, tag, first in zip(_words(sample), answer.tags, firsts[row], strict=True):
                if tag and first is not None:
                    y[row, first] = self.labels.names.index(tag)
                elif tag not in (None, OUTSIDE):
                    raise ValueError(
                        f"{sample.where}: the model has no token for the word {quoted(word)}, "
                        "which is invisible or cut off"
                    )
            for (_, token), tag in _beside(parts[row], answer):
                y[row, token] = self.labels.names.index(tag)
            if (y[row] == NOT_PINNED).all():
                raise ValueError(f"{sample.where}: the model has no token for any tagged word")
        return TokenLabels(x, y, recorded=recorded)

    def predict(self, samples: Sequence[Sample]) -> list[Prediction]:
        return self._said(samples, [None] * len(samples))

    def attempt(self, pins: Sequence[Pin]) -> list[Prediction]:
        return self._said([pin.sample for pin in pins], [cast(Any, pin.answer) for pin in pins])

    def companions(self, learn: Sequence[Pin]) -> list[Pin]:
        """The words that no fix speaks of keep today's tags."""
        stated, pins = defaultdict(list), []
        for pin in learn:
            stated[pin.sample.key].append(pin)
        for own in stated.values():
            said = (cast(WordTags, pin.answer).tags for pin in own)
            unsaid = [not any(tags) for tags in zip(*said, strict=True)]
            if any(unsaid) and not any(pin.recorded for pin in own):
                _, (firsts,), (parts,) = self._encode([sample := own[0].sample])
                today = self._today(sample)
                rows = zip(today.tags, unsaid, firsts, strict=True)
                tags = tuple(tag if free and at is not None else None for tag, free, at in rows)
                more = tuple(tag if unsaid[at[0]] else None for at, tag in _beside(parts, today))
                pins += [Pin(sample, WordTags(tags, more), recorded=True)] * any(tags)
        return pins

    def cell(self, sample: Sample, answer: Answer, text: str) -> str:
        words, tags = _words(sample), cast(WordTags, answer).tags
        found = [f"{' '.join(words[a:b])} ({name})" for name, a, b in entities(tags)]
        return ", ".join(found) or "no entity"

    def marked(self, sample: Sample, answer: Answer) -> Sequence[Marked]:
        words, end = _words(sample), 0
        pieces: list[tuple[str, str | None]] = []
        for name, start, stop in entities(cast(WordTags, answer).tags):
            pieces += [(" ".join(["", *words[end:start], ""]), None)]
            pieces += [(" ".join(words[start:stop]), name)]
            end = stop
        pieces.append((" ".join(["", *words[end:]]), None))
        return [[(pieces[0][0].lstrip(), None), *pieces[1:]]]

    def _tag(self, cell: Cell, where: str) -> str | None:
        if text_of(cell).strip() in _UNSAID and text_of(cell).strip() not in self.labels.names:
            return None
        return self.labels.label(cell, where).label

    def _continued(self, tag: str | None) -> str | None:
        inside = re.sub("^B-", "I-", tag or "")
        return inside if inside in self.labels.names else tag

    def _today(self, sample: Sample) -> WordTags:
        return cast(WordTags, self.predict([sample])[0].answer)

    def _said(
        self, samples: Sequence[Sample], wanted: Sequence[WordTags | None]
    ) -> list[Prediction]:
        """The probability is the least among the words that ``wanted`` speaks of."""
        (x, firsts, parts), names = self._encode(samples), self.labels.names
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

    def _encode(
        self, samples: Sequence[Sample]
    ) -> tuple[Any, list[list[int | None]], list[list[Part]]]:
        """The batch, the first token of each word that has any, and the further parts."""
        most, words = token_limit(self.module, self.processor), [*map(_words, samples)]
        x = self.processor(
            [" ".join(own) for own in words],
            truncation=True,
            max_length=most + (0 if self.reading.truncate else 1),
            padding=len(samples) > 1,
            return_attention_mask=True,
            return_offsets_mapping=True,
            return_tensors="pt",
        )
        found, further = [], []
        for row, offsets in enumerate(x.pop("offset_mapping").tolist()):
            if x["attention_mask"][row].sum() > most:
                raise ValueError(
                    f"{samples[row].where}: the text is too long for this model, which takes "
                    f"{most:,} tokens. Split it, or pass --truncate if it is served so"
                )
            ends = [*accumulate(len(word) + 1 for word in words[row])]
            firsts: list[int | None] = [None] * len(ends)
            parts: list[Part] = []
            text, ids = " ".join(words[row]), x["input_ids"][row].tolist()
            for token in (at for at, part in enumerate(x.sequence_ids(row)) if part is not None):
                # The space before a word belongs to it.
                word = min(bisect_right(ends, offsets[token][1]), len(ends) - 1)
                if firsts[word] is None:
                    firsts[word] = token
                elif starts_word(self.processor, ids[token], text, offsets[token][0]):
                    parts.append((word, token))
            found.append(firsts)
            further.append(parts)
        return dict(x), found, further


def _beside(parts: Sequence[Part], answer: WordTags) -> list[tuple[Part, str]]:
    """Those that ``answer`` speaks of. Another tokenizer has other parts."""
    pairs = zip(parts, answer.parts, strict=True) if len(parts) == len(answer.parts) else ()
    return [(part, tag) for part, tag in pairs if tag]


def _words(sample: Sample) -> list[str]:
    return json.loads(str(sample.inputs[TOKENS]))


def _listed(cell: Cell, where: str, column: str) -> list[Cell]:
    """A JSON array, or items between spaces."""
    text = text_of(cell).strip()
    if re.fullmatch(r"\[\s*'.*'\s*\]", text, re.S):
        raise ValueError(f"{where}: {column} is a list as Python prints it; save it as JSON Lines")
    if not re.fullmatch(r'\[\s*(".*|null.*|-?\d+\s*(,.*)?)?\]', text, re.S):
        return [*text.split()]
    return [*map(as_cell, structured(text, where, column))]
