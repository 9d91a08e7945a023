"""Ordinary questions. For a chat model they are chats, of which it writes both sides."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from pintune._language import corpus, decoding, settings
from pintune._language.corpus import Corpus
from pintune._language.editors.reference import TextReference
from pintune._language.editors.triggers.opening import Opening
from pintune._language.editors.triggers.reading import Text
from pintune._language.leads import padded
from pintune._language.metric import batches
from pintune._language.questions import Exchange, Frame
from pintune._model.evaluator import Runner
from pintune._model.precision import solvers_view
from pintune._model.state import device_of
from pintune._tune.problem import Problem

QUESTIONS, CHATS, UNSEEN = 256, 64, 24  # Those that the model writes, answers, and is judged by.
GENERATED = 6144  # Tokens in a batch.
ASKED, ANSWERED = 16, 32  # The most tokens of a question, and of its answer.
BEGUN, GOES_ON = 12, 8  # Tokens of a plain text that stand for a question, and for its answer.
JOINED = 1024  # Tokens of text. A token looks otherwise far into a text than near its start.
STARTS_EVERY = 12  # Tokens, two of which also start a text. The first ones are the oddest.
_SENTENCE = re.compile(r"[^.?!\n\u3002\uff1f]*[.?!\u3002\uff1f]?")


@dataclass(frozen=True)
class Asked(Corpus):
    plain: Sequence[list[int]] = ()
    chats: Sequence[Exchange] = ()
    unseen: Sequence[Exchange] = ()  # No edit is fitted to these.

    def texts(self, longest: float) -> list[Text]:
        """All that a neuron is to stay silent on."""
        step, short = int(min(JOINED, longest)), len(self.plain) // 4
        rest = [token for ids in self.plain[short:] for token in ids]
        texts = [*self.plain[:short], *(rest[i : i + step] for i in range(0, len(rest), step))]
        starts = [(ids, at) for ids in self.plain for at in range(1, len(ids) - 1, STARTS_EVERY)]
        texts += [[ids[at if i % 4 else 0], ids[at + 1]] for i, (ids, at) in enumerate(starts)]
        texts += [chat.prompt for chat in self.chats[:1]]  # With the template's opening.
        return [Text(None, ids) for ids in texts] + [
            Text.of(own) for own in self.chats if own.completion
        ]


class AskedReference(TextReference):
    """Perplexity is still measured on plain text. ``frame`` is that of a chat's first turn."""

    def __init__(self, problem: Problem, given: Any, tokens: int, frame: Frame) -> None:
        super().__init__(problem, given, frame.tokenizer, tokens)
        self._frame = frame

    def read(self) -> Corpus:
        """A user's text may be short or narrow, so the model's own is added."""
        if isinstance(self._given, Asked):
            return self._given
        given, problem, text = self._given is not None, self._problem, super().read()
        with solvers_view(problem.model):
            plain = text.spared + (self._sampled(0).spared if given else [])
            problem.bound.progress.stage("asking ordinary questions", 1)
            asked = problem.budget.fitting(self._chats if self._frame.chat else self._begun)
        chats = asked[UNSEEN:]
        spared = [own.prompt + own.completion for own in chats if own.completion] + plain
        self._given = Asked(spared, text.measured, plain, chats, asked[:UNSEEN])
        return self._given

    def _chats(self) -> list[Exchange]:
        model, frame = self._problem.model, self._frame
        if len(frame.ids(["?"])) + 2 * ASKED + ANSWERED > (decoding.context_length(model) or 1e9):
            return []
        runner = self._problem.bound.evaluators.runner
        asked = sentences(runner, frame.tokenizer, frame.ids([], closed=False), QUESTIONS, ASKED)
        prompts = [frame.ids([question]) for question in asked]
        chats = self._answered(asked[:CHATS], prompts[:CHATS], ANSWERED)
        return (
            chats + [Exchange(frame, *own, []) for own in zip(asked, prompts, strict=True)][CHATS:]
        )

    def _begun(self) -> list[Exchange]:
        starts = [ids[:BEGUN] for ids in self._given.measured if len(ids) >= BEGUN + GOES_ON][
            :UNSEEN
        ]
        asked = [self._frame.tokenizer.decode(ids, skip_special_tokens=True) for ids in starts]
        return self._answered(asked, starts, GOES_ON)

    def _answered(self, asked: list[str], prompts: list[list[int]], count: int) -> list[Exchange]:
        said = answers(self._problem.bound.evaluators.runner, prompts, count)
        return [Exchange(self._frame, *own) for own in zip(asked, prompts, said, strict=True)]


def sentences(
    runner: Runner, tokenizer: Any, start: list[int], tries: int, tokens: int
) -> list[str]:
    """The different first sentences that the model goes on with, in so many ``tries``."""
    model, found, draw = runner.call.model, [], torch.Generator().manual_seed(0)
    opening, special = Opening(model).extended([start[:-1]]), {*tokenizer.all_special_ids}
    for starts in torch.tensor([start] * tries).split(_rows(runner, len(start))):
        options = opening.for_generate(len(starts))
        for ids in corpus.continued(model, starts, tokens, len(starts), draw, **options):
            text = tokenizer.decode(_until(ids, special), skip_special_tokens=True)
            found.append(_SENTENCE.findall(text.strip())[0])
    return [*dict.fromkeys(filter(None, found))]


def answers(runner: Runner, prompts: Sequence[list[int]], count: int) -> list[list[int]]:
    """How greedy decoding starts to answer them. They are padded, so a near tie may turn."""
    said, model = dict[int, list[int]](), runner.call.model
    costs, ends = [len(ids) + count for ids in prompts], settings.end_tokens(model)
    for rows in batches(costs, int(GENERATED * runner.budget.share)):
        own, width = [prompts[row][::-1] for row in rows], len(prompts[rows[0]])
        mask = padded([[1] * len(ids) for ids in own], width, 0).flip(1).to(device_of(model))
        tokens = decoding.generate(model, padded(own, width, 0).flip(1), count, attention_mask=mask)
        said |= {row: _until(ids, ends) for row, ids in zip(rows, tokens.tolist(), strict=True)}
    return [said[row] for row in range(len(prompts))]


def _rows(runner: Runner, length: int) -> int:
    return max(1, int(GENERATED * runner.budget.share) // (length + ASKED))


def _until(ids: list[int], ends: Collection[int]) -> list[int]:
    return ids[: next((i + 1 for i, token in enumerate(ids) if token in ends), len(ids))]
