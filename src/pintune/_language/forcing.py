"""The margins of a completion by teacher forcing: one forward pass for all its tokens.

Inputs of the structure ``CONTINUATION`` are right-padded token ids with two more sequences:
``answer`` has one more than the wanted next token at each position that must predict one, and
``template`` marks the prompt's tokens outside its subject, if it has one. Both are zero elsewhere.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from pintune._inputs.arrays import MASK
from pintune._inputs.inputs import Inputs
from pintune._language.leads import Leads, Tokens, leads, padded
from pintune._model.calling import Caller

CONTINUATION = "continuation"
# A frame is what a tokenizer or a chat's template adds. The last is wording around a mere guess.
SUBJECT, WORDING, FRAME, GUESSED = range(4)

Continued = tuple[list[int], list[int]]  # A prompt, and its completion.


class TeacherForcing(Leads):
    def _outputs(self, model: nn.Module, run: Callable[..., Tensor], batch: Any) -> Tensor:
        options = {"use_cache": False} if hasattr(model, "generation_config") else {}
        return self._read(*forced(model, partial(run, **options), batch))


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


def scored(
    call: Caller, texts: Sequence[Continued], read: Callable[..., Tensor] = leads
) -> tuple[Tensor, Tensor]:
    """``(texts, tokens, ...)`` of what ``read`` gives for each token, and which aren't repeats."""
    (prompts, completions), readout = zip(*texts, strict=True), TeacherForcing()
    readout._read, inputs = read, continuations(prompts, completions, [[]] * len(texts))
    found = call(inputs, torch.arange(len(texts)), readout)
    return found, torch.arange(found.shape[1]) < torch.tensor([*map(len, completions)])[:, None]


def forced(
    model: Any, run: Callable[[dict[str, Any]], Tensor], batch: Mapping[str, Tensor]
) -> tuple[Tensor, Tensor]:
    """The logits at each completion's tokens, and those tokens.

    A shorter completion repeats its last token. The output layer sees only these positions.
    """
    wanted = batch["answer"] > 0
    counts, first = wanted.sum(1, keepdim=True), wanted.byte().argmax(1, keepdim=True)
    at = first + torch.arange(int(counts.max()), device=first.device).minimum(counts - 1)
    sample, picked = torch.arange(len(at), device=at.device)[:, None], []
    at = at - wanted.shape[1]  # From the end: prompt tuning puts tokens of its own in front.

    def pick(_: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        picked.append(True)
        return args[0][sample, at], *args[1:]

    with ExitStack() as stack:
        if head := getattr(model, "get_output_embeddings", lambda: None)():
            stack.enter_context(head.register_forward_pre_hook(pick))
        logits = run({"input_ids": batch["input_ids"], MASK: batch[MASK]})
    if logits.ndim != 3:
        raise ValueError(f"Completions need a causal language model, not logits {logits.shape}")
    return logits if picked else logits[sample, at], batch["answer"][sample, at] - 1


def texts(inputs: Inputs, rows: Tensor) -> list[Continued]:
    batch, found = inputs.assemble(inputs.take(rows)), []
    for ids, answer in zip(batch["input_ids"].tolist(), batch["answer"].tolist(), strict=True):
        last = next(position for position, token in enumerate(answer) if token)
        found.append((ids[: last + 1], [token - 1 for token in answer if token]))
    return found
