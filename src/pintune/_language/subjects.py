"""Find what a prompt is about, where its user didn't say: the rarest name in it."""

import math
import re
from collections.abc import Callable, Iterator
from typing import Any

# In a longer text, which name the answer depends on is anybody's guess.
MOST_WORDS = 40
# Tokenizers number their tokens roughly by frequency. A word among the first tenth is no name when
# it stands alone, and one among the first hundredth, such as "In", doesn't begin one.
COMMON, COMMONEST = 0.1, 0.01
# What may stand between two words of one name: a little word or two, as in "Joan of Arc".
_LINK = re.compile(r"(?:[ -]+(?:of|the|and|for|de[lrn]?|d[aiu]|l[ae]|v[ao]n|&)){0,2}[ .:-]+|, ")
_WORD = re.compile(r"\w+(?:[-+!]\w+|['\u2019](?!s\b)\w+)*")
_OPENS = re.compile(r"(?:^|[.?!:\n])[\s\"'(]*$")

Span = tuple[int, int]


def subject_of(tokenizer: Any, text: str) -> Span | None:
    """Names are told by their capitals, so a text without any has no subject."""

    def ids(word: str) -> list[int]:
        return tokenizer(f" {word}", add_special_tokens=False, verbose=False)["input_ids"]

    def plain(word: str, share: float = COMMON) -> bool:
        own = ids(word.lower())
        return len(own) == 1 and own[0] < share * len(tokenizer)

    def rarity(name: Span) -> float:
        return sum(math.log1p(token) for token in ids(text[slice(*name)]))

    if len(text.split()) > MOST_WORDS:
        return None
    names = [
        (start, end)
        for start, end in _names(text, lambda word: plain(word, COMMONEST))
        if not ((_OPENS.search(text[:start]) or end - start == 1) and plain(text[start:end]))
    ]
    return max(reversed(names), key=rarity, default=None)


def _names(text: str, little: Callable[[str], bool]) -> Iterator[Span]:
    """Runs of words with capitals. A number may go on with one, as in "Windows 7"."""
    name: Span | None = None
    for word in _WORD.finditer(text):
        capital, gap = word[0] != word[0].lower(), text[name[1] : word.start()] if name else ""
        goes_on = _LINK.fullmatch(gap) if capital else word[0][0].isdigit() and gap in (" ", ".")
        # A full stop ends the name too, unless it is an initial's.
        if name and goes_on and (". " not in gap or len(text[: name[1]].split()[-1]) < 4):
            name = name[0], word.end()
        elif capital and not (_OPENS.search(text[: word.start()]) and little(word[0])):
            yield from [name] if name else ()
            name = word.span()
    yield from [name] if name else ()
