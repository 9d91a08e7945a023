"""Pins on what a causal language model says."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pintune._errors import RowError
from pintune._inputs.inputs import Inputs
from pintune._language.prompts import Encoded, Prompt
from pintune._model import language
from pintune._model.probe import Traits
from pintune._model.rows import Rows
from pintune._model.state import borrowed
from pintune._pins.base import PinSet, Room

NO_TOKEN = -1
TIED = 0.5  # Logits between rivals.


class Completions(PinSet):
    """Pins that hold when greedy decoding of each prompt starts with its completion.

    Args:
        prompts: Texts, or lists of chat messages, which go through the tokenizer's template.
        completions: Texts, verbatim: after ``"... is"`` the next word starts with a space.
            Or lists of token ids.
        subjects: The part of each prompt that an edit is about, or ``None``. The change then
            lands on that part, and spares other prompts with the same wording.
        chat: Treat each text prompt as a user's message.
        end: The answer must also stop after the completion.

    Only token ids are kept: ``y`` is ``(samples, tokens)``, padded with −1.
    """

    _headroom = 1.0
    _kept_headroom = 0.1  # Most tokens of free text win by less than a label does.

    def __init__(
        self,
        tokenizer: Any,
        prompts: Sequence[Prompt],
        completions: Sequence[str | Sequence[int]],
        subjects: Sequence[str | None] | None = None,
        *,
        chat: bool = False,
        end: bool = False,
    ) -> None:
        encoded = _encoded(tokenizer, prompts, chat)
        completions = _one_each("completions", completions, len(encoded))
        subjects = [None] * len(encoded) if subjects is None else subjects
        subjects = _one_each("subjects", subjects, len(encoded))
        answers, templates = [], []
        for row, prompt in enumerate(encoded):
            with RowError.at(row):
                if completions[row] in ("", []):
                    raise ValueError("the completion is empty")
                ending = prompt.end(tokenizer) if end else []
                answers.append(prompt.continued(tokenizer, completions[row]) + ending)
                if not answers[-1]:
                    raise ValueError("the completion has no tokens")
                templates.append(prompt.template(tokenizer, subjects[row]))
        self._fill([prompt.ids for prompt in encoded], answers, templates, recorded=False)
        self._tokenizer = tokenizer

    @classmethod
    def record(
        cls,
        model: nn.Module,
        tokenizer: Any,
        prompts: Sequence[Prompt],
        max_new_tokens: int = 8,
        *,
        chat: bool = False,
    ) -> "Completions":
        """Pin what ``model`` says today: ``max_new_tokens`` tokens, or up to its end token."""
        if max_new_tokens < 1:
            raise ValueError(f"max_new_tokens must be at least 1, not {max_new_tokens}")
        ids = [prompt.ids for prompt in _encoded(tokenizer, prompts, chat)]
        _require_fit(model, [len(prompt) + max_new_tokens for prompt in ids])
        answers: list[list[int]] = [[] for _ in ids]
        ends = language.end_tokens(model)
        with borrowed(model):
            for rows in language.alike(ids):
                batch = torch.tensor([ids[row] for row in rows])
                said = language.generate(model, batch, max_new_tokens).tolist()
                for row, tokens in zip(rows, said, strict=True):
                    last = next((i for i, token in enumerate(tokens) if token in ends), len(tokens))
                    answers[row] = tokens[: last + 1]
        pins = cls.__new__(cls)
        pins._fill(ids, answers, [[]] * len(ids), recorded=True)
        pins._tokenizer = tokenizer
        return pins

    @classmethod
    def _restore(cls, inputs: Inputs, y: Tensor, **settings: Any) -> "Completions":
        pins = cls.__new__(cls)
        PinSet.__init__(pins, inputs, y, settings["recorded"])
        pins._tokenizer = None
        return pins

    def _fill(
        self, prompts: list[list[int]], answers: list[list[int]], templates: Any, *, recorded: bool
    ) -> None:
        y = language.padded(answers, max(map(len, answers), default=1), NO_TOKEN)
        PinSet.__init__(self, language.continuations(prompts, answers, templates), y, recorded)

    def _tokens(self, rows: Tensor) -> tuple[list[list[int]], list[list[int]]]:
        """The prompts and the completions of ``rows``."""
        batch = self._inputs.assemble(self._inputs.take(rows))
        lengths = ((batch["answer"] > 0).byte().argmax(1) + 1).tolist()
        prompts = [ids[:n] for ids, n in zip(batch["input_ids"].tolist(), lengths, strict=True)]
        return prompts, [[t for t in row if t != NO_TOKEN] for row in self.y[rows].tolist()]

    def _settings(self) -> dict[str, Any]:
        return {"recorded": self.recorded}

    def _check(self, model: nn.Module) -> None:
        assert self._inputs.lengths is not None
        _require_fit(model, (self._inputs.lengths + 1).tolist())
        size = getattr(getattr(model, "config", None), "vocab_size", math.inf)
        if len(bad := (self.y >= size).nonzero()):
            raise RowError(int(bad[0, 0]), "the completion has a token that the model lacks")

    def _bind(self, traits: Traits) -> "Completions":
        return self

    def _margins(self, outputs: Tensor) -> Tensor:
        return outputs.view(len(outputs), -1, language.COLUMNS)[..., :-1]

    def _slack(self, outputs: Tensor, rows: Tensor) -> Tensor:
        return self._margins(outputs)[..., 0].amin(1)

    def _continued(self, rows: Tensor) -> list[tuple[list[int], list[int]]]:
        return list(zip(*self._tokens(rows), strict=True))

    def _rows(self, outputs: Tensor, rows: Tensor, below: Tensor, rivals: Tensor) -> Rows:
        """One soft row stands for all the rivals of a token, which keeps steps few and cheap.

        Where that keeps missing, tied rivals get a row each. They count by rank, so that a row
        stays the same while the tokens behind it change.
        """
        margins = self._margins(outputs)
        tokens = torch.arange(margins.shape[1]) < (self.y[rows] != NO_TOKEN).sum(1, keepdim=True)
        best, stubborn = margins[..., :1], rivals[:, None, None] > 4 * language.RIVALS
        wanted = stubborn & (margins < best + TIED)
        wanted[..., language.SOFT] = ~stubborn[..., 0]
        wanted &= best < below[:, None, None]
        sample, token, rival = (wanted & tokens[..., None]).nonzero(as_tuple=True)
        # The soft margin lies below the true one, and so does its bound.
        low = (margins - best).clamp(max=0)[sample, token, rival]
        return Rows.of(sample, token * language.COLUMNS + rival, None, low, low + math.inf)

    def _room(self, traits: Traits, headroom: float) -> Room:
        return Room(max(headroom, 4 * traits.noise), 2 * traits.noise, math.inf)

    def _agrees(self, row: int, other: PinSet, other_row: int, *, strict: bool) -> bool:
        """Two pins contradict where their texts part, if both have to choose that token."""
        if not isinstance(other, Completions):
            return True
        (prompt,), (completion,) = self._tokens(torch.tensor([row]))
        (other_prompt,), (other_completion,) = other._tokens(torch.tensor([other_row]))
        pairs = zip(prompt + completion, other_prompt + other_completion, strict=False)
        parting = next((i for i, (a, b) in enumerate(pairs) if a != b), -1)
        return parting < max(len(prompt), len(other_prompt))


def _encoded(tokenizer: Any, prompts: Sequence[Prompt], chat: bool) -> list[Encoded]:
    if isinstance(prompts, str):
        raise ValueError("prompts must be a list, even of one prompt")
    encoded = []
    for row, prompt in enumerate(prompts):
        with RowError.at(row):
            encoded.append(Encoded.of(tokenizer, prompt, chat))
    return encoded


def _one_each(name: str, values: Any, count: int) -> list[Any]:
    if isinstance(values, str) or len(values) != count:
        raise ValueError(f"{name} must be a list with one entry for each of the {count} prompts")
    return list(values)


def _require_fit(model: nn.Module, lengths: list[int]) -> None:
    limit = language.context_length(model) or math.inf
    for row, length in enumerate(lengths):
        if length > limit:
            raise RowError(
                row,
                f"the prompt and its completion have {length:,} tokens, "
                f"past the model's context length of {limit:,}",
            )
