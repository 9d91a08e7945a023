"""A sentence, and the tags of its words."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

from pintune._formats.samples import Answer, Marked, Prediction, Sample
from pintune._tasks.entities.tags import RAW, TOKENS, entities

UNSAID = "_"


class Sentence(Sample):
    @property
    def texts(self) -> tuple[str, ...]:
        return (sentence_of(self),)

    @property
    def content(self) -> object:
        return sentence_of(self)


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

    def shown(self, sample: Sample, text: str) -> str:
        words, tags = words_of(sample), self.tags
        found = [f"{' '.join(words[a:b])} ({name})" for name, a, b in entities(tags)]
        return ", ".join(found) or "no entity"

    def marked(self, sample: Sample) -> Sequence[Marked]:
        words, end = words_of(sample), 0
        pieces: list[tuple[str, str | None]] = []
        for name, start, stop in entities(self.tags):
            pieces += [(" ".join(["", *words[end:start], ""]), None)]
            pieces += [(" ".join(words[start:stop]), name)]
            end = stop
        pieces.append((" ".join(["", *words[end:]]), None))
        return [[(pieces[0][0].lstrip(), None), *pieces[1:]]]

    def __str__(self) -> str:
        return " ".join(tag or UNSAID for tag in self.tags)


def words_of(sample: Sample) -> list[str]:
    return json.loads(str(sample.inputs[TOKENS]))


def sentence_of(sample: Sample) -> str:
    return str(sample.inputs.get(RAW) or " ".join(words_of(sample)))
