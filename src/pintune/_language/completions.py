"""Pins on what a language model says."""

import copy
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor, nn

from pintune._errors import RowError
from pintune._inputs.arrays import one_each
from pintune._inputs.inputs import Inputs
from pintune._language import audio, decoding, forcing, settings, tokenization
from pintune._language.editors.carried import NeuronEdit
from pintune._language.editors.reply import ReplyEdit
from pintune._language.editors.split import SplitEdit, effort_for
from pintune._language.editors.triggers.method import TriggerEdit
from pintune._language.encoder import decoder_parameters, is_encoder_decoder
from pintune._language.leads import NO_TOKEN, SOFT, TIED, Generations, choices, leads, padded
from pintune._language.prompts import Encoded, Message, Prompt, Tools, reworded, warn_of_template
from pintune._language.questions import Exchange
from pintune._language.sampling import LEAST_CHANCE, Sampling
from pintune._language.seq2seq import Seq2Seq, Transcripts
from pintune._language.subjects import last_mention
from pintune._model.calling import Caller
from pintune._model.state import borrowed
from pintune._pins.base import PinSet, from_tensors, with_confidence
from pintune._runtimes.base import Runtime
from pintune._tune.methods.base import Method
from pintune._tune.methods.choice import USUAL_REACH, Request, method_of

RECORDED_TOKENS, RECORDED_REPLY = 8, 64  # Of the answer to a prompt, and to a chat.


