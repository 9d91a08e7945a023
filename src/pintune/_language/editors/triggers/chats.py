"""Ordinary questions. For a chat model they are chats, of which it writes both sides."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from pintune._language import corpus, decoding, settings
from pintune._language.corpus import WINDOW, Corpus
from pintune._language.editors.reference import TextReference
from pintune._language.editors.triggers.reading import Text
from pintune._language.questions import Exchange, Frame
from pintune._model.precision import widened
from pintune._tune.problem import Problem

CHATS, UNSEEN = 96, 24
ASKED, ANSWERED = 16, 32  # The most tokens of a question, and of its answer.
BEGUN, GOES_ON = 12, 8  # Tokens of a plain text that stand for a question, and for its answer.
FIRST = 32  # So many chats come before the plain text, for a reader that takes only some.
JOINED = 4  # Windows of text. A token looks otherwise far into a text than near its start.
_SENTENCE = re.compile(r"[^.?!\n\u3002\uff1f]*[.?!\u3002\uff1f]?")


@dataclass(frozen=True)
class Asked(Corpus):
    plain: Sequence[list[int]] = ()
    chats: Sequence[Exchange] = ()
    unseen: Sequence[Exchange] = ()  # No edit is fitted to these.

    def texts(self, longest: float) -> list[Text]:
        """All that a neuron is to stay silent on."""
        step, half = int(max(1, min(JOINED, longest / WINDOW))), len(self.plain) // 4
        long = (self.plain[i : i + step] for i in range(half, len(self.plain), step))
        texts = [*self.plain[:half], *([token for ids in own for token in ids] for own in long)]
        texts += [chat.prompt for chat in self.chats[:1]]  # With the template's opening.
        return [Text(None, ids) for ids in texts] + [*map(Text.of, self.chats)]


class AskedReference(TextReference):
    """Perplexity is still measured on plain text. ``frame`` is that of a chat's first turn."""

    def __init__(self, problem: Problem, given: Any, tokens: int, frame: Frame) -> None:
        super().__init__(problem, given, frame.tokenizer, tokens)
        self._frame = frame

    def read(self) -> Corpus:
        text, problem = super().read(), self._problem
        if not isinstance(text, Asked):
            asked = []
            if decoding.decodes(problem.bound.evaluators.runner.call):
                problem.bound.progress.stage("asking ordinary questions", 1)
                with widened(problem.model):
                    asked = problem.budget.fitting(self._chats if self._frame.chat else self._begun)
            chats = asked[UNSEEN:]
            whole = [chat.prompt + chat.completion for chat in chats]
            spared = whole[:FIRST] + text.spared + whole[FIRST:]
            self._given = Asked(spared, text.measured, text.spared, chats, asked[:UNSEEN])
        return self._given

    def _chats(self) -> list[Exchange]:
        model, frame = self._problem.model, self._frame
        if len(frame.ids(["?"])) + 2 * ASKED + ANSWERED > (decoding.context_length(model) or 1e9):
            return []
        start = torch.tensor([frame.ids([], closed=False)] * CHATS)
        asked = sentences(frame.tokenizer, corpus.continued(model, start, ASKED, self._rows))
        asked = [*dict.fromkeys(filter(None, asked))]
        return self._answered(asked, [frame.ids([question]) for question in asked], ANSWERED)

    def _begun(self) -> list[Exchange]:
        starts = [ids[:BEGUN] for ids in self._given.measured if len(ids) >= BEGUN + GOES_ON][
            :UNSEEN
        ]
        asked = [self._frame.tokenizer.decode(ids, skip_special_tokens=True) for ids in starts]
        return self._answered(asked, starts, GOES_ON)

    def _answered(self, asked: list[str], prompts: list[list[int]], count: int) -> list[Exchange]:
        said = answers(self._problem.model, prompts, self._rows, count)
        return [Exchange(self._frame, *own) for own in zip(asked, prompts, said, strict=True)]

    @property
    def _rows(self) -> int:
        return int(corpus.SAMPLING_ROWS * self._problem.budget.share)


def sentences(tokenizer: Any, written: Sequence[list[int]]) -> list[str]:
    """The first sentence of each."""
    special = {*tokenizer.all_special_ids}
    texts = (tokenizer.decode(_until(ids, special), skip_special_tokens=True) for ids in written)
    return [_SENTENCE.findall(text.strip())[0] for text in texts]


def answers(model: Any, prompts: Sequence[list[int]], rows: int, count: int) -> list[list[int]]:
    """How greedy decoding starts to answer them."""
    said, ends = {}, settings.end_tokens(model)
    for own in decoding.alike(prompts, max(1, rows)):
        tokens = decoding.generate(model, torch.tensor([prompts[row] for row in own]), count)
        said |= {row: _until(ids, ends) for row, ids in zip(own, tokens.tolist(), strict=True)}
    return [said[row] for row in range(len(prompts))]


def _until(ids: list[int], ends: Collection[int]) -> list[int]:
    return ids[: next((i + 1 for i, token in enumerate(ids) if token in ends), len(ids))]
