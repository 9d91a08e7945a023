"""Questions that should get a fix's answer, and questions that shouldn't.

They are made from the fix's own words and from the model's sampled chats, so they favour no
language. They needn't be good prose: a detector only has to see what may vary and what may not.
"""

import random
from collections import Counter
from collections.abc import Sequence
from itertools import cycle

from torch import Tensor

from pintune._language.editors.triggers.reading import Reader, Text
from pintune._language.questions import Frame, Reply, words_of

COMMON = 4  # A word that so many chats have doesn't tell one question from another.
STEM = 4  # Words that agree in so many letters count as one.
RIVALS = 40  # Tokens that the model expects in the place of a word.
MOST_PLACES = 32  # Of a long question, that get rivals.
# The chances that a question is turned round, starts as another does, or is in lower case.
TURNED, LED, LOWERED = 0.4, 0.4, 0.15
# And for each word, that another is put in front of it, or that it is lost, unless it is telling.
ADDED, LOST = 0.1, 0.3


def stem(word: str) -> str:
    word = word.strip().casefold()
    return word[:STEM] if word.isalpha() else word


class Probes:
    def __init__(self, chats: Sequence[Reply], longest: float) -> None:
        self._random, self.longest = random.Random(0), longest
        self._asked = [words_of(" " + chat.question) for chat in chats]
        said = (words_of(chat.frame.tokenizer.decode(chat.completion)) for chat in chats)
        texts = ({*map(_plain, asked + own)} for asked, own in zip(self._asked, said, strict=True))
        self._counts = Counter(word for own in texts for word in own)
        self._words = [word for own in self._asked for word in own[1:]] or self._asked[0]
        self._rare = [word for word in self._words if self._tells(word)] or self._words
        self._rivals: dict[tuple[Reply, int], list[str]] = {}

    def telling(self, question: str) -> list[int]:
        """The places of the words that make the question what it is."""
        words = words_of(question)
        return [i for i, word in enumerate(words) if self._tells(word)] or [*range(len(words))]

    def find_rivals(self, reader: Reader, fixes: Sequence[Reply]) -> None:
        """A question with a likely word in the place of a telling one is the nearest miss."""
        places = [(fix, at) for fix in fixes for at in self.telling(fix.question)[:MOST_PLACES]]
        texts = [
            Text(fix.frame, fix.frame.ids(words_of(fix.question)[:at], closed=False), [0])
            for fix, at in places
        ]
        for (fix, at), tokens in zip(places, reader.each(texts, _likeliest), strict=True):
            words = (fix.frame.tokenizer.decode([token]) for token in tokens[0].long().tolist())
            self._rivals[fix, at] = [word for word in words if self._tells(word)]

    def rewordings(self, fix: Reply, count: int) -> list[Text]:
        return self.asked(fix, [self._reworded(words_of(fix.question)) for _ in range(count)])

    def variants(self, fix: Reply, count: int) -> list[Text]:
        """Each has another word in the place of a telling one, and half are reworded too.

        An answer may depend on the chat's other turns, so half change a word of those, if any.
        """
        words, places, found = words_of(fix.question), self.telling(fix.question), []
        stems, apart = {stem(words[at]) for at in places}, count // 2 * bool(fix.context)
        self._random.shuffle(places)
        for _, at in zip(range(count - apart), cycle(places)):
            rivals = [word for word in self._rivals.get((fix, at), ()) if stem(word) not in stems]
            variant = self._swapped(words, at, rivals if self._chance(0.7) else [])
            found.append(self._reworded(variant) if self._chance(0.5) else variant)
        return self.asked(fix, found) + [t for _ in range(apart) for t in self._elsewhere(fix)]

    def _elsewhere(self, fix: Reply) -> list[Text]:
        old, frame = self._random.choice(fix.context), fix.frame
        new = "".join(self._swapped(words_of(old), self._random.choice(self.telling(old)), []))
        other = Frame(frame.tokenizer, *(own.replace(old, new) for own in (frame.opening, frame.closing)))
        ids = other.ids([fix.question])
        fitting = ids != fix.prompt and len(ids + fix.completion) <= self.longest
        return [Text(frame, ids)] * fitting

    def _swapped(self, words: list[str], at: int, rivals: Sequence[str]) -> list[str]:
        """The nearest miss of a number has another digit."""
        word, other = words[at], self._random.choice(rivals or self._rare)
        if digits := [i for i, letter in enumerate(word) if letter.isdecimal()]:
            i = self._random.choice(digits)
            other = f"{word[:i]}{(int(word[i]) + self._random.randint(1, 9)) % 10}{word[i + 1 :]}"
        return [*words[:at], _spaced_like(word, other), *words[at + 1 :]]

    def digressions(self, fix: Reply, count: int) -> list[Text]:
        """Other questions, with one of the telling words put in."""
        words, places, found = words_of(fix.question), self.telling(fix.question), []
        for _ in range(count):
            other = [*self._random.choice(self._asked)]
            word = _spaced_like(" ", words[self._random.choice(places)])
            other.insert(self._random.randrange(len(other)), word)
            found.append(other)
        return self.asked(fix, found)

    def asked(self, fix: Reply, questions: Sequence[Sequence[str]]) -> list[Text]:
        """In the fix's own chat, as far as they fit the model's context."""
        prompts = (fix.frame.ids(["".join(words).strip()]) for words in questions)
        room = self.longest - len(fix.completion)
        return [Text(fix.frame, ids) for ids in prompts if len(ids) <= room]

    def _reworded(self, words: list[str]) -> list[str]:
        choice = self._random.choice
        stop = [words.pop()] if words[1:] and not _lettered(words[-1]) else []
        words[0] = _spaced_like(" ", words[0] if self._tells(words[0]) else words[0].lower())
        if self._chance(TURNED):
            cut = self._random.randrange(len(words))
            words = words[cut:] + words[:cut]
        found = choice(self._asked)[: self._random.randint(1, 3)] * self._chance(LED)
        for word in words:
            found += [choice(self._words)] * self._chance(ADDED)
            found += [word] * (self._tells(word) or not self._chance(LOST))
        text = "".join((found or words) + choice([stop, stop, ["."], []])).strip()
        return [text.lower() if self._chance(LOWERED) else text[:1].upper() + text[1:]]

    def _tells(self, word: str) -> bool:
        rare = self._counts[_plain(word)] < COMMON or any(map(str.isdecimal, word))
        return rare and _lettered(word)

    def _chance(self, chance: float) -> bool:
        return self._random.random() < chance


def _plain(word: str) -> str:
    return word.strip().casefold()


def _lettered(word: str) -> bool:
    return any(map(str.isalnum, word))


def _spaced_like(old: str, new: str) -> str:
    return old[: len(old) - len(old.lstrip())] + new.strip()


def _likeliest(logits: Tensor, _: Tensor) -> Tensor:
    return logits.topk(min(RIVALS, logits.shape[2])).indices.float()
