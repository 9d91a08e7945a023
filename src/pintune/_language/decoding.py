"""Decoding with ``generate()``: the runtime that has the last word on a completion."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from pintune._language.forcing import Continued, texts
from pintune._language.leads import Tokens, padded
from pintune._language.sampling import Sampling
from pintune._language.settings import decodes_plainly, end_tokens, room
from pintune._model.calling import Caller
from pintune._model.evaluator import Evaluator
from pintune._model.fresh import Freshness
from pintune._model.kernels import own_products
from pintune._model.state import device_of
from pintune._runtimes.base import Runtime
from pintune._runtimes.eager import Eager

BARELY = 1e-9  # The slack of a token that wins a tie, as is common in half precision.
DECODING_ROWS, DECODING_TOKENS = 128, 4096


class Generate(Runtime):
    """With ``sampling``, each completion must also have the chance that its pin was promised."""

    def __init__(self, sampling: Sampling | None) -> None:
        self._sampling = sampling

    def slack(
        self, evaluator: Evaluator, rows: Tensor, most: int | None
    ) -> Iterator[tuple[Tensor, Tensor]]:
        yield (
            torch.arange(len(rows)),
            evaluator.budget.fitting(partial(self._slack, evaluator, rows, most)),
        )

    def noise(self, evaluator: Evaluator) -> float:
        plain = decodes_plainly(evaluator.call.model) and self._sampling is None
        return 4 * evaluator.traits.noise if plain else math.inf

    def calls(self, evaluator: Evaluator) -> list[str]:
        pins = cast(Any, evaluator.readout)
        limit = room(evaluator.call.model, pins.y)
        calls = [f"greedy decoding by generate(do_sample=False){limit}; a pipeline needs that too"]
        if self._sampling and (chances := pins.confidence[pins.confidence > 0]).numel():
            calls.append(
                "plain generate(), which samples, only for the pins with a confidence: each has a "
                f"probability of at least {100 * float(chances.min()):g}%"
            )
        return calls

    def _slack(self, evaluator: Evaluator, rows: Tensor, most: int | None) -> Tensor:
        most = most or max(1, int(DECODING_ROWS * evaluator.budget.share))
        wanted, slack = texts(evaluator.inputs, rows), torch.empty(len(rows), dtype=torch.float64)
        for at in alike([prompt for prompt, _ in wanted], most):
            chances = cast(Any, evaluator.readout).confidence[rows[at]]
            own = [wanted[i] for i in at]
            slack[at] = decoded_slack(evaluator.call.model, own, self._sampling, chances)
        return slack


class Forced(Eager):
    """For a model that has no ``generate()``, or is called in the user's own way."""

    def calls(self, evaluator: Evaluator) -> list[str]:
        return ["greedy decoding, by the model's forward pass"]


def context_length(model: Any) -> int | None:
    return getattr(getattr(model, "config", None), "max_position_embeddings", None)


def decodes(call: Caller) -> bool:
    return call.forward is None and hasattr(call.model, "generate")


def generate(model: Any, prompts: Tensor, count: int, **options: Any) -> Tensor:
    """Up to ``count`` new tokens for prompts of one length: greedy, with the model's settings."""
    prompts = prompts.to(device_of(model))
    # Other rounding would turn a token here and there, and all that is built on the text with it.
    with Freshness(model).kept(), own_products():
        tokens = model.generate(
            input_ids=prompts,
            max_new_tokens=count,
            forced_eos_token_id=None,  # It would come at our limit, where the server's is later.
            pad_token_id=next(iter(end_tokens(model)), 0),
            num_return_sequences=1,
            return_dict_in_generate=False,
            **{"do_sample": False, "attention_mask": torch.ones_like(prompts)} | options,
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


def decoded_slack(
    model: Any, continued: Sequence[Continued], sampling: Sampling | None, chances: Tensor
) -> Tensor:
    """Each completion's least margin as ``generate()`` decodes: positive only if it came out."""
    prompts, completions = zip(*continued, strict=True)
    wanted = padded(completions, max(map(len, completions)), -1)
    slack = torch.full((len(wanted),), math.inf, dtype=torch.float64)
    log_chance = torch.zeros_like(slack)

    def watch(tokens: Tensor, scores: Tensor) -> Tensor:
        target = wanted[:, tokens.shape[1] - len(prompts[0]), None]
        index = target.clamp(min=0).to(scores.device)
        margin = scores.gather(1, index)[:, 0] - scores.scatter(1, index, -math.inf).amax(1)
        margin = margin.cpu().double().nan_to_num(-1.0)
        slack.copy_(slack.minimum(margin).where((target[:, 0] >= 0) & (slack > 0), slack))
        if sampling:
            log_chance.add_(sampling.log_chances(tokens, scores, index).where(target[:, 0] >= 0, 0))
        return scores

    tokens = generate(model, torch.tensor(prompts), wanted.shape[1], logits_processor=[watch])
    tokens = nn.functional.pad(tokens, (0, wanted.shape[1] - tokens.shape[1]), value=-1)
    came_out = ((tokens == wanted) | (wanted < 0)).all(1)
    slack = slack.clamp(min=BARELY).where(came_out, slack.clamp(max=0))
    if sampling:
        sampled = sampling.slack(log_chance, chances, (wanted >= 0).sum(1))
        slack = slack.minimum(sampled).where(came_out, slack)
    return slack
