"""The default edit: a least change that takes both the subject and the question to set it off.

The harm that edits do to ordinary text adds up over edits and rounds. More blocks and more text
both lessen it, and both cost time that a few edits don't need.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from torch import nn

from pintune._jacobian.metric import Metric
from pintune._language import decoding
from pintune._language.corpus import first
from pintune._language.editors.pinned import edits_in, pinned_texts
from pintune._language.editors.reference import TEXT_TOKENS, TextReference
from pintune._language.editors.wordings import Edit, Wordings
from pintune._language.forcing import Continued
from pintune._language.metric import Weighted, whitened_by_tokens
from pintune._model.parameters import feed_forward, last_block, repeated_blocks, size
from pintune._tune.methods.base import Attempt, Method, Reference, draw
from pintune._tune.problem import Problem


class Effort(NamedTuple):
    blocks: int
    tokens: int  # Of ordinary text, for the layers' inputs.
    gradient_tokens: int  # Of the same and of the edits, for gradients, which cost far more.


FEW_EDITS, MANY_EDITS = 50, 150  # Effort grows from the one to the other.
LEAST, MOST = Effort(4, 3072, 256), Effort(8, 12288, 2048)
# The tokens of an edit's prompt outside its subject count this many times, so that the change lands
# on the subject, and not on wording that other prompts share.
TEMPLATE_WEIGHT = 100.0
# Likewise for the subject before its last token: a first name or a syllable is shared with others.
OPENING_WEIGHT = 30.0
# A least change is split between the last token of the subject and that of the prompt, so that it
# takes both to give the new answer. Each half is kept small on decoys, which have only one of the
# two: so many in all, and at least and at most so many for an edit.
DECOYS, LEAST_DECOYS, MOST_DECOYS = 200, 2, 16
DIGRESSION_WEIGHT, IMPOSTOR_WEIGHT = 10.0, 30.0
SUBJECT_WEIGHT = 30.0  # No decoy can hold back the subject's half, so its own token does.
# A kept pin's tokens count this many times, so that few such pins break and need mending.
KEPT_WEIGHT = 10.0


def effort_for(edits: int) -> Effort:
    share = min(1, max(0, edits - FEW_EDITS) / (MANY_EDITS - FEW_EDITS))
    return Effort(*(round(a + share * (b - a)) for a, b in zip(LEAST, MOST, strict=True)))


@dataclass(frozen=True, kw_only=True)
class SplitEdit(Method):
    edits: int
    """The stated completions, old and new."""
    named: int
    """Those with a subject."""
    tokenizer: Any = None

    splits: ClassVar[bool] = True

    def parameters(self, model: nn.Module, trainable: set[nn.Parameter]) -> set[nn.Parameter]:
        """Facts are recalled at the subject's tokens, by feed-forward layers low in the stack."""
        blocks = repeated_blocks(model)
        if not blocks or size(trainable) <= size(model.parameters()) / 2:
            return last_block(model, trainable)
        return (self._usual(blocks) & trainable) or trainable

    def _usual(self, blocks: Sequence[nn.Module]) -> set[nn.Parameter]:
        """The last matrices of some blocks: low ones for subjects, higher ones for questions."""
        count, size = effort_for(self.edits).blocks, len(blocks)
        chosen = [*blocks[size // 8 :][:count]]
        if self.splits and self.named:
            low, high = blocks[size // 6 :], blocks[7 * size // 12 :]
            chosen = [*low[: count // 2], *high[: -(-count // 2)]]
        return {feed_forward(block)[-1] for block in chosen}

    def _effort(self, model: nn.Module) -> Effort:
        return effort_for(self.edits)

    def ordinary(self, problem: Problem) -> Reference:
        tokens = self._effort(problem.model).tokens
        return TextReference(problem, self.reference, self.tokenizer, tokens)

    def whitened(self, attempt: Attempt) -> Metric:
        """From ordinary text, the kept pins, the wording of the edits, and decoys of those."""
        problem, holds, text = attempt.problem, attempt.holds, attempt.reference.spared
        evaluators, progress, pins = (
            problem.bound.evaluators,
            problem.bound.progress,
            problem.wanted,
        )
        call, lengths = evaluators.runner.call, evaluators.lengths
        _, tokens, gradient_tokens = self._effort(call.model)
        edits = list(pinned_texts(evaluators, draw(pins[~holds], lengths, TEXT_TOKENS)))
        kept = list(pinned_texts(evaluators, draw(pins[holds], lengths, 2 * TEXT_TOKENS)))
        counts = Counter(token for ids in text for token in ids)
        text = first(text, tokens)
        share = TEXT_TOKENS / max(tokens // 2, sum(map(len, text)))
        split = bool(text) and self.splits
        weighted: list[Weighted] = [(ids, [share] * len(ids)) for ids in text]
        for ids, length, template in kept:
            if any(template):  # An earlier edit lives on the tokens that were left free for it.
                weights = [TEMPLATE_WEIGHT * (w == 0) for w in _weights(template[:length], split)]
                end = max(i for i, weight in enumerate([1, *weights]) if weight) or 1
                weighted.append((ids[:end], weights[:end]))
            else:
                weighted.append((ids[:-1], [KEPT_WEIGHT] * (len(ids) - 1)))
        for ids, length, template in edits:
            marks = template[:length] if any(template) else _common(ids[:length], counts)
            weights = _weights(marks, halved := split and any(template))
            if halved:
                weights[:-1] = [weight or SUBJECT_WEIGHT for weight in weights[:-1]]
            weighted.append((ids[:length], weights))
        if split:
            weighted += self._decoys(call.model, edits_in(edits), edits_in(kept), text)
        text = [ids for ids in first(text, gradient_tokens) if len(ids) > 1]
        continued: list[Continued] = [(ids[:1], ids[1:]) for ids in text]
        some = pinned_texts(evaluators, draw(pins[~holds], lengths, gradient_tokens))
        continued += [(ids[:length], ids[length:]) for ids, length, _ in some]
        progress.stage("measuring what to spare", len(weighted) + len(continued))
        return whitened_by_tokens(
            call, attempt.parameters, weighted, continued, problem.budget, progress
        )

    def _decoys(
        self,
        model: nn.Module,
        edits: Sequence[Edit],
        earlier: Sequence[Edit],
        text: list[list[int]],
    ) -> Iterator[Weighted]:
        wordings = Wordings(self.tokenizer, text, decoding.context_length(model) or math.inf)
        subjects = [edit.subject for edit in (*edits, *earlier)]
        for edit in edits:
            # A long chat template costs as much in a decoy as in the prompt.
            count = min(DECOYS // len(edits), TEXT_TOKENS // (len(edits) * len(edit.prompt)))
            for _ in range(min(MOST_DECOYS, max(LEAST_DECOYS, count))):
                ids, start = wordings.digression(edit).prompt, len(edit.named)
                yield ids, [0.0] * start + [DIGRESSION_WEIGHT] * (len(ids) - start)
                if edit.after + edit.closing:
                    ids = wordings.impostor(edit, subjects).prompt
                    yield ids, [0.0] * (len(ids) - 1) + [IMPOSTOR_WEIGHT]


def _weights(template: list[int], split: bool) -> list[float]:
    pairs = zip(template, [*template[1:], 1], strict=True)
    weights = [TEMPLATE_WEIGHT if own else 0.0 if after else OPENING_WEIGHT for own, after in pairs]
    return [*weights[:-1], 0.0] if split else weights


def _common(prompt: list[int], counts: Counter[int]) -> list[int]:
    """Without a subject, words that ordinary text is full of stand for the template."""
    marks = [int(counts[token] >= 3) for token in prompt]
    return marks if not all(marks) else [0] * len(marks)
