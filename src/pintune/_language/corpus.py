"""Ordinary text for a language model, as windows of token ids."""

import math
import random
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from pintune._inputs.arrays import MASK
from pintune._language import decoding, forcing, leads
from pintune._model.evaluator import Runner

WINDOW = 32
SAMPLING_ROWS = 256
CANDIDATES = 500  # For each sampled token.
MEASURED_TOKENS = 2048


@dataclass(frozen=True)
class Corpus:
    spared: list[list[int]]  # It shapes the change.
    measured: list[list[int]]  # The solver never sees it.

    @classmethod
    def given(cls, reference: Any, tokenizer: Any, tokens: int) -> "Corpus":
        """The first half of a user's text is spared, up to ``tokens``, and the second measured."""
        rows = _sequences(reference, tokenizer)
        rows = rows if rows[1:] else list(rows[0].split(WINDOW))
        half = max(1, len(rows) // 2)
        measured = [ids for ids in _windows(rows[half:], MEASURED_TOKENS) if len(ids) > 1]
        return cls(_windows(rows[:half], tokens), measured)


def first(text: list[list[int]], tokens: int) -> list[list[int]]:
    return text[: bisect_right(list(accumulate(map(len, text))), tokens)]


def _sequences(reference: Any, tokenizer: Any) -> list[Tensor]:
    """From texts, token ids or a tokenizer's batch."""
    if isinstance(reference, Mapping):
        ids = [torch.as_tensor(row) for row in reference["input_ids"]]
        masks = reference.get(MASK, [torch.ones_like(row) for row in ids])
        reference = [row[torch.as_tensor(mask) != 0] for row, mask in zip(ids, masks, strict=True)]
    rows = [reference] if isinstance(reference, str) else list(reference)
    if rows and all(isinstance(row, str) for row in rows):
        if tokenizer is None:
            raise ValueError(
                "pins from a file have no tokenizer, so give the reference as token ids"
            )
        rows = tokenizer(rows, verbose=False)["input_ids"]
    elif rows and torch.as_tensor(rows[0]).ndim == 0:
        rows = [rows]
    sequences = [torch.as_tensor(row) for row in rows if len(row)]
    if not sequences or any(s.ndim != 1 or s.is_floating_point() for s in sequences):
        raise ValueError("for Completions it must hold texts or token ids")
    return sequences


def _windows(sequences: Sequence[Tensor], tokens: int) -> list[list[int]]:
    """A draw of about ``tokens`` tokens."""
    pieces = [piece for sequence in sequences for piece in sequence.split(WINDOW)]
    chosen: list[list[int]] = []
    for i in torch.randperm(len(pieces), generator=torch.Generator().manual_seed(0)).tolist():
        if tokens <= 0:
            break
        chosen.append(pieces[i].tolist())
        tokens -= len(pieces[i])
    return chosen


def sampled(model: Any, openings: Sequence[int], tokens: int, rows: int) -> list[list[int]]:
    """Text that the model writes itself, from first tokens drawn among ``openings``."""
    length = min(WINDOW, decoding.context_length(model) or WINDOW)
    draw = torch.Generator().manual_seed(0)
    drawn = torch.randint(len(openings), (-(-tokens // length), 1), generator=draw)
    starts = torch.tensor(openings)[drawn]
    rests = continued(model, starts, length - 1, rows, draw, min_new_tokens=length - 1)
    return [start + rest for start, rest in zip(starts.tolist(), rests, strict=True)]


def continued(
    model: Any,
    starts: Tensor,
    count: int,
    rows: int,
    draw: torch.Generator | None = None,
    **options: Any,
) -> list[list[int]]:
    """Up to ``count`` sampled tokens after each of ``starts``, in batches of so many ``rows``."""
    draw = draw or torch.Generator().manual_seed(0)

    def choose(_: Tensor, scores: Tensor) -> Tensor:
        """``generate()`` would draw a random number for every token of the vocabulary."""
        best = scores.topk(min(CANDIDATES, scores.shape[1]), sorted=False)
        chances = best.values.float().softmax(1).nan_to_num(1).cpu()
        chosen = best.indices.gather(1, chances.multinomial(1, generator=draw).to(scores.device))
        return scores.scatter_(1, chosen, math.inf)

    options["logits_processor"] = [choose]
    said = (decoding.generate(model, own, count, **options) for own in starts.split(max(1, rows)))
    return [ids for batch in said for ids in batch.tolist()]


def scrambled(text: list[list[int]], model: Any) -> list[list[int]]:
    """With random tokens for half of its own. They stand for the rare words that it lacks."""
    draw, size = random.Random(0), model.get_input_embeddings().num_embeddings
    return [[draw.choice([t, int(draw.random() ** 2 * size)]) for t in ids] for ids in text]


def perplexity(runner: Runner, texts: Sequence[list[int]]) -> float:
    """Of each window's tokens after its first."""
    total = 0.0
    for rows in decoding.alike(texts, max(1, int(8 * runner.budget.share))):
        own = [(texts[row][:1], texts[row][1:]) for row in rows]
        total += float(forcing.scored(runner.call, own, leads.log_probabilities)[0].sum())
    return float(torch.tensor(-total / sum(len(ids) - 1 for ids in texts)).double().exp())
