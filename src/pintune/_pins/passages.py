"""Questions with their contexts as tokens, and the way between spans of tokens and of text."""

import re
from collections.abc import Sequence
from typing import Any

from pintune._errors import RowError
from pintune._inputs.arrays import MASK, one_each

Span = tuple[int, int]  # The first token and the last.


class Passage:
    """One row of a tokenizer's batch."""

    def __init__(self, context: str, offsets: dict[int, tuple[int, int]], empty: int) -> None:
        self.context = context
        self.empty = empty  # The token at which a model says that there is no answer.
        self.offsets: dict[int, tuple[int, int]] = {}  # Of the context's tokens, without spaces.
        for token, (start, end) in offsets.items():
            text = context[start:end]
            self.offsets[token] = end - len(text.lstrip()), end

    def text(self, span: Span) -> str:
        return self.context[self.offsets[span[0]][0] : self.offsets[span[1]][1]].strip()

    def places(self, answer: str) -> list[int]:
        """Where ``answer`` starts in the context: as whole words, if it does so anywhere."""
        pattern = f"(?={re.escape(answer)})"
        whole = rf"(?<!\w)(?={re.escape(answer)}(?!\w))"
        found = [*re.finditer(whole, self.context)] or re.finditer(pattern, self.context)
        return [match.start() for match in found]

    def covering(self, start: int, length: int) -> Span | None:
        """The tokens that have any of these characters."""
        inside = [t for t, (a, b) in self.offsets.items() if a < start + length and b > start]
        return (inside[0], inside[-1]) if inside else None

    def spans(self, answer: str, start: int | None = None) -> list[Span]:
        """Every place of ``answer``, and the one at ``start``."""
        places = self.places(answer)
        if not places:
            raise ValueError(f"the answer {answer!r} is not in its context")
        if start is not None and (start < 0 or not self.context.startswith(answer, start)):
            raise ValueError(f"the answer is not at {start} in its context, but at {places[0]}")
        found = [self.covering(at, len(answer)) for at in [*places, start] if at is not None]
        return list(dict.fromkeys(span for span in found if span))


def passages(
    tokenizer: Any, questions: Sequence[str], contexts: Sequence[str]
) -> tuple[dict[str, Any], list[Passage]]:
    """The model's inputs, and each row of them."""
    questions = one_each("questions", questions)
    contexts = one_each("contexts", contexts, len(questions))
    if not questions:
        raise ValueError("there are no questions")
    for row, texts in enumerate(zip(questions, contexts, strict=True)):
        if not all(isinstance(text, str) and text.strip() for text in texts):
            raise RowError(row, "the question and the context must be texts, and not empty")
    options = {"return_offsets_mapping": True, "return_attention_mask": True, "verbose": False}
    x = tokenizer(questions, contexts, padding=len(questions) > 1, return_tensors="pt", **options)
    found = []
    for row, offsets in enumerate(x.pop("offset_mapping").tolist()):
        own = {t: offsets[t] for t, part in enumerate(x.sequence_ids(row)) if part == 1}
        if not own:
            raise RowError(row, "the context has no tokens")
        ids, first = x["input_ids"][row].tolist(), int(x[MASK][row].argmax())
        empty = ids.index(tokenizer.cls_token_id) if tokenizer.cls_token_id in ids else first
        found.append(Passage(contexts[row], own, empty))
    return dict(x), found