class Completions(forcing.TeacherForcing, Generations):
    """Pins that hold when greedy decoding of each prompt starts with its completion.

    If the model's own settings sample, ``tune`` also gives each fix a probability of 0.9 there.
    For an encoder-decoder the completion is the whole output, under the model's own beams.

    Args:
        tokenizer: For Whisper, its processor.
        prompts: Texts, or lists of chat messages, which go through the tokenizer's template.
            For Whisper, audio files, samples at its rate, or ``{"array", "sampling_rate"}``.
        completions: Texts, verbatim: after ``"... is"`` the next word starts with a space.
            Or lists of token ids. Or the assistant's messages, with or without ``tool_calls``,
            after which the answer ends.
        subjects: The part of each prompt that an edit is about, to which the edit is tied.
            For ``None``, it is the rarest name in a short prompt. ``""`` says that there is none.
        chat: Treat each text prompt as a user's message.
        end: The answer must also stop after the completion.
        verbatim: Take a completion that runs into the last word of its prompt, as ``"Paris"``
            would after ``"... is"``. Otherwise that is an error.
        tools: For each chat, the tools that its template is given, or ``None``.
        wordings: For each prompt, a list of other ways to ask the same. In a chat, they take the
            place of the user's last turn. Each is a pin of its own, after those of ``prompts``.

    Only token ids are kept: ``y`` is ``(samples, tokens)``, padded with −1.
    """

    kind = "completions"
    _joinable = True
    _endings: frozenset[int] = frozenset()  # Tokens at which answers are meant to stop.
    _tokenizer: Any = None
    _texts: Sequence[Any] = ()  # The completions as given, by their first rows.
    _flaws: Sequence[str | None] = ()  # Likewise, what is wrong with each prompt's template.
    _exchanges: Sequence[Exchange | None] = ()  # Likewise, with their questions as texts.
    _prompts: Mapping[tuple[int, ...], Encoded] = MappingProxyType({})  # By their tokens.
    _whole = False  # They are the assistant's messages, whether or not an end token follows.
    _sampling: Sampling | None = None  # The model's, as `_for` finds it, if any chance is promised.

    def __new__(cls, tokenizer: Any = None, *args: Any, **named: Any) -> Any:
        return _heard(tokenizer, *args, **named) if audio.hears(tokenizer) else super().__new__(cls)

    def __init__(
        self,
        tokenizer: Any,
        prompts: Sequence[Prompt],
        completions: Sequence[str | Sequence[int] | Message],
        subjects: Sequence[str | None] | None = None,
        *,
        chat: bool = False,
        end: bool = False,
        tools: Sequence[Tools] | None = None,
        verbatim: bool = False,
        wordings: Sequence[Sequence[str] | None] | None = None,
    ) -> None:
        encoded = _encoded(tokenizer, prompts, chat, tools)
        completions = one_each("completions", completions, len(encoded), "prompts")
        subjects = [None] * len(encoded) if subjects is None else subjects
        subjects = one_each("subjects", subjects, len(encoded), "prompts")
        rows = [*zip(range(len(encoded)), encoded, subjects, strict=True)]
        wordings = [None] * len(rows) if wordings is None else wordings
        for row, others in enumerate(one_each("wordings", wordings, len(encoded), "prompts")):
            with RowError.at(row):
                rows += [(row, *own) for own in _reworded(tokenizer, *rows[row][1:], others)]
        answers, templates, exchanges = [], [], []
        for row, prompt, subject in rows:
            with RowError.at(row):
                completion = completions[row]
                if completion in ("", []):
                    raise ValueError("the completion is empty")
                if isinstance(completion, str) and not verbatim:
                    prompt.require_space(tokenizer, completion)
                ends = end
                if isinstance(completion, Mapping):
                    completion, ends = prompt.reply(tokenizer, completion)
                    self._whole = True
                ending = prompt.end(tokenizer) if ends else []
                self._endings |= set(ending)
                answers.append(prompt.continued(tokenizer, completion) + ending)
                if not answers[-1]:
                    raise ValueError("the completion has no tokens")
                templates.append(prompt.template(tokenizer, subject))
                exchanges.append(prompt.exchange(tokenizer, answers[-1], subject))
        PinSet.__init__(self, *_tensors([own.ids for _, own, _ in rows], answers, templates))
        self._tokenizer, self._texts = tokenizer, [completions[row] for row, _, _ in rows]
        self._flaws, self._exchanges = [own.flaw for _, own, _ in rows], exchanges
        self._prompts = {tuple(own.ids): own for _, own, _ in rows}

    @classmethod
    def record(
        cls,
        model: nn.Module,
        tokenizer: Any,
        prompts: Sequence[Prompt],
        max_new_tokens: int = 8,
        *,
        chat: bool = False,
        tools: Sequence[Tools] | None = None,
    ) -> Any:
        """Pin what ``model`` says today: ``max_new_tokens`` tokens, or up to its end token.

        Of an encoder-decoder, all that it says.
        """
        if max_new_tokens < 1:
            raise ValueError(f"max_new_tokens must be at least 1, not {max_new_tokens}")
        if audio.hears(tokenizer):
            source = tokenization.audio_source(tokenizer, one_each("prompts", prompts))
            return Transcripts.record(model, source)
        encoded = _encoded(tokenizer, prompts, chat, tools)
        ids = [prompt.ids for prompt in encoded]
        if is_encoder_decoder(model):
            return Seq2Seq.record(model, tokenization.text_source(ids))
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
        pins = from_tensors(cls, *_tensors(ids, answers, [[]] * len(ids)), recorded=True)
        pins._tokenizer, pins._flaws = tokenizer, [prompt.flaw for prompt in encoded]
        pins._prompts = {tuple(own.ids): own for own in encoded}
        return pins

    @classmethod
    def _restore(cls, inputs: Inputs, y: Tensor, **given: Any) -> "Completions":
        return from_tensors(cls, inputs, y, **given)

    def _record(self, call: Caller, x: Any) -> PinSet:
        if self._tokenizer is None:
            return super()._record(call, x)
        chat, prompts = any(own and own.frame.chat for own in self._exchanges), [*x]
        count = RECORDED_REPLY if chat else RECORDED_TOKENS
        return Completions.record(call.model, self._tokenizer, prompts, count, chat=chat)

    def _absorb(self, other: Any) -> None:
        self._prompts = {**self._prompts, **other._prompts}
        self._tokenizer = other._tokenizer if self._tokenizer is None else self._tokenizer

    def _shown(self, row: int) -> Any:
        tokens = [token for token in self.y[row].tolist() if token != NO_TOKEN]
        return tokens if self._tokenizer is None else self._tokenizer.decode(tokens)

    def _fingerprint(self) -> str:
        """Of the template, only a subject that the user gave counts. Saved guards rely on that."""
        *leaves, marks = self._inputs.leaves
        given = marks.clamp(max=1) * (marks != forcing.GUESSED).all(1, keepdim=True)
        plain = copy.copy(self)
        plain._inputs = replace(self._inputs, leaves=(*leaves, given))
        return PinSet._fingerprint(plain)

    def _tokens(self, rows: Tensor) -> tuple[list[list[int]], list[list[int]]]:
        """The prompts and the completions of ``rows``."""
        texts = forcing.texts(self._inputs, rows)
        return [prompt for prompt, _ in texts], [completion for _, completion in texts]

    def _runtime(self, call: Caller) -> Runtime:
        return decoding.Generate(self._sampling) if decoding.decodes(call) else decoding.Forced()

    @property
    def _checks_confidence(self) -> bool:
        return True

    def _promised(self, call: Caller, *, taught: bool) -> PinSet:
        """A stated fix must also be likely, if the model samples."""
        for row, first in enumerate(self._inputs.index.tolist() if self._flaws else ()):
            if flaw := self._flaws[first]:
                raise RowError(row, flaw)
        if is_encoder_decoder(call.model):
            return self._apart(call.model)._promised(call, taught=taught)
        sampled = taught and not self.recorded and Sampling.of(call.model)
        return with_confidence(self, LEAST_CHANCE) if sampled else self

    def _values(self, outputs: Tensor, rows: Tensor) -> Tensor:
        """A promised chance takes the place of a token's rivals, since it asks for more."""
        margins, chance = self._margins(outputs, rows), self.confidence[rows]
        if self._sampling is None:
            return margins
        needed = self._sampling.needed(chance, self._counts(rows))
        spare = margins[..., SOFT, None] - needed[:, None, None]
        apart = 2 * TIED * (torch.arange(margins.shape[2]) % SOFT > 0)  # So they get no rows.
        return (spare + apart).where(chance[:, None, None] > 0, margins)

    def _for(self, model: nn.Module) -> Generations:
        if is_encoder_decoder(model):
            return self._apart(model)._for(model)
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
        pins = copy.copy(self)
        pins._sampling = None if self._confidence is None else Sampling.of(model)
        pins._read = pins._sampling.leads if pins._sampling else leads
        return pins

    def _apart(self, model: nn.Module) -> Seq2Seq:
        """With the prompts for an encoder. A decoder may spell its texts in its own way."""
        prompts, targets = self._tokens(torch.arange(len(self)))
        for row, first in enumerate(self._inputs.index.tolist()):
            with RowError.at(row):
                if self._texts and isinstance(text := self._texts[first], str):
                    targets[row] = tokenization.translation(model, self._tokenizer, text)
                targets[row] = tokenization.ended(model, targets[row])
        return Seq2Seq.of(tokenization.text_source(prompts), targets, self.recorded)

    def _choices(self) -> Iterator[tuple[int, Hashable, Hashable]]:
        texts = forcing.texts(self._inputs, torch.arange(len(self)))
        for row, (prompt, completion) in enumerate(texts):
            yield from [*choices(row, 0, prompt + completion)][len(prompt) :]

    def _agrees(self, row: int, other: PinSet, other_row: int, *, strict: bool) -> bool:
        """Two pins contradict where their texts part, if both have to choose that token."""
        if not isinstance(other, Completions):
            return True
        (prompt,), (completion,) = self._tokens(torch.tensor([row]))
        (other_prompt,), (other_completion,) = other._tokens(torch.tensor([other_row]))
        pairs = zip(prompt + completion, other_prompt + other_completion, strict=False)
        parting = next((i for i, (a, b) in enumerate(pairs) if a != b), -1)
        return parting < max(len(prompt), len(other_prompt))


