"""Probes for a plain prompt. Its subject counts as one word, and ordinary text lends others."""

from collections import Counter
from collections.abc import Sequence
from itertools import chain, cycle, islice, pairwise, zip_longest

from pintune._language.editors.triggers.chats import answers, sentences
from pintune._language.editors.triggers.probes import (
    Probes,
    Sequel,
    lettered,
    plain,
    spaced_like,
    stem,
)
from pintune._language.editors.triggers.reading import Reader, Text
from pintune._language.questions import Exchange, Frame, words_of
from pintune._language.settings import end_tokens

# The chances that a rewording follows a sentence, and that its subject has moved.
LED, MOVED = 0.25, 0.6
NAMESAKES = 0.25  # The share of impostors that keep a word of the subject.
KNOWN = 5  # With so many other subjects, half of the rest are made up.
DIGRESSION, SEQUEL = 5, 6  # Words after a subject, and tokens after an answer.
# Past so many digressions, the model writes some too. That is slow, and many fixes do without.
FEW_DIGRESSIONS, LONGEST_TURN = 8, 8
FEWEST_WORDS = 4  # The last two words of a shorter question may well ask it.
_STOPS = frozenset(".?!\u3002\uff1f\uff01\u061f")


class PromptProbes(Probes):
    wary = 0.15

    def __init__(self, reader: Reader, texts: Sequence[str], longest: float) -> None:
        super().__init__(
            reader, [own for t in texts if (own := words_of(" " + t.strip()))], longest
        )
        self._names = [word for word in self._rare if word.strip().istitle()] or self._rare
        self._rare = [word for word in self._rare if word.islower()] or self._rare
        self._words = [word for word in self._words if not word.strip().istitle()] or self._words
        pairs = (pair for words in self._texts for pair in pairwise(words))
        joints = Counter(
            b for a, b in pairs if a.strip().istitle() and b == b.strip() and b not in _STOPS
        )
        self._joints = ["", *(joint for joint, _ in joints.most_common(2))]  # Such as a comma.
        self._subjects: list[str] = []
        self._unseen: dict[Exchange, list[str]] = {}
        self._sequels: dict[Exchange, list[int]] = {}

    def prepare(self, fixes: Sequence[Exchange]) -> None:
        super().prepare(fixes)
        self._subjects += [fix.question[slice(*fix.subject)] for fix in fixes if fix.subject]
        runner = self._reader.runner
        ends = end_tokens(runner.call.model)
        texts = {
            fix: fix.prompt + fix.completion for fix in fixes if fix.completion[-1] not in ends
        }
        texts = {fix: ids for fix, ids in texts.items() if len(ids) + SEQUEL <= self.longest}
        said = answers(runner, [*texts.values()], SEQUEL)
        self._sequels |= zip(texts, said, strict=True)

    def rewordings(self, fix: Exchange, count: int) -> list[Text]:
        return self._asked(fix, [self._reworded(fix, self._split(fix)) for _ in range(count)])

    def misses(self, fix: Exchange, count: int) -> list[list[Text]]:
        """Those with another word in the place of a telling one, and those about other subjects."""
        at, places, peers, impostors = _named(fix), self._telling(fix), [], []
        if at is not None:
            peers = self._peers(fix, at, count // 3)
            impostors = [
                self._impostor(self._split(fix), at) for _ in range(count // 2 - len(peers))
            ]
        self._random.shuffle(places)
        left = range(count - len(peers + impostors))
        variants = [self._variant(fix, own) for _, own in zip(left, cycle(places))]
        return [
            self._asked(
                fix, [self._reworded(fix, own) if self._chance(0.5) else own for own in kind]
            )
            for kind in (variants, impostors, peers)
        ]

    def digressions(self, fix: Exchange, count: int) -> list[Text]:
        """Ordinary text after the subject. In some the question's last word comes between."""
        words, at, found = self._split(fix), _named(fix), []
        telling = self._telling(fix)
        last = words[-1:] * (len(words) - 1 not in (at, *telling))
        for number in range(count):
            word = words[self._random.choice(telling) if at is None else at]
            start = [*self._lead() * (number % 2), spaced_like(" ", word)]
            found.append(start + last * (number % 3 == 0) + self._passage(DIGRESSION))
        return self._asked(fix, found + self._turns(fix, 2 * (count - FEW_DIGRESSIONS)))

    def fragments(self, fix: Exchange) -> list[Text]:
        """As "Peru is" of "The capital of Peru is". Ordinary sentences start that way."""
        words = self._split(fix)
        return self._asked(fix, [words[-2:]] if len(words) >= FEWEST_WORDS else [])

    def _turns(self, fix: Exchange, count: int) -> list[list[str]]:
        """How the model goes on from a rival, as "The largest" does to "city in Peru is"."""
        words, places, frame = self._split(fix), self._telling(fix), fix.frame
        rivals = zip_longest(
            *([(at, own) for own in self._rivals.get((fix, at), ())] for at in places)
        )
        turns = [*filter(None, chain(*rivals))][: max(0, count)]
        starts = [frame.ids([*self._before(fix, at), rival]) for at, rival in turns]
        tokens = min(LONGEST_TURN, len(fix.prompt))
        if not starts or max(map(len, starts)) + tokens > self.longest:
            return []
        rests = frame.tokenizer.batch_decode(
            answers(self._reader.runner, starts, tokens), skip_special_tokens=True
        )
        return [
            [*words[:at], rival, rest]
            for (at, rival), rest in zip(turns, rests, strict=True)
            if stem(words[at]) not in map(stem, words_of(rest))
        ]

    def sequel(self, fix: Exchange) -> Sequel:
        """What the model would go on with today, had it given the answer."""
        return Sequel((), self._sequels.get(fix, ()))

    def _split(self, fix: Exchange) -> list[str]:
        if fix.subject is None:
            return super()._split(fix)
        start, stop = len(fix.question[: fix.subject[0]].rstrip()), fix.subject[1]
        text = fix.question
        return [*words_of(text[:start]), text[start:stop], *words_of(text[stop:])]

    def _telling(self, fix: Exchange) -> list[int]:
        """Apart from the subject."""
        words = self._split(fix)
        places = [i for i, word in enumerate(words) if i != _named(fix) and lettered(word)]
        return [i for i in places if self._tells(words[i])] or places or [len(words) - 1]

    def _before(self, fix: Exchange, at: int) -> list[str]:
        """After the whole fix, the model expects a sentence like it, and on the same topic."""
        words = super()._before(fix, at)
        whole = fix.question + fix.frame.tokenizer.decode(fix.completion, skip_special_tokens=True)
        if not words or 2 * len(fix.prompt + fix.completion) > self.longest:
            return words
        return [whole, ".", spaced_like(" ", "".join(words))]

    def _reworded(self, fix: Exchange, words: list[str]) -> list[str]:
        """The last word stays, since it decides what kind of word can follow."""
        at, words = _named(fix), [spaced_like(" ", words[0]), *words[1:]]
        last = [words.pop()] if at != len(words) - 1 else []
        subject = [] if at is None else [words.pop(at)]
        if subject and words and self._chance(MOVED):
            words, at = self._moved(words, at or 0, "".join(last).strip() in _STOPS)
            subject += [self._random.choice(self._joints)] * (at < len(words))
        found = self._noisy(words[: at or 0]) + subject + self._noisy(words[at or 0 :]) + last
        if fix.question.lstrip()[:1].isupper() and found[:1] != subject[:1]:
            found[0] = found[0][:2].upper() + found[0][2:]
        return self._lead() * self._chance(LED) + found

    def _moved(self, words: list[str], at: int, stopped: bool) -> tuple[list[str], int]:
        """The other words, and the subject's new place among them."""
        if stopped:
            return words, self._random.randint(1, len(words))
        words = [words[0].lower(), *words[1:]] if at else words
        if at == len(words):  # In "the capital of Peru", the words at both ends go with the order.
            telling = [i for i, word in enumerate(words) if self._tells(word)] or [0, at]
            words = words[telling[0] : telling[-1] + 1]
        return words, self._random.choice([0, self._random.randint(0, len(words))])

    def _peers(self, fix: Exchange, at: int, count: int) -> list[list[str]]:
        """With a subject of the same sort. The first call gets names that no later one does."""
        words = self._split(fix)
        if (names := self._unseen.get(fix)) is None:
            listed = self._listed(fix.frame, words[at].strip(), 2 * count)
            names, self._unseen[fix] = listed[:count], listed[count:]
        chosen = (spaced_like(words[at], name) for name in islice(cycle(names), count))
        return [[*words[:at], name, *words[at + 1 :]] for name in chosen]

    def _listed(self, frame: Frame, subject: str, tries: int) -> list[str]:
        """What the model puts second, in a list that starts with the subject."""
        start, tokens = frame.ids([f"1. {subject}\n2."]), len(frame.spelt(subject)) + 2
        if len(start) + tokens > self.longest or not tries:
            return []
        found, own = (
            sentences(self._reader.runner, frame.tokenizer, start, tries, tokens),
            plain(subject),
        )
        return [
            name
            for name in filter(lettered, found)
            if own not in plain(name) and plain(name) not in own
        ]

    def _impostor(self, words: list[str], at: int) -> list[str]:
        """With a namesake, another fix's subject, or a made-up name."""
        others, name = (
            [own for own in self._subjects if own != words[at].strip()],
            words_of(words[at]),
        )
        if name[1:] and self._chance(NAMESAKES):
            place = self._random.choice([0, -1])
            name[place] = spaced_like(name[place], self._random.choice(self._names))
        elif self._chance(len(others) / (len(others) + KNOWN)):
            name = [self._random.choice(others)]
        else:
            name = self._random.choices(self._names, k=self._random.randint(1, 2))
        return [*words[:at], spaced_like(words[at], "".join(name)), *words[at + 1 :]]

    def _passage(self, count: int) -> list[str]:
        words = self._random.choice(self._texts)
        start = self._random.randint(0, max(0, len(words) - count))
        return words[start : start + count]

    def _lead(self) -> list[str]:
        return [*self._passage(self._random.randint(1, 5)), "."]


def _named(fix: Exchange) -> int | None:
    """The subject's place among the words."""
    return fix.subject and len(words_of(fix.question[: fix.subject[0]].rstrip()))
