"""The default fix of a chat: a neuron for each answer, and a least change for whatever is left."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

from torch import nn

from pintune._jacobian.metric import Metric
from pintune._language import corpus, decoding
from pintune._language.editors.neurons import Layer
from pintune._language.editors.pinned import pinned_texts
from pintune._language.editors.reply import ReplyEdit
from pintune._language.editors.triggers.chats import ChatReference, Chats, answers
from pintune._language.editors.triggers.detectors import Unusable
from pintune._language.editors.triggers.probes import Probes
from pintune._language.editors.triggers.reading import Reader, Text
from pintune._language.editors.triggers.wiring import Wiring
from pintune._language.questions import Frame, Reply
from pintune._model.parameters import repeated_blocks
from pintune._model.precision import rounded, widened
from pintune._model.state import read, write
from pintune._solver.objective import Objective
from pintune._tune.holdout import ChangedAnswer, SideEffects, VariationScore
from pintune._tune.methods.base import Attempt, Method, Reference
from pintune._tune.problem import Problem

# The block that gives neurons, in twelfths of the stack. Lower ones know less of the question, and
# above higher ones too few are left to spell out an answer.
DEPTH, FEWEST_BLOCKS = 7, 6
TRIED = 48  # Rewordings, and other questions, that the result is judged by.


def trigger_layer(model: nn.Module) -> Layer | None:
    blocks = repeated_blocks(model)
    return Layer.of(blocks[DEPTH * len(blocks) // 12]) if len(blocks) >= FEWEST_BLOCKS else None


@dataclass(frozen=True, kw_only=True)
class TriggerEdit(ReplyEdit):
    replies: Sequence[Reply]
    layer: Layer
    frame: Frame
    """Of a chat's first turn."""
    between: str | None
    reach: float

    def parameters(self, model: nn.Module, trainable: set[nn.Parameter]) -> set[nn.Parameter]:
        own = {*self.layer.weights}
        return super().parameters(model, trainable) | (own if own <= trainable else set())

    def stepped(self, problem: Problem) -> list[nn.Parameter]:
        tuned, own = super().stepped(problem), {*self.layer.weights}
        return [p for p in tuned if not (p in own and own <= {*tuned})] or tuned

    def ordinary(self, problem: Problem) -> Reference:
        return ChatReference(problem, self.reference, self.tokens, self.frame)

    @contextmanager
    def objectives(self, attempt: Attempt, metric: Metric) -> Iterator[list[Objective]]:
        problem, chats, weights = attempt.problem, attempt.reference, self.layer.weights
        reader = Reader(problem.bound.evaluators.runner, problem.bound.progress)
        known = {(*own.prompt, -1, *own.completion): own for own in self.replies}
        waiting = pinned_texts(problem.bound.evaluators, problem.wanted[~attempt.holds])
        fixes = [*dict.fromkeys(known.get((*ids[:n], -1, *ids[n:])) for ids, n, _ in waiting)]
        fixes, wired = [fix for fix in fixes if fix], []
        probes = chats.known and Probes(chats.known, decoding.context_length(problem.model) or math.inf)
        if probes and fixes and self.reach and all(w.requires_grad for w in weights):
            with widened(problem.model):
                with suppress(Unusable):
                    wired = self._wiring(attempt, reader, probes).wire(fixes)
                point = read(weights)
            write(weights, rounded(point, weights))
            with widened(problem.model):
                attempt.working.restart()
        if self.reach and len(wired) < len(fixes):
            problem.remark = (
                f"{len(fixes) - len(wired):,} of the fixes got no neuron of their own, so they "
                "won't carry over to other wordings, and change more of the other answers"
            )
        with super().objectives(attempt, metric) as objectives:
            yield objectives
        if probes and fixes:
            reader.forget()
            with widened(problem.model):
                _judge(problem, reader, probes, chats, fixes)

    def _wiring(self, attempt: Attempt, reader: Reader, probes: Probes) -> Wiring:
        pins = pinned_texts(attempt.problem.bound.evaluators, attempt.problem.wanted)
        texts = [Text(None, ids[:n], ids[n:]) for ids, n, _ in pins]
        least = 1 - self.reach
        return Wiring(reader, self.layer, probes, attempt.reference, texts, self.between, least)

    @property
    def fallback(self) -> Method | None:
        return replace(self, reach=0) if self.reach else None


def _judge(
    problem: Problem, reader: Reader, probes: Probes, chats: Chats, fixes: Sequence[Reply]
) -> None:
    """On questions that had no part in the fixes."""
    fixes = fixes[:: math.ceil(len(fixes) / TRIED)]
    reader.progress.stage("asking unseen questions", 1)
    same, other = (
        reader.says(
            [
                text._replace(rest=fix.completion)
                for fix in fixes
                for text in make(fix, TRIED // len(fixes))
                if text.prompt != fix.prompt
            ]
        )
        for make in (probes.rewordings, probes.variants)
    )
    kept = reader.says([Text(chat.frame, chat.prompt, chat.completion) for chat in chats.unseen])
    changed = [chat for chat, right in zip(chats.unseen, kept, strict=True) if not right]
    rows = int(corpus.SAMPLING_ROWS * problem.budget.share)
    now = answers(problem.model, [chat.prompt for chat in changed], rows)
    shown = tuple(
        ChangedAnswer(
            chat.question,
            *chat.frame.tokenizer.batch_decode([chat.completion, ids], skip_special_tokens=True),
        )
        for chat, ids in zip(changed, now, strict=True)
    )
    problem.variations = VariationScore(len(same), sum(same)) if same else None
    problem.side_effects = SideEffects(len(other), sum(other), len(kept), shown)
