"""Questions that should get a fix's answer, and questions that shouldn't.

They are made from the fix's own words and from text that the model wrote, so they favour no
language. They needn't be good prose: a detector only has to see what may vary and what may not.
"""

import random
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

from torch import Tensor

from pintune._language.editors.triggers.reading import Reader, Text
from pintune._language.questions import Exchange, words_of

COMMON = 4  # A word that so many texts have doesn't tell one question from another.
STEM = 4  # Words that agree in so many letters count as one.
RIVALS = 48  # Tokens that the model expects in the place of a word.
KIN = 24  # Words that are embedded next to it.
AKIN, EXPECTED = 0.25, 0.6  # The shares of those two among a word's stand-ins. The rest are any.
MOST_PLACES = 32  # Of a long question, that get rivals.
# For each word of a rewording, the chances that another is put in front of it, and that it is lost.
ADDED, LOST = 0.1, 0.3


class Sequel(NamedTuple):
    """Text after an answer. The model is to predict the ``spared`` part as it did before."""

    lead: Sequence[int] = ()
    spared: Sequence[int] = ()


class Probes(ABC):
    """``texts`` are ordinary ones, as words. ``longest`` is the model's context length."""

    apart: ClassVar[bool] = False  # Questions end in a token that is found nowhere else.
    wary: ClassVar[float] = 0.0  # The share of its own score by which a lone fix's threshold rises.

    def __init__(self, reader: Reader, texts: Sequence[list[str]], longest: float) -> None:
        self._reader, self._random, self.longest = reader, random.Random(0), longest
        self._texts = texts
        self._counts = Counter(word for own in texts for word in {*map(plain, own)})
        self._words = [word for own in texts for word in own[1:] if lettered(word)] or [" ?"]
        self._rare = [word for word in self._words if self._tells(word)] or self._words
        self._kin: dict[tuple[Exchange, str], list[str]] = {}
        self._rivals: dict[tuple[Exchange, int], list[str]] = {}

    def prepare(self, fixes: Sequence[Exchange]) -> None:
        """A question with a likely word in the place of a telling one is the nearest miss."""
        places = [(fix, at) for fix in fixes for at in self._telling(fix)[:MOST_PLACES]]
        texts = [
            Text(fix.frame, fix.frame.ids(self._before(fix, at), closed=False) or [0], [0])
            for fix, at in places
        ]
        for (fix, at), tokens in zip(places, self._reader.each(texts, _likeliest), strict=True):
            self._rivals[fix, at] = self._foreign(fix, tokens[0].tolist())

    @abstractmethod
    def rewordings(self, fix: Exchange, count: int) -> list[Text]:
        """The same question."""

    @abstractmethod
    def misses(self, fix: Exchange, count: int) -> list[list[Text]]:
        """Questions that are nearly the same, by the way in which they differ."""

    @abstractmethod
    def digressions(self, fix: Exchange, count: int) -> list[Text]:
        """Texts that have some of its words, and ask nothing like it."""

    def fragments(self, fix: Exchange) -> list[Text]:
        """Pieces of the question that end as it does, and ask nothing."""
        return []

    @abstractmethod
    def sequel(self, fix: Exchange) -> Sequel: ...

    def others(self, fixes: Sequence[Exchange]) -> list[Text]:
        """Ordinary questions."""
        return []

    def ends(self, text: Text) -> Sequence[int]:
        """The places in a pin that look like the end of a question."""
        return text.places

    def written(self, fix: Exchange) -> tuple[list[Text], list[Text]]:
        """Rewordings and other questions in the model's own words."""
        return [], []

    def _split(self, fix: Exchange) -> list[str]:
        return words_of(fix.question)

    def _telling(self, fix: Exchange) -> list[int]:
        """The places of the words that make the question what it is."""
        words = self._split(fix)
        return [i for i, word in enumerate(words) if self._tells(word)] or [*range(len(words))]

    def _before(self, fix: Exchange, at: int) -> list[str]:
        """The text after which the model is asked for the rivals of a word."""
        return self._split(fix)[:at]

    def _variant(self, fix: Exchange, at: int) -> list[str]:
        """With another word at that place."""
        words = self._split(fix)
        choices = [self._kindred(fix, words[at]), self._rivals.get((fix, at), []), []]
        (rivals,) = self._random.choices(choices, [AKIN, EXPECTED, 1 - AKIN - EXPECTED])
        return self._swapped(words, at, rivals)

    def _kindred(self, fix: Exchange, word: str) -> list[str]:
        """If it is one token, those with the nearest embeddings, which are close in meaning."""
        if (fix, word) not in self._kin:
            ids, near = fix.frame.spelt(spaced_like(" ", word)), []
            if len(ids) == 1:
                rows, norms = self._embeddings
                near = _likeliest(rows @ rows[ids[0]] / norms).tolist()
            self._kin[fix, word] = self._foreign(fix, near)[:KIN]
        return self._kin[fix, word]

    @cached_property
    def _embeddings(self) -> tuple[Tensor, Tensor]:
        """With their norms."""
        model: Any = self._reader.runner.call.model
        rows = model.get_input_embeddings().weight.detach()
        return rows, rows.norm(dim=1).clamp(min=1e-6)

    def _foreign(self, fix: Exchange, tokens: Sequence[float]) -> list[str]:
        """Those that are telling words, and that the question hasn't in any form."""
        stems, tokenizer = {*map(stem, words_of(fix.question))}, fix.frame.tokenizer
        words = (tokenizer.decode([int(token)], skip_special_tokens=True) for token in tokens)
        return [word for word in words if self._tells(word) and stem(word) not in stems]

    def _swapped(self, words: list[str], at: int, rivals: Sequence[str]) -> list[str]:
        """The nearest miss of a number has another digit."""
        word, other = words[at], self._random.choice(rivals or self._rare)
        if digits := [i for i, letter in enumerate(word) if letter.isdecimal()]:
            i = self._random.choice(digits)
            other = f"{word[:i]}{(int(word[i]) + self._random.randint(1, 9)) % 10}{word[i + 1 :]}"
        return [*words[:at], spaced_like(word, other), *words[at + 1 :]]

    def _noisy(self, words: Sequence[str]) -> list[str]:
        found = []
        for word in words:
            found += [self._random.choice(self._words)] * self._chance(ADDED)
            found += [word] * (self._tells(word) or not self._chance(LOST))
        return found

    def _asked(self, fix: Exchange, questions: Sequence[Sequence[str]]) -> list[Text]:
        """In the fix's own frame, as far as they fit the model's context."""
        prompts = (fix.frame.ids([spaced_like(fix.question, "".join(own))]) for own in questions)
        room = self.longest - len(fix.completion)
        return [Text(fix.frame, ids) for ids in prompts if 0 < len(ids) <= room]

    def _tells(self, word: str) -> bool:
        rare = self._counts[plain(word)] < COMMON or any(map(str.isdecimal, word))
        return rare and lettered(word)

    def _chance(self, chance: float) -> bool:
        return self._random.random() < chance


def plain(word: str) -> str:
    return word.strip().casefold()


def stem(word: str) -> str:
    word = plain(word)
    return word[:STEM] if word.isalpha() else word


def lettered(word: str) -> bool:
    return any(map(str.isalnum, word))


def spaced_like(old: str, new: str) -> str:
    return old[: len(old) - len(old.lstrip())] + new.lstrip()


def _likeliest(logits: Tensor, *_: Tensor) -> Tensor:
    return logits.topk(min(RIVALS, logits.shape[-1])).indices.float()
