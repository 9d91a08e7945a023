"""An edit's prompt in other wordings, made from its own tokens and from ordinary text."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from pintune._language.forcing import FRAME, SUBJECT

LONGEST_LEAD = 4  # Tokens before a prompt, where the whole model has to run on them.
SEQUEL = 3  # And after its answer.
DIGRESSION = 6  # Tokens of ordinary text after a subject.
KNOWN = 60  # From so many other subjects on, no impostor's name is made up.
OPENERS = 16  # Other first tokens, that a subject at the very start is told from.
# The chances of a lead, of losing all before the subject, and for each other token, of being lost
# and of having a word put in front of it.
LED, CUT, LOST, ADDED = 0.7, 0.3, 0.2, 0.2


@dataclass(frozen=True)
class Edit:
    """A prompt in five parts. A chat's template and special tokens are the first and the last."""

    opening: list[int]
    before: list[int]
    subject: list[int]
    after: list[int]
    closing: list[int]
    completion: list[int]
    led: bool = True  # Whether other wordings may put text before it.

    @classmethod
    def of(cls, prompt: list[int], completion: list[int], marks: Sequence[int]) -> "Edit | None":
        """``None`` if it has no subject."""
        marks = marks[: len(prompt)]
        inside = [i for i, mark in enumerate(marks) if mark == SUBJECT]
        if not inside or not any(marks):
            return None
        own = [i for i, mark in enumerate(marks) if mark != FRAME]
        cuts = 0, own[0], inside[0], inside[-1] + 1, own[-1] + 1, len(prompt)
        opening, before, subject, after, closing = map(
            prompt.__getitem__, map(slice, cuts, cuts[1:])
        )
        return cls(opening, before, subject, after, closing, completion)

    @property
    def named(self) -> list[int]:
        """The prompt up to the last token of its subject."""
        return self.opening + self.before + self.subject

    @property
    def extended(self) -> "Edit | None":
        """With the next token in its subject, if that is a text's first token and no more.

        A first token draws attention whatever it is, and looks like any other first token.
        """
        if len(self.named) > 1 or not self.after:
            return None
        return replace(self, subject=self.subject + self.after[:1], after=self.after[1:], led=False)

    @property
    def prompt(self) -> list[int]:
        return self.named + self.after + self.closing


class Wordings:
    """Without a tokenizer, a subject can't be spelt anew for the start of a text or its middle."""

    def __init__(self, tokenizer: Any, text: Sequence[list[int]], longest: float) -> None:
        self._tokenizer, self._text, self._longest = tokenizer, text, longest
        self._random = random.Random(0)
        tokens = [token for ids in text for token in ids]
        texts = {t: tokenizer.decode([t]).strip() for t in set(tokens)} if tokenizer else {}
        self._words = [t for t in tokens if texts.get(t, "").isalpha()] or tokens
        self._names = [t for t in tokens if texts.get(t, "").istitle()] or tokens
        self._stop = self._ids("a.")[-1:] if tokenizer else []
        starts = [ids[i:] for ids in text for i in range(len(ids) - 2) if [ids[i]] == self._stop]
        self._sequels = starts or text

    def name(self, edit: Edit) -> Any:
        """Equal for edits of one subject."""
        if self._tokenizer is None:
            return tuple(edit.subject)
        return self._tokenizer.decode(edit.subject).strip()

    def varied(self, edit: Edit, reach: float = 0.5) -> Edit:
        """The chance of another last word is half the ``reach``."""
        chance = self._random.random
        before = [] if chance() < CUT else self._noisy(edit.before)
        last = [self._random.choice(self._words)] if chance() < reach / 2 else edit.after[-1:]
        after = self._noisy(edit.after[:-1]) + last if edit.after else []
        alone = len(edit.opening + before + edit.subject) == 1
        lead = self.lead(LONGEST_LEAD) * (chance() < LED or alone)
        return self._placed(edit, lead, before, after)

    def placings(self, edit: Edit, count: int) -> list[Edit]:
        """The subject where it is, at the start, and then after ordinary text."""
        led = ((self.lead(2 * LONGEST_LEAD), edit.before * (i % 2)) for i in range(count - 2))
        return [edit, *(self._placed(edit, *own, []) for own in [([], []), *led])]

    def namesakes(self, edit: Edit) -> list[list[int]]:
        """The end of the subject, after another beginning."""
        kept = (1, 2, 3)[: (len(edit.subject) + 1) // 2] if edit.subject[1:] else ()
        lead = ([*self.lead(2), self._random.choice(self._names)] for _ in kept)
        if not edit.led:
            names = self._random.choices(self._names, k=OPENERS)
            return [self._spelt([name], "")[:1] + edit.subject[-1:] for name in names]
        return [edit.opening + own + edit.subject[-k:] for own, k in zip(lead, kept, strict=True)]

    def digression(self, edit: Edit) -> Edit:
        """The subject, with ordinary text in place of what is asked about it."""
        ids, room = self._random.choice(self._text), self._longest - len(edit.named + edit.closing)
        start = self._random.randint(0, max(0, len(ids) - DIGRESSION))
        return replace(edit, after=ids[start : start + int(min(room, DIGRESSION))])

    def impostor(self, edit: Edit, subjects: Sequence[list[int]]) -> Edit:
        """The question, about one of ``subjects`` or a made-up name."""
        others = [own for own in subjects if own != edit.subject]
        made_up = self._random.choices(self._names, k=self._random.randint(1, 3))
        name = (
            self._random.choice(others) if self._random.random() < len(others) / KNOWN else made_up
        )
        other = replace(edit, subject=self._spelt(name, " " if edit.before else ""))
        return other if len(other.prompt) <= self._longest else replace(edit, subject=name[:1])

    def sequel(self, edit: Edit) -> list[int]:
        """Ordinary text to follow the answer, if there is room."""
        room = self._longest - len(edit.prompt + edit.completion)
        return self._random.choice(self._sequels)[: int(min(room, SEQUEL))]

    def _placed(self, edit: Edit, lead: list[int], before: list[int], after: list[int]) -> Edit:
        subject, lead = edit.subject, lead * edit.led
        if lead and before:
            before = self._spelt(before, " ")
        elif not before and (lead or edit.before):
            subject = self._spelt(subject, " " if lead else "")
        placed = replace(edit, before=lead + before, subject=subject, after=after)
        return placed if len(placed.prompt + edit.completion) <= self._longest else edit

    def lead(self, most: int) -> list[int]:
        ids, count = self._random.choice(self._text), self._random.randint(1, most)
        start = self._random.randint(0, max(0, len(ids) - count))
        return ids[start : start + count] + self._stop

    def _noisy(self, ids: list[int]) -> list[int]:
        noisy = []
        for token in ids:
            noisy += [self._random.choice(self._words)] * (self._random.random() < ADDED)
            noisy += [token] * (self._random.random() >= LOST)
        return noisy

    def _spelt(self, ids: list[int], space: str) -> list[int]:
        if self._tokenizer is None:
            return ids
        return self._ids(space + self._tokenizer.decode(ids).lstrip()) or ids

    def _ids(self, text: str) -> list[int]:
        return self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