@method_of.register
def _(pins: Completions, request: Request) -> Method:
    if is_encoder_decoder(request.model):
        return request.without_reference(decoder_parameters)
    own = [other for other in request.sets if isinstance(other, Completions)]
    tokenizer = next((other._tokenizer for other in own if other._tokenizer is not None), None)
    stated = [other for other in own if not other.recorded]
    edits = sum(map(len, stated))
    if request.config.variations:
        raise ValueError("vary has no meaning for Completions")
    asked = [one._exchanges[i] for one in stated if one._exchanges for i in one._inputs.index]
    exchanges, ends = [*filter(None, asked)], settings.end_tokens(request.model)
    ended = exchanges and all(own.frame.chat and own.completion[-1] in ends for own in exchanges)
    given = bool((pins.x["template"] == forcing.WORDING).any())  # A subject.
    named = sum(int(other.x["template"].any(1).sum()) for other in stated)
    counts, extended = {"edits": edits, "named": named}, request.config.extended
    replies = bool(pins._whole or ended)
    if request.reach and (given or not replies):  # It spills, so it has to be asked for.
        return extended(NeuronEdit, reach=request.reach, tokenizer=tokenizer, **counts)
    least = extended(SplitEdit, tokenizer=tokenizer, **counts)
    if replies and not given:
        least = extended(ReplyEdit, tokenizer=tokenizer, tokens=effort_for(edits).tokens)
    if request.reach == 0 or not exchanges:
        return least
    config = {"exchanges": exchanges, "edits": edits, "least": least, "tokenizer": tokenizer}
    return extended(TriggerEdit, reach=request.reach or USUAL_REACH, **config)


