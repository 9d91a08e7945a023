"""Ordinary text for a chat model is chats. The model writes both sides, through its template."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from pintune._language import corpus, decoding, settings
from pintune._language.corpus import Corpus
from pintune._language.editors.reference import TextReference
from pintune._language.questions import Frame, Reply
from pintune._model.precision import widened
from pintune._tune.problem import Problem

CHATS, UNSEEN = 96, 24
ASKED, ANSWERED = 16, 32  # The most tokens of a question, and of its answer.
FIRST = 32  # So many chats come before the plain text, for a reader that takes only some.
_SENTENCE = re.compile(r"[^.?!\n\u3002\uff1f]*[.?!\u3002\uff1f]?")


@dataclass(frozen=True)
class Chats(Corpus):
    known: Sequence[Reply] = ()
    unseen: Sequence[Reply] = ()  # No edit is fitted to these.


class ChatReference(TextReference):
    """Plain text as well, on which perplexity is measured. ``frame`` is that of a first turn."""

    def __init__(self, problem: Problem, given: Any, tokens: int, frame: Frame) -> None:
        super().__init__(problem, given, frame.tokenizer, tokens)
        self._frame = frame

    def read(self) -> Corpus:
        plain, problem = super().read(), self._problem
        if not isinstance(plain, Chats):
            chats = []
            if decoding.decodes(problem.bound.evaluators.runner.call):
                problem.bound.progress.stage("sampling chats", 1)
                with widened(problem.model):
                    chats = problem.budget.fitting(self._chats)
            texts = [chat.prompt + chat.completion for chat in chats[UNSEEN:]]
            spared = texts[:FIRST] + plain.spared + texts[FIRST:]
            self._given = Chats(spared, plain.measured, chats[UNSEEN:], chats[:UNSEEN])
        return self._given

    def _chats(self) -> list[Reply]:
        model, frame = self._problem.model, self._frame
        if len(frame.ids(["?"])) + 2 * ASKED + ANSWERED > (decoding.context_length(model) or 1e9):
            return []
        rows = int(corpus.SAMPLING_ROWS * self._problem.budget.share)
        start = torch.tensor([frame.ids([], closed=False)] * CHATS)
        asked = sentences(frame.tokenizer, corpus.continued(model, start, ASKED, rows))
        asked = [*dict.fromkeys(filter(None, asked))]
        prompts = [frame.ids([question]) for question in asked]
        said = answers(model, prompts, rows)
        return [Reply(frame, *own) for own in zip(asked, prompts, said, strict=True)]


def sentences(tokenizer: Any, written: Sequence[list[int]]) -> list[str]:
    """The first sentence of each."""
    special = {*tokenizer.all_special_ids}
    texts = (tokenizer.decode(_until(ids, special), skip_special_tokens=True) for ids in written)
    return [_SENTENCE.findall(text.strip())[0] for text in texts]


def answers(model: Any, prompts: Sequence[list[int]], rows: int) -> list[list[int]]:
    """How greedy decoding starts to answer them."""
    said, ends = {}, settings.end_tokens(model)
    for own in decoding.alike(prompts, max(1, rows)):
        tokens = decoding.generate(model, torch.tensor([prompts[row] for row in own]), ANSWERED)
        said |= {row: _until(ids, ends) for row, ids in zip(own, tokens.tolist(), strict=True)}
    return [said[row] for row in range(len(prompts))]


def _until(ids: list[int], ends: Collection[int]) -> list[int]:
    return ids[: next((i + 1 for i, token in enumerate(ids) if token in ends), len(ids))]
