"""Other ways to type a text. They depend on the text alone, so every run makes the same."""

import random
import re
from collections.abc import Callable, Sequence

Texts = tuple[str, ...]
Edit = Callable[[str, random.Random], str]
"""Gives the text back where it can do nothing safely."""

UNSEEN = 2
_SEEN_LEAD_INS = ("Well, ", "So, ", "Okay, ", "By the way, ")
_UNSEEN_LEAD_INS = ("Honestly, ", "Anyway, ", "Also, ", "You know, ")
_NO_NAME = re.compile(r"(A|An|The|This|That|These|It|My|Our|We|You|They|There|What|How|Not|No)\b")
# Five letters or more, standing alone: no part of an address, an identifier or a contraction.
_WORD = re.compile(r"(?<!\S)[^\W\d_]{5,}(?=[.,;:!?]*(?:\s|$))")
_NEGATION = re.compile(
    r"never|cannot|nothing|nobody|noone|nowhere|neither|without|hardly|barely|scarcely|rarely"
    r"|seldom|(are|could|did|does|had|has|have|must|need|should|was|were|would)nt"
    r"|(un|non|dis|mis|in|im|ir|il).+|.+less"
    r"|nicht.*|kein.+|niemals|niemand|jamais|aucune?|nunca|ning.+|tampoco|nenhum.*|niente|nessun.*"
    r"|senza|nooit|никогда|ничего|нельзя"
)
_IDEOGRAPH = re.compile("[\u3040-\u30ff\u3400-\u9fff]")
_STOP, _BANG, _QUERY = "\u3002", "\uff01", "\uff1f"  # Those of Chinese and Japanese.


def variations(texts: Texts) -> tuple[list[Texts], list[Texts]]:
    """Of a text or a pair: up to four for the solver, and two others. Each has one edit."""
    draw, taken = random.Random(ascii(texts)), {texts}

    def edited(edits: Sequence[Edit]) -> list[Texts]:
        found = []
        for edit in edits:
            for at in draw.sample(range(len(texts)), len(texts)):
                varied = (*texts[:at], edit(texts[at], draw), *texts[at + 1 :])
                if varied not in taken:
                    taken.add(varied)
                    found.append(varied)
                    break
        return found

    seen = edited([_recased, _ending(0), _swapped, _lead_in(_SEEN_LEAD_INS)])
    others = [_ending(1), _doubled, _lead_in(_UNSEEN_LEAD_INS)]
    return seen, edited(draw.sample(others, len(others)))[:UNSEEN]


def _recased(text: str, draw: random.Random) -> str:
    """Only the first letter, and not of an acronym: "US" is not "us"."""
    first, rest = text[:1], text[1:]
    word = re.split(r"\W", rest, maxsplit=1)[0]
    return text if word != word.lower() or len(first.swapcase()) > 1 else first.swapcase() + rest


def _ending(choice: int) -> Edit:
    def edit(text: str, draw: random.Random) -> str:
        whole = text.rstrip()
        body = whole.rstrip(f".!?{_STOP}{_BANG}{_QUERY}")
        end, body = whole[len(body) :], body.rstrip()
        if not body or not (end or body[-1].isalpha()):
            return text
        stop, bang = (_STOP, _BANG) if _IDEOGRAPH.match(body[-1]) else ".!"
        if "?" in end or _QUERY in end:  # A question stays one.
            return whole + (end[-1], bang)[choice]
        return body + [other for other in ("", stop, bang) if other != end][choice]

    return edit


def _lead_in(choices: Sequence[str]) -> Edit:
    def edit(text: str, draw: random.Random) -> str:
        letters = "".join(filter(str.isalpha, text))
        plain = sum(map(str.isascii, letters))
        if not text[:1].isascii() or not text[:1].isalpha() or plain < 0.95 * len(letters):
            return text
        return draw.choice(choices) + (text[0].lower() + text[1:] if _NO_NAME.match(text) else text)

    return edit


def _swapped(text: str, draw: random.Random) -> str:
    places = [at for word in _words(text) for at in word[1:-2] if text[at] != text[at + 1]]
    if not places:
        return text
    at = draw.choice(places)
    return text[:at] + text[at + 1] + text[at] + text[at + 2 :]


def _doubled(text: str, draw: random.Random) -> str:
    if not (places := [at for word in _words(text) for at in word[1:-1]]):
        return text
    at = draw.choice(places)
    return text[: at + 1] + text[at:]


def _words(text: str) -> list[range]:
    """Where a typo leaves the meaning plain: not in names, negations, or scripts without case."""
    found = _WORD.finditer(text)
    return [range(*w.span()) for w in found if w[0].islower() and not _NEGATION.fullmatch(w[0])]