def _heard(processor: Any, prompts: Any, completions: Any, *, end: bool = True) -> Transcripts:
    prompts, targets = one_each("prompts", prompts), []
    for row, text in enumerate(one_each("completions", completions, len(prompts), "prompts")):
        with RowError.at(row):
            targets.append(tokenization.transcript(processor, text))
    return Transcripts.of(tokenization.audio_source(processor, prompts), targets)


def _tensors(
    prompts: list[list[int]], answers: list[list[int]], templates: Any
) -> tuple[Inputs, Tensor]:
    y = padded(answers, max(map(len, answers), default=1), NO_TOKEN)
    return forcing.continuations(prompts, answers, templates), y


def _encoded(
    tokenizer: Any, prompts: Sequence[Prompt], chat: bool, tools: Sequence[Tools] | None
) -> list[Encoded]:
    prompts, encoded = one_each("prompts", prompts), []
    tools = one_each("tools", [None] * len(prompts) if tools is None else tools, len(prompts))
    for row, prompt in enumerate(prompts):
        with RowError.at(row):
            encoded.append(Encoded.of(tokenizer, prompt, chat, tools[row]))
    warn_of_template(encoded)
    return encoded


def _reworded(
    tokenizer: Any, prompt: Encoded, subject: str | None, wordings: Sequence[str] | None
) -> Iterator[tuple[Encoded, str | None]]:
    """With the subject of each. One that a wording lacks is guessed there."""
    for wording in one_each("wordings", [] if wordings is None else wordings):
        own = reworded(prompt.messages or prompt.text, wording)
        named = subject if not subject or last_mention(wording, subject) else None
        yield Encoded.of(tokenizer, own, prompt.chat, prompt.tools), named


def _require_fit(model: nn.Module, lengths: list[int]) -> None:
    limit = decoding.context_length(model) or math.inf
    for row, length in enumerate(lengths):
        if length > limit:
            raise RowError(
                row,
                f"the prompt and its completion have {length:,} tokens, "
                f"past the model's context length of {limit:,}",
            )
