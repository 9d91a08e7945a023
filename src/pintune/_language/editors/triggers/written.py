"""Rewordings and other questions that the model writes itself, after a few examples."""

from collections.abc import Sequence
from typing import Any

import torch

from pintune._language import corpus
from pintune._language.editors.triggers.chats import sentences
from pintune._language.editors.triggers.probes import stem
from pintune._language.questions import Reply, words_of

TRIES = 12
LONGEST = 24  # Words of a question. A longer one is no single sentence.
# A question, the same in other words, and another on its topic.
EXAMPLES = (
    ("How tall is the Eiffel Tower?", "What is the Eiffel Tower's height?", "Who built the Eiffel Tower?"),
    ("Where can I buy stamps?", "Tell me a place to buy stamps.", "Where can I buy candles?"),
    ("Why do cats purr?", "I want to know what makes a cat purr.", "What do cats eat?"),
)


def written(
    model: Any, fix: Reply, telling: Sequence[int], rows: int
) -> tuple[list[str], list[str]]:
    """A small model often strays, so a rewording counts only if it has all the telling words."""
    words, tokenizer = words_of(fix.question), fix.frame.tokenizer
    if len(words) > LONGEST:
        return [], []
    wanted, found = {stem(words[at]) for at in telling}, []
    for column, label in ((1, "In other words"), (2, "A different question")):
        shown = "".join(f"Question: {own[0]}\n{label}: {own[column]}\n\n" for own in EXAMPLES)
        start = tokenizer(f"{shown}Question: {fix.question}\n{label}:")["input_ids"]
        tokens = corpus.continued(model, torch.tensor([start] * TRIES), len(words) + 8, rows)
        found.append([*dict.fromkeys(filter(None, sentences(tokenizer, tokens)))])
    whole = {text: wanted <= {*map(stem, words_of(text))} for text in found[0] + found[1]}
    return [text for text in found[0] if whole[text]], [t for t in found[1] if not whole[t]]
