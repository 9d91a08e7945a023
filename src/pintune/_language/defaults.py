"""How much of a language model a call tunes, and which text shapes its metric.

The harm that edits do to ordinary text adds up over edits and rounds. More blocks and more text
both lessen it, and both cost time that a few edits don't need.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

from torch import Tensor, nn

from pintune._jacobian.metric import Metric
from pintune._language import corpus, decoding, forcing
from pintune._language.forcing import Continued
from pintune._language.metric import Weighted, whitened_by_tokens
from pintune._model.evaluator import Evaluators
from pintune._model.parameters import SMALL_MODEL, feed_forward, repeated_blocks, size
from pintune._pins.defaults import Defaults, WithoutReference, draw
from pintune._progress import Progress

FEW_EDITS, MANY_EDITS = 50, 150
# Up to the one and from the other: blocks, tokens of ordinary text for the layers' inputs, and
# tokens of the same and of the edits for gradients, which cost far more.
LEAST, MOST = (4, 3072, 256), (8, 12288, 2048)
TEXT_TOKENS = 6144  # Ordinary text weighs as much as this many tokens. No more are sampled.
# The tokens of an edit's prompt outside its subject count this many times, so that the change lands
# on the subject, and not on wording that other prompts share.
TEMPLATE_WEIGHT = 100.0
# Likewise for the subject before its last token: a first name or a syllable is shared with others.
OPENING_WEIGHT = 30.0
# A kept pin's tokens count this many times, so that few such pins break and need mending.
KEPT_WEIGHT = 10.0

# A completion's tokens after its prompt's, the length of the prompt, and its template.
Pinned = tuple[list[int], int, list[int]]


class LanguageDefaults(Defaults):
    """``edits`` counts the stated completions, old and new."""

    def __init__(self, edits: int, tokenizer: Any) -> None:
        share = min(1, max(0, edits - FEW_EDITS) / (MANY_EDITS - FEW_EDITS))
        effort = (round(a + share * (b - a)) for a, b in zip(LEAST, MOST, strict=True))
        self.blocks, self.tokens, self.gradient_tokens = effort
        self._tokenizer = tokenizer

    def parameters(self, model: nn.Module, trainable: set[nn.Parameter]) -> set[nn.Parameter]:
        """Facts are recalled at the subject's tokens, by feed-forward layers low in the stack."""
        blocks = repeated_blocks(model)
        if not blocks or size(trainable) <= size(model.parameters()) / 2:
            return super().parameters(model, trainable)
        chosen = {feed_forward(block)[-1] for block in blocks[len(blocks) // 8 :][: self.blocks]}
        return (chosen & trainable) or trainable

    def reference(self, evaluators: Evaluators, given: Any) -> list[list[int]]:
        return corpus.windows(given, self._tokenizer, 2 * TEXT_TOKENS)

    def metric(
        self,
        parameters: Sequence[Tensor],
        evaluators: Evaluators,
        pins: Tensor,
        holds: Tensor,
        reference: Any,
        progress: Progress,
        mild: bool = False,
    ) -> Metric:
        """From ordinary text, the kept pins, and the wording of the edits."""
        call, lengths, text = evaluators.runner.call, evaluators.lengths, reference or []
        edits = list(_texts(evaluators, draw(pins[~holds], lengths, TEXT_TOKENS)))
        kept = list(_texts(evaluators, draw(pins[holds], lengths, 2 * TEXT_TOKENS)))
        text = text or self._sampled(evaluators, edits + kept, progress)
        counts = Counter(token for ids in text for token in ids)
        text = _first(text, self.tokens)
        share = TEXT_TOKENS / max(self.tokens // 2, sum(map(len, text)))
        weighted: list[Weighted] = [(ids, [share] * len(ids)) for ids in text]
        for ids, length, template in kept:
            if any(template):  # An earlier edit lives on the last token of its subject.
                weights = [TEMPLATE_WEIGHT * (w == 0) for w in _weights(template[:length])]
                weighted.append((ids[:length], weights))
            else:
                weighted.append((ids[:-1], [KEPT_WEIGHT] * (len(ids) - 1)))
        for ids, length, template in edits:
            marks = template[:length] if any(template) else _common(ids[:length], counts)
            weighted.append((ids[:length], _weights(marks)))
        text = [ids for ids in _first(text, self.gradient_tokens) if len(ids) > 1]
        continued: list[Continued] = [(ids[:1], ids[1:]) for ids in text]
        some = _texts(evaluators, draw(pins[~holds], lengths, self.gradient_tokens))
        continued += [(ids[:length], ids[length:]) for ids, length, _ in some]
        progress.stage("measuring the metric", len(weighted) + len(continued))
        budget = evaluators.runner.budget
        return whitened_by_tokens(call, parameters, weighted, continued, budget, progress)

    def _sampled(
        self, evaluators: Evaluators, pinned: Sequence[Pinned], progress: Progress
    ) -> list[list[int]]:
        if not decoding.decodes(call := evaluators.runner.call):
            return []
        progress.stage("sampling text", 1)
        openings = [token for ids, _, _ in pinned for token in ids[:-1]]
        return corpus.sampled(call.model, openings, min(TEXT_TOKENS, self.tokens))


class ReplyDefaults(LanguageDefaults):
    """For whole answers in a chat, which have no subject and many tokens.

    Each token needs a backward pass. From the last block that costs little, and the rest is cached.
    """

    def parameters(self, model: nn.Module, trainable: set[nn.Parameter]) -> set[nn.Parameter]:
        return Defaults.parameters(self, model, trainable)

    def metric(
        self,
        parameters: Sequence[Tensor],
        evaluators: Evaluators,
        pins: Tensor,
        holds: Tensor,
        reference: Any,
        progress: Progress,
        mild: bool = False,
    ) -> Metric:
        """From the pins' answers and ordinary text."""
        some = list(_texts(evaluators, draw(pins, evaluators.lengths, TEXT_TOKENS)))
        text = _first(reference or self._sampled(evaluators, some, progress), self.tokens)
        text, ordinary = [ids for ids in text if len(ids) > 1], None
        if text:
            firsts, rests = [ids[:1] for ids in text], [ids[1:] for ids in text]
            inputs = forcing.continuations(firsts, rests, [[]] * len(text))
            ordinary = evaluators.runner.evaluator(inputs, forcing.TeacherForcing())
        return Defaults.metric(self, parameters, evaluators, pins, holds, ordinary, progress)


class DecoderDefaults(WithoutReference):
    """For an encoder-decoder: the decoder's last feed-forward layer, so the encoder runs once.

    Of a small one, all matrices in the decoder's blocks.
    """

    def parameters(self, model: Any, trainable: set[nn.Parameter]) -> set[nn.Parameter]:
        stacks = [m for m in model.get_decoder().children() if isinstance(m, nn.ModuleList)]
        blocks: Any = max(stacks, key=len, default=[model])
        small = size(trainable) <= SMALL_MODEL
        chosen = (
            (p for block in blocks for p in block.parameters())
            if small
            else feed_forward(blocks[-1])
        )
        return ({p for p in chosen if p.ndim > 1} & trainable) or trainable


def _first(text: list[list[int]], tokens: int) -> list[list[int]]:
    return text[: bisect_right(list(accumulate(map(len, text))), tokens)]


def _weights(template: list[int]) -> list[float]:
    pairs = zip(template, [*template[1:], 1], strict=True)
    return [TEMPLATE_WEIGHT if own else 0.0 if after else OPENING_WEIGHT for own, after in pairs]


def _common(prompt: list[int], counts: Counter[int]) -> list[int]:
    """Without a subject, words that ordinary text is full of stand for the template."""
    marks = [int(counts[token] >= 3) for token in prompt]
    return marks if not all(marks) else [0] * len(marks)


def _texts(evaluators: Evaluators, pins: Tensor) -> Iterator[Pinned]:
    for evaluator, _, rows in evaluators.split(pins):
        if (inputs := evaluator.inputs).structure == forcing.CONTINUATION:
            marks = inputs.assemble(inputs.take(rows))["template"].tolist()
            for (prompt, rest), template in zip(forcing.texts(inputs, rows), marks, strict=True):
                yield prompt + rest, len(prompt), template
