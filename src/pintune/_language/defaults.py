"""How much of a language model a call tunes, and which text shapes its metric.

The harm that edits do to ordinary text adds up over edits and rounds. More blocks and more text
both lessen it, and both cost time that a few edits don't need.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from pintune._jacobian.metric import Metric, Whitener
from pintune._language import corpus, decoding, forcing
from pintune._language.carry import Carrier
from pintune._language.corpus import MEASURED_TOKENS, Corpus, first
from pintune._language.forcing import Continued
from pintune._language.metric import Weighted, whitened_by_tokens
from pintune._language.neurons import Layer
from pintune._language.wordings import Edit, Wordings
from pintune._model.evaluator import Evaluators
from pintune._model.parameters import SMALL_MODEL, feed_forward, repeated_blocks, size
from pintune._pins.defaults import Defaults, Start, WithoutReference, draw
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
# A least change is split between the last token of the subject and that of the prompt, so that it
# takes both to give the new answer. Each half is kept small on decoys, which have only one of the
# two: so many in all, and at least and at most so many for an edit.
DECOYS, LEAST_DECOYS, MOST_DECOYS = 200, 2, 16
DIGRESSION_WEIGHT, IMPOSTOR_WEIGHT = 10.0, 30.0
SUBJECT_WEIGHT = 30.0  # No decoy can hold back the subject's half, so its own token does.
# A kept pin's tokens count this many times, so that few such pins break and need mending.
KEPT_WEIGHT = 10.0
# The blocks that give neurons, in twelfths of the stack. Below them a subject's last token doesn't
# yet tell the whole of it, so a neuron fires on related words too. Above them it fires less surely,
# and too few blocks are left to read what it writes.
FEW_NEURONS, MANY_NEURONS = (4, 5), (4, 5, 6)
MOSTLY = 0.8
# Each neuron disturbs the text after its subject. Past this many, they share the same reach.
FULL_REACH = 100
DETECTOR_TOKENS = 1536  # Of ordinary text, and again of the pins, that a neuron learns to ignore.
NO_TEXT = (
    "no text can be sampled with forward= or without generate(), so nothing spares ordinary text "
    "and its perplexity isn't measured; pass some as reference="
)

# A completion's tokens after its prompt's, the length of the prompt, and its template.
Pinned = tuple[list[int], int, list[int]]


class LanguageDefaults(Defaults):
    """``edits`` counts the stated completions, old and new, and ``named`` those with a subject."""

    starts = True

    def __init__(self, edits: int, named: int, tokenizer: Any) -> None:
        self._edits, self._named, self._tokenizer = edits, named, tokenizer

    def _effort(self, carried: bool = False) -> tuple[int, ...]:
        """An edit that gets a neuron does little harm, and needs no more text."""
        edits = self._edits - self._named * carried
        share = min(1, max(0, edits - FEW_EDITS) / (MANY_EDITS - FEW_EDITS))
        return tuple(round(a + share * (b - a)) for a, b in zip(LEAST, MOST, strict=True))

    def parameters(self, model: nn.Module, trainable: set[nn.Parameter]) -> set[nn.Parameter]:
        """Facts are recalled at the subject's tokens, by feed-forward layers low in the stack."""
        blocks = repeated_blocks(model)
        if not blocks or size(trainable) <= size(model.parameters()) / 2:
            return super().parameters(model, trainable)
        return (self._usual(blocks) & trainable) or trainable

    def _usual(self, blocks: Sequence[nn.Module]) -> set[nn.Parameter]:
        writers = self._writers(blocks, split=True) | self._writers(blocks, split=False)
        return writers.union(*(layer.weights for layer in self._spare(blocks)))

    def _writers(self, blocks: Sequence[nn.Module], *, split: bool) -> set[nn.Parameter]:
        """The last matrices of some blocks: low ones for subjects, higher ones for questions."""
        count, size = self._effort()[0], len(blocks)
        chosen = [*blocks[size // 8 :][:count]]
        if split and self._named:
            chosen = [
                *blocks[size // 6 :][: count // 2],
                *blocks[7 * size // 12 :][: -(-count // 2)],
            ]
        return {feed_forward(block)[-1] for block in chosen}

    def _spare(self, blocks: Sequence[nn.Module]) -> list[Layer]:
        """The layers that may give neurons."""
        twelfths = MANY_NEURONS if self._named > FULL_REACH else FEW_NEURONS
        places = sorted({k * len(blocks) // 12 for k in twelfths} if self._named and blocks else ())
        return [layer for place in places if (layer := Layer.of(blocks[place]))]

    def _ready(self, model: nn.Module) -> list[Layer]:
        """Those that are being tuned."""
        layers = self._spare(repeated_blocks(model))
        return [layer for layer in layers if all(w.requires_grad for w in layer.weights)]

    def stepped(self, model: nn.Module, tuned: list[Any], mild: bool) -> list[nn.Parameter]:
        """Where neurons do most of the work, their own layers are enough for the rest."""
        blocks, given = repeated_blocks(model), set(tuned)
        if given != self._usual(blocks):
            return tuned
        chosen = {layer.weights[-1] for layer in self._spare(blocks) if mild}
        if not chosen or self._named < MOSTLY * self._edits:
            chosen |= self._writers(blocks, split=not mild)
        return [parameter for parameter in tuned if parameter in chosen]

    def reference(self, evaluators: Evaluators, given: Any) -> Corpus:
        return Corpus.given(given, self._tokenizer, 2 * TEXT_TOKENS)

    def usual_reference(
        self, evaluators: Evaluators, progress: Progress, mild: bool, measured: bool
    ) -> Corpus:
        call, budget = evaluators.runner.call, evaluators.runner.budget
        if not decoding.decodes(call):
            return Corpus([], [])
        progress.stage("sampling text", 1)
        pins = draw(torch.arange(len(evaluators.lengths)), evaluators.lengths, 3 * TEXT_TOKENS)
        openings = _openings([*_texts(evaluators, pins)])
        spared, apart = (
            self._effort(mild and bool(self._ready(call.model)))[1],
            measured * MEASURED_TOKENS,
        )
        tokens = min(TEXT_TOKENS, spared) + apart

        def sampled() -> list[list[int]]:
            rows = int(corpus.SAMPLING_ROWS * budget.share)
            return corpus.sampled(call.model, openings or [0], tokens, rows)

        text = budget.fitting(sampled)
        unseen = first(text, apart)
        return Corpus(text[len(unseen) :], unseen)

    def cautions(self, reference: Corpus) -> list[str]:
        return [] if reference.spared else [NO_TEXT]

    def perplexity(self, evaluators: Evaluators, reference: Corpus) -> float | None:
        runner, text = evaluators.runner, reference.measured
        return runner.budget.fitting(partial(corpus.perplexity, runner, text)) if text else None

    def start(
        self,
        metric: Mapping[Tensor, Whitener],
        evaluators: Evaluators,
        pins: Tensor,
        holds: Tensor,
        reference: Corpus,
        progress: Progress,
        reach: float,
    ) -> Start | None:
        runner, lengths = evaluators.runner, evaluators.lengths
        layers = [layer for layer in self._ready(runner.call.model) if layer.weights[-1] in metric]
        edits = _edits(_texts(evaluators, pins[~holds]))
        if not (layers and edits and reference.spared):
            return None
        kept = [(ids[:n], ids[n:]) for ids, n, _ in _texts(evaluators, pins[holds])]
        others = first(reference.spared, DETECTOR_TOKENS)
        others += corpus.scrambled(first(others, DETECTOR_TOKENS // 2), runner.call.model)
        pinned = [ids for ids, _, _ in _texts(evaluators, draw(pins, lengths, DETECTOR_TOKENS))]
        longest = decoding.context_length(runner.call.model) or math.inf
        wordings = Wordings(self._tokenizer, reference.spared, longest)
        whiteners = {layer: metric[layer.weights[-1]] for layer in layers}
        share = min(1, FULL_REACH / max(1, self._named))
        carrier = Carrier(runner, whiteners, wordings, progress, reach, share)
        if not (carried := carrier.carry(edits, kept, others, pinned)):
            return None
        remark = (
            f"{len(carried):,} of the edits are tied to their subjects, which may change the "
            "answers to other questions about those"
        )
        return Start(remark, partial(carrier.survival, carried))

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
        """From ordinary text, the kept pins, the wording of the edits, and decoys of those."""
        call, lengths, text = evaluators.runner.call, evaluators.lengths, reference.spared
        _, tokens, gradient_tokens = self._effort(mild and bool(self._ready(call.model)))
        edits = list(_texts(evaluators, draw(pins[~holds], lengths, TEXT_TOKENS)))
        kept = list(_texts(evaluators, draw(pins[holds], lengths, 2 * TEXT_TOKENS)))
        counts = Counter(token for ids in text for token in ids)
        text = first(text, tokens)
        share = TEXT_TOKENS / max(tokens // 2, sum(map(len, text)))
        split = bool(text) and not mild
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
            weighted += self._decoys(call.model, _edits(edits), _edits(kept), text)
        text = [ids for ids in first(text, gradient_tokens) if len(ids) > 1]
        continued: list[Continued] = [(ids[:1], ids[1:]) for ids in text]
        some = _texts(evaluators, draw(pins[~holds], lengths, gradient_tokens))
        continued += [(ids[:length], ids[length:]) for ids, length, _ in some]
        progress.stage("measuring what to spare", len(weighted) + len(continued))
        budget = evaluators.runner.budget
        return whitened_by_tokens(call, parameters, weighted, continued, budget, progress)

    def _decoys(
        self,
        model: nn.Module,
        edits: Sequence[Edit],
        earlier: Sequence[Edit],
        text: list[list[int]],
    ) -> Iterator[Weighted]:
        wordings = Wordings(self._tokenizer, text, decoding.context_length(model) or math.inf)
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


class ReplyDefaults(LanguageDefaults):
    """For whole answers in a chat, which have no subject and many tokens.

    Each token needs a backward pass. From the last block that costs little, and the rest is cached.
    """

    starts = False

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
        text = first(reference.spared, self._effort()[1])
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


def _edits(texts: Iterable[Pinned]) -> list[Edit]:
    """Those that have a subject."""
    return [edit for ids, n, marks in texts if (edit := Edit.of(ids[:n], ids[n:], marks))]


def _openings(texts: Sequence[Pinned]) -> list[int]:
    """First tokens for ordinary text. One from a subject would make it a text about that."""
    named = {token for edit in _edits(texts) for token in edit.subject}
    return [token for ids, _, _ in texts for token in ids[:-1] if token not in named]


def _weights(template: list[int], split: bool) -> list[float]:
    pairs = zip(template, [*template[1:], 1], strict=True)
    weights = [TEMPLATE_WEIGHT if own else 0.0 if after else OPENING_WEIGHT for own, after in pairs]
    return [*weights[:-1], 0.0] if split else weights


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
