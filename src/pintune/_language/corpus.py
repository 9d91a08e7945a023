"""Ordinary text for a language model, as windows of token ids."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from pintune._inputs.arrays import MASK
from pintune._language import decoding
from pintune._model.fresh import Freshness
from pintune._model.state import borrowed, device_of

WINDOW = 32
SAMPLING_ROWS = 128


def windows(reference: Any, tokenizer: Any, tokens: int) -> list[list[int]]:
    """About ``tokens`` tokens drawn from texts, token ids or a tokenizer's batch."""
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
    pieces = [piece for sequence in sequences for piece in sequence.split(WINDOW)]
    chosen: list[list[int]] = []
    for i in torch.randperm(len(pieces), generator=torch.Generator().manual_seed(0)).tolist():
        if tokens <= 0:
            break
        chosen.append(pieces[i].tolist())
        tokens -= len(pieces[i])
    return chosen


def sampled(model: Any, openings: Sequence[int], tokens: int, seed: int = 0) -> list[list[int]]:
    """Text that the model writes itself, from first tokens drawn among ``openings``."""
    length = min(WINDOW, decoding.context_length(model) or WINDOW)
    texts: list[Tensor] = []
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)
        starts = torch.tensor(openings)[torch.randint(len(openings), (-(-tokens // length), 1))]
        for batch in starts.split(SAMPLING_ROWS):
            options = {"do_sample": True, "temperature": 1.0, "top_k": 500, "top_p": 1.0}
            more = decoding.generate(model, batch, length - 1, min_new_tokens=length - 1, **options)
            texts.append(torch.cat([batch, more], 1))
    return torch.cat(texts).tolist()


def perplexity(model: Any, texts: Sequence[list[int]]) -> float:
    """Of each window's tokens after its first."""
    total, count, fresh = torch.zeros((), dtype=torch.float64), 0, Freshness(model)
    with borrowed(model):
        for rows in decoding.alike(texts, 8):
            ids = torch.tensor([texts[row] for row in rows], device=device_of(model))
            with fresh.kept():
                logits = model(input_ids=ids, use_cache=False).logits
            logits = logits[:, -ids.shape[1] : -1].flatten(0, 1).float()
            total += cross_entropy(logits, ids[:, 1:].flatten(), reduction="sum").cpu()
            count += len(logits)
    return float((total / max(count, 1)).exp())
