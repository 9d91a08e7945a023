"""Pins on what a causal language model says."""

import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pintune._errors import RowError
from pintune._inputs.inputs import Inputs
from pintune._language import decoding, forcing, settings
from pintune._language.defaults import LanguageDefaults
from pintune._language.prompts import Encoded, Prompt, warn_of_date
from pintune._model.calling import Caller
from pintune._model.probe import Traits
from pintune._model.rows import Rows
from pintune._model.state import borrowed
from pintune._pins.base import PinSet, Room
from pintune._runtimes.base import Runtime

NO_TOKEN = -1
KEPT_HEADROOM = 0.1  # Most tokens of free text win by less than a label does.
TIED = 0.5  # Logits between rivals.


class Completions(forcing.TeacherForcing, PinSet):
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

    kind = "completions"
    headroom = 1.0
    _padding = NO_TOKEN
    _joinable = True
    _endings: frozenset[int] = frozenset()  # Tokens at which answers are meant to stop.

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
                self._endings |= set(ending)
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
        settings.require_checkable(model)
        settings.require_room(model, list(map(len, ids)), [1] * len(ids))
        answers: list[list[int]] = [[] for _ in ids]
        ends = settings.end_tokens(model)
        with borrowed(model):
            for rows in decoding.alike(ids):
                batch = torch.tensor([ids[row] for row in rows])
                count = int(min(max_new_tokens, settings.most_tokens(model, batch.shape[1])[1]))
                said = decoding.generate(model, batch, count).tolist()
                for row, tokens in zip(rows, said, strict=True):
                    last = next((i for i, token in enumerate(tokens) if token in ends), len(tokens))
                    answers[row] = tokens[: last + 1]
        pins = cls.__new__(cls)
        pins._fill(ids, answers, [[]] * len(ids), recorded=True)
        pins._tokenizer = tokenizer
        return pins

    @classmethod
    def _restore(cls, inputs: Inputs, y: Tensor, **given: Any) -> "Completions":
        pins = cls.__new__(cls)
        PinSet.__init__(pins, inputs, y, **given)
        pins._tokenizer = None
        return pins

    def _fill(
        self, prompts: list[list[int]], answers: list[list[int]], templates: Any, *, recorded: bool
    ) -> None:
        y = forcing.padded(answers, max(map(len, answers), default=1), NO_TOKEN)
        PinSet.__init__(
            self, forcing.continuations(prompts, answers, templates), y, recorded=recorded
        )

    def _tokens(self, rows: Tensor) -> tuple[list[list[int]], list[list[int]]]:
        """The prompts and the completions of ``rows``."""
        texts = forcing.texts(self._inputs, rows)
        return [prompt for prompt, _ in texts], [completion for _, completion in texts]

    @classmethod
    def _defaults(cls, sets: Sequence[PinSet]) -> LanguageDefaults:
        own = [pins for pins in sets if isinstance(pins, Completions)]
        tokenizer = next((pins._tokenizer for pins in own if pins._tokenizer is not None), None)
        return LanguageDefaults(sum(len(pins) for pins in own if not pins.recorded), tokenizer)

    def _runtime(self, call: Caller) -> Runtime:
        return decoding.Generate() if decoding.decodes(call) else super()._runtime(call)

    def _require_runnable(self, model: nn.Module) -> None:
        assert self._inputs.lengths is not None
        _require_fit(model, (self._inputs.lengths + 1).tolist())
        settings.require_checkable(model)
        said = (self.y != NO_TOKEN).sum(1)
        settings.require_room(model, (self._inputs.lengths + 1 - said).tolist(), said.tolist())
        for token in self._endings:
            settings.require_stop(model, token)
        size = getattr(getattr(model, "config", None), "vocab_size", math.inf)
        if len(bad := (self.y >= size).nonzero()):
            raise RowError(int(bad[0, 0]), "the completion has a token that the model lacks")

    def margins(self, outputs: Tensor, y: Tensor) -> Tensor:
        """``outputs`` are not logits here, but what teacher forcing makes of them."""
        return outputs[..., :-1]

    def _slack(self, values: Tensor, rows: Tensor) -> Tensor:
        return values[..., 0].amin(1)

    def _rows(self, values: Tensor, rows: Tensor, below: Tensor, rivals: Tensor) -> Rows:
        """One soft row stands for all the rivals of a token, which keeps steps few and cheap.

        Where that keeps missing, tied rivals get a row each. They count by rank, so that a row
        stays the same while the tokens behind it change.
        """
        tokens = torch.arange(values.shape[1]) < (self.y[rows] != NO_TOKEN).sum(1, keepdim=True)
        best, stubborn = values[..., :1], rivals[:, None, None] > 4 * forcing.RIVALS
        wanted = stubborn & (values < best + TIED)
        wanted[..., forcing.SOFT] = ~stubborn[..., 0]
        wanted &= best < below[:, None, None]
        sample, token, rival = (wanted & tokens[..., None]).nonzero(as_tuple=True)
        # The soft margin lies below the true one, and so does its bound.
        low = (values - best).clamp(max=0)[sample, token, rival]
        return Rows(sample, token * values.shape[2] + rival, low, low + math.inf)

    def _room(self, traits: Traits, headroom: float | None) -> Room:
        aim, noise = self.headroom if headroom is None else headroom, 2 * traits.noise
        aim, usual = max(aim, 2 * noise), max(min(aim, KEPT_HEADROOM), 2 * noise)
        # A recorded near tie may fall the other way in another batch.
        return Room(aim, usual, noise, forgiven=noise * self.recorded, crowded=True)

    def _choices(self) -> Iterator[tuple[int, Hashable, Hashable]]:
        for row, (prompt, completion) in enumerate(
            zip(*self._tokens(torch.arange(len(self))), strict=True)
        ):
            context = 0  # A hash of the text so far. A collision only costs a look at `_agrees`.
            for position, token in enumerate(prompt + completion):
                if position >= len(prompt):
                    yield row, context, token
                context = hash((context, token))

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
    warn_of_date(encoded)
    return encoded


def _one_each(name: str, values: Any, count: int) -> list[Any]:
    if isinstance(values, str) or len(values) != count:
        raise ValueError(f"{name} must be a list with one entry for each of the {count} prompts")
    return list(values)


def _require_fit(model: nn.Module, lengths: list[int]) -> None:
    limit = decoding.context_length(model) or math.inf
    for row, length in enumerate(lengths):
        if length > limit:
            raise RowError(
                row,
                f"the prompt and its completion have {length:,} tokens, "
                f"past the model's context length of {limit:,}",
            )
