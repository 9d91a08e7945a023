"""Find what a prompt is about, where its user didn't say: the rarest name in it."""

import math
import re
from collections.abc import Callable, Iterator
from itertools import accumulate, combinations
from typing import Any

from pintune._language.questions import Span, words_of

# In a longer text, which name the answer depends on is anybody's guess.
MOST_WORDS = 40
# Tokenizers number their tokens roughly by frequency. A word among the first tenth is no name when
# it stands alone, and one among the first hundredth, such as "In", doesn't begin one.
COMMON, COMMONEST = 0.1, 0.01
# What may stand between two words of one name: a little word or two, as in "Joan of Arc".
_LINK = re.compile(r"(?:[ -]+(?:of|the|and|for|de[lrn]?|d[aiu]|l[ae]|v[ao]n|&)){0,2}[ .:-]+|, ")
_WORD = re.compile(r"\w+(?:[-+!]\w+|['\u2019](?!s\b)\w+)*")
_OPENS = re.compile(r"(?:^|[.?!:\n])[\s\"'(]*$")


def last_mention(text: str, subject: str) -> Span | None:
    """As it is written if possible, or else in any letter case."""
    for flags in (0, re.IGNORECASE):
        if found := re.fullmatch(f"(?s:.*)({re.escape(subject)})(?s:.*)", text, flags):
            return found.span(1)
    return None


def subject_of(tokenizer: Any, text: str) -> Span | None:
    """Names are told by their capitals. Where those tell nothing, the rarest words stand in."""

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
    name = max(reversed(names), key=rarity, default=None)
    if name and not (text.isupper() or text.istitle()):
        return name
    span = _rarest_words(tokenizer, text)
    return name if not span or all(map(plain, text[slice(*span)].split())) else span


def _rarest_words(tokenizer: Any, text: str) -> Span | None:
    """The run of words that is the most above the text's mean in rarity, so never all of it."""
    lowered = " " + "".join(letter.lower()[0] for letter in text)
    found = tokenizer(lowered, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    letters = [0.0] * len(lowered)
    for token, (start, end) in zip(found["input_ids"], found["offset_mapping"], strict=True):
        start += lowered[start : end - 1].startswith(" ")
        for place in range(start, end):
            letters[place] += math.log1p(token) / (end - start)
    words = words_of(text)
    spans = [
        (end - len(word.lstrip()), end)
        for word, end in zip(words, accumulate(map(len, words)), strict=True)
        if any(map(str.isalnum, word))
    ]
    if not 1 < len(spans) <= 2 * MOST_WORDS:
        return None
    sums = [0, *accumulate(sum(letters[start + 1 : end + 1]) for start, end in spans)]
    excess = [own - i * sums[-1] / len(spans) for i, own in enumerate(sums)]
    first, last = max(combinations(range(len(sums)), 2), key=lambda i: excess[i[1]] - excess[i[0]])
    return spans[first][0], spans[last - 1][1]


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
