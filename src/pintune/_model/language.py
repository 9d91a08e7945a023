"""Causal language models: margins by teacher forcing, and decoding with ``generate()``.

Inputs of the structure ``CONTINUATION`` are right-padded token ids with two more sequences:
``answer`` has one more than the wanted next token at each position that must predict one, and
``template`` marks the prompt's tokens outside its subject. Both are zero elsewhere.
"""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from pintune._inputs.arrays import MASK
from pintune._inputs.inputs import Inputs
from pintune._model.state import device_of

CONTINUATION = "continuation"
RIVALS = 6
SOFT, COLUMNS = RIVALS, RIVALS + 2  # See `margins`.
SOFTNESS = 0.5  # In logits.
BARELY = 1e-9  # The slack of a token that wins a tie, as is common in half precision.
DECODING_ROWS, DECODING_TOKENS = 128, 4096

# Entries of a generation config that leave greedy decoding as teacher forcing sees it.
HARMLESS = re.compile(
    r"_.*|.*_token_id|output_.*|transformers_version|use_cache|max_length|max_new_tokens"
    r"|do_sample|temperature|top_[kp]"
)

Tokens = Sequence[int]
Continued = tuple[Tokens, Tokens]  # A prompt, and its completion.


def continuations(
    prompts: Sequence[Tokens], completions: Sequence[Tokens], templates: Sequence[Tokens]
) -> Inputs:
    columns: dict[str, list[list[int]]] = {"answer": [], MASK: [], "input_ids": [], "template": []}
    for prompt, completion, template in zip(prompts, completions, templates, strict=True):
        ids = [*prompt, *completion[:-1]]
        columns["input_ids"].append(ids)
        columns[MASK].append([1] * len(ids))
        columns["answer"].append([0] * (len(prompt) - 1) + [token + 1 for token in completion])
        columns["template"].append(list(template))
    width = max(map(len, columns[MASK]), default=1)
    leaves = tuple(padded(rows, width, 0) for rows in columns.values())
    return Inputs(leaves, CONTINUATION, tuple(columns), torch.arange(len(prompts)))


def padded(rows: Sequence[Tokens], width: int, fill: int) -> Tensor:
    flat = torch.tensor([[*row, *[fill] * (width - len(row))] for row in rows], dtype=torch.long)
    return flat.view(len(rows), width)


def margins(
    model: Any, run: Callable[[dict[str, Any]], Tensor], batch: Mapping[str, Tensor]
) -> Tensor:
    """``(samples, tokens, COLUMNS)``: by how much each wanted token beats its best rivals.

    Then come its margin over a soft maximum of many rivals, and its own logit, which shows the
    scale of the rounding. A shorter completion repeats its last token. The output layer sees only
    the positions that count.
    """
    wanted = batch["answer"] > 0
    counts, first = wanted.sum(1, keepdim=True), wanted.byte().argmax(1, keepdim=True)
    at = first + torch.arange(int(counts.max()), device=first.device).minimum(counts - 1)
    sample, picked = torch.arange(len(at), device=at.device)[:, None], []

    def pick(_: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        picked.append(True)
        return args[0][sample, at], *args[1:]

    with ExitStack() as stack:
        if head := getattr(model, "get_output_embeddings", lambda: None)():
            stack.enter_context(head.register_forward_pre_hook(pick))
        logits = run({"input_ids": batch["input_ids"], MASK: batch[MASK]})
    if logits.ndim != 3:
        raise ValueError(f"Completions need a causal language model, not logits {logits.shape}")
    logits = logits if picked else logits[sample, at]
    target = (batch["answer"][sample, at] - 1)[..., None]
    own = logits.gather(2, target)
    best = logits.detach().scatter(2, target, -math.inf).topk(min(64, logits.shape[2] - 1)).indices
    rivals = logits.gather(2, best)
    soft = (rivals / SOFTNESS).logsumexp(2, keepdim=True) * SOFTNESS
    return torch.cat([own - rivals[..., :RIVALS], own - soft, own], 2)


def context_length(model: Any) -> int | None:
    return getattr(getattr(model, "config", None), "max_position_embeddings", None)


def end_tokens(model: Any) -> list[int]:
    ends = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
    return [] if ends is None else [ends] if isinstance(ends, int) else list(ends)


def decodes_plainly(model: Any) -> bool:
    """Whether greedy ``generate()`` takes the top logit, with no penalty or ban in between."""
    config = getattr(model, "generation_config", None)
    return config is not None and all(map(HARMLESS.fullmatch, config.to_diff_dict()))


def generate(model: Any, prompts: Tensor, count: int, **options: Any) -> Tensor:
    """Up to ``count`` new tokens for prompts of one length: greedy, with the model's settings."""
    prompts = prompts.to(device_of(model))
    settings = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1} | options
    tokens = model.generate(
        input_ids=prompts,
        attention_mask=torch.ones_like(prompts),
        max_new_tokens=count,
        pad_token_id=next(iter(end_tokens(model)), 0),
        return_dict_in_generate=False,
        **settings,
    )
    return tokens[:, prompts.shape[1] :].cpu()


def alike(prompts: Sequence[Tokens], most: int | None = None) -> Iterator[list[int]]:
    """Positions of prompts in batches of one length. No padding means no side to get wrong."""
    by_length: dict[int, list[int]] = {}
    for position, prompt in enumerate(prompts):
        by_length.setdefault(len(prompt), []).append(position)
    for length, positions in by_length.items():
        size = max(1, min(most or DECODING_ROWS, DECODING_TOKENS // length))
        yield from (positions[start : start + size] for start in range(0, len(positions), size))


def decoded_slack(model: Any, texts: Sequence[Continued]) -> Tensor:
    """Each completion's least margin as ``generate()`` decodes: positive only if it came out."""
    prompts, completions = zip(*texts, strict=True)
    wanted = padded(completions, max(map(len, completions)), -1)
    slack = torch.full((len(wanted),), math.inf, dtype=torch.float64)

    def watch(tokens: Tensor, scores: Tensor) -> Tensor:
        target = wanted[:, tokens.shape[1] - len(prompts[0]), None]
        index = target.clamp(min=0).to(scores.device)
        margin = scores.gather(1, index)[:, 0] - scores.scatter(1, index, -math.inf).amax(1)
        margin = margin.double().cpu().nan_to_num(-1.0)
        slack.copy_(slack.minimum(margin).where((target[:, 0] >= 0) & (slack > 0), slack))
        return scores

    tokens = generate(model, torch.tensor(prompts), wanted.shape[1], logits_processor=[watch])
    tokens = nn.functional.pad(tokens, (0, wanted.shape[1] - tokens.shape[1]), value=-1)
    came_out = ((tokens == wanted) | (wanted < 0)).all(1)
    return slack.clamp(min=BARELY).where(came_out, slack.clamp(max=0))
