"""The words of a sentence among its tokens, and how a pipeline groups those into entities."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

Part = tuple[int, int]  # A word, and a token after its first.


@dataclass(frozen=True)
class Words:
    """A pipeline with ``aggregation_strategy="first"`` has its own idea of where words start."""

    firsts: Sequence[int | None]
    """The first token of each word that has any."""
    parts: Sequence[Part]
    """Further tokens at which the pipeline starts a word."""
    joined: Sequence[int]
    """The words that it takes for the rest of the one before."""

    @classmethod
    def of(cls, tokenizer: Any, batch: Any, row: int, text: str, words: Sequence[str]) -> "Words":
        """``batch`` is the tokenizer's, with offsets."""
        ends: list[int] = []
        for written in words:
            ends.append(text.index(written, ends[-1] if ends else 0) + len(written))
        firsts: list[int | None] = [None] * len(ends)
        parts, joined = [], []
        ids, offsets = batch["input_ids"][row].tolist(), batch["offset_mapping"][row].tolist()
        own = [at for at, part in enumerate(batch.sequence_ids(row)) if part is not None]
        for token in own:
            # The space before a word belongs to it.
            word = min(bisect_right(ends, offsets[token][1] - 1), len(ends) - 1)
            starts = token == own[0] or _starts(tokenizer, ids[token], text, *offsets[token])
            if firsts[word] is None:
                firsts[word] = token
                joined += [] if starts else [word]
            elif starts:
                parts.append((word, token))
        return cls(firsts, parts, joined)

    def groups(
        self, tags: Sequence[str | None], parts: Sequence[str | None]
    ) -> set[tuple[str, int, int]]:
        """The type, first word and end of each group that the pipeline makes of whole words."""
        starts = {at: word for word, at in enumerate(self.firsts) if at is not None}
        said = {at: tags[word] for at, word in starts.items() if word not in self.joined}
        said |= dict.fromkeys(token for _, token in self.parts)
        said |= {token: tag for (_, token), tag in zip(self.parts, parts, strict=False)}
        found: list[tuple[str, int | None]] = []
        for token, tag in sorted(said.items()):
            name = (tag or "")[2:] if (tag or "").startswith(("B-", "I-")) else tag or ""
            if not found or found[-1][0] != name or (tag or "").startswith("B-"):
                found.append((name, starts.get(token)))
        ends = [*(start for _, start in found[1:]), len(self.firsts)]
        return {
            (name.split("-", 1)[-1] if name[:2] in ("U-", "S-") else name, start, self._seen(end))
            for (name, start), end in zip(found, ends, strict=True)
            if start is not None and end is not None
        }

    def _seen(self, end: int) -> int:
        """Without the invisible words at its end."""
        return end if self.firsts[end - 1] is not None else self._seen(end - 1)


def _starts(tokenizer: Any, token: int, text: str, start: int, end: int) -> bool:
    if token == tokenizer.unk_token_id:
        return True
    if getattr(tokenizer.backend_tokenizer.model, "continuing_subword_prefix", None):
        return len(tokenizer.convert_ids_to_tokens(token)) == end - start
    return start == 0 or " " in text[start - 1 : start + 1]
