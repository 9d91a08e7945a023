"""A question as words, so that it can be asked in other ways."""

import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

# Thai, Lao, Tibetan, Myanmar, Khmer, kana and Han have no spaces, so each letter counts as a word.
_UNSPACED = "\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
_LETTER = rf"(?:(?![{_UNSPACED}])[\w\u0300-\u036f\u0590-\u0dff])"  # With the marks of vowels.
_WORD = re.compile(rf"\s*(?:{_LETTER}+(?:['\u2019-]{_LETTER}+)*|\S)|\s+")

Span = tuple[int, int]


def words_of(text: str) -> list[str]:
    """Words and marks, each with the space before it. Joined, they give the text again."""
    return _WORD.findall(text)


@dataclass(frozen=True)
class Frame:
    """What a chat's template writes around the user's last question. A plain prompt has nothing."""

    tokenizer: Any
    opening: str = ""
    closing: str = ""

    @property
    def chat(self) -> bool:
        return bool(self.opening + self.closing)

    def ids(self, words: Sequence[str], *, closed: bool = True) -> list[int]:
        text = self.opening + "".join(words) + self.closing * closed
        return self.tokenizer(text, add_special_tokens=not self.chat, verbose=False)["input_ids"]

    def spelt(self, text: str) -> list[int]:
        """With nothing around it."""
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    @cached_property
    def start(self) -> list[int]:
        """The tokens that every question starts with. The next may merge with the question's."""
        return self.spelt(self.opening)[:-1]

    @cached_property
    def tail(self) -> int:
        """How many tokens every question ends with."""
        pairs = zip(*(self.ids([word])[::-1] for word in "a?"), strict=False)
        return next((i for i, (one, other) in enumerate(pairs) if one != other), 0)


@dataclass(frozen=True, eq=False)
class Exchange:
    """A plain prompt or a chat's last question, and its answer."""

    frame: Frame
    question: str
    prompt: list[int]
    completion: list[int]
    context: Sequence[str] = ()  # What else the user or a tool has said in the chat.
    subject: Span | None = None  # In the question.

    @cached_property
    def meaning(self) -> Hashable:
        """Equal for two wordings of one fix."""
        subject = self.question[slice(*self.subject)].casefold() if self.subject else None
        return subject, *self.completion
