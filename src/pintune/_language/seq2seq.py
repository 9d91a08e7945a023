"""Pins on what an encoder-decoder makes of a text or a recording. ``Completions`` makes them."""

import copy
import hashlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from pintune._errors import RowError
from pintune._inputs.arrays import MASK
from pintune._inputs.inputs import Inputs
from pintune._language import decoding, encoder, generation, settings
from pintune._language.decoder_prefix import decoder_cache
from pintune._language.leads import NO_TOKEN, Generations, Tokens, choices, padded
from pintune._model.cache import PrefixCache
from pintune._model.calling import Caller
from pintune._model.evaluator import Evaluator
from pintune._model.probe import Traits
from pintune._model.state import borrowed
from pintune._pins.base import Clearance, PinSet, from_tensors
from pintune._runtimes.base import Runtime
from pintune._tune.methods.base import Method
from pintune._tune.methods.choice import Request, method_of

SOURCE, TARGET = "source", "target"
# The slack of a pin that only one of the usual decodings gets right. It is kept, and mended.
HALF_RIGHT = -1e-6
LANGUAGE_WEIGHT = 4.0  # A detected language needs only to stay, and not a fix's whole headroom.

Own = TypeVar("Own", bound="Seq2Seq")


class Seq2Seq(Generations):
    """Pins that hold when ``generate()`` gives the target, with the model's own beams."""

    kind = "seq2seq"
    _joinable = True
    _opening: Sequence[int] = ()  # As `_for` finds it, with the next.
    _languages: Sequence[int] = ()  # The second token is the best of these, if there are any.

    @classmethod
    def of(
        cls: type[Own], source: Tensor, targets: Sequence[Tokens], recorded: bool = False
    ) -> Own:
        y = padded(targets, max([2, *map(len, targets)]), NO_TOKEN)
        x = {SOURCE: source, TARGET: y.clamp(min=0), MASK: (y != NO_TOKEN).long()}
        return from_tensors(cls, x, y, recorded)

    @classmethod
    def record(cls: type[Own], model: nn.Module, source: Tensor) -> Own:
        _require_runnable(model, source)
        targets: dict[int, list[int]] = {}
        with borrowed(model), encoder.encoding_once(model):
            beams = generation.beam_counts(model, source)[0]
            for rows in generation.batches(model, source):
                said = generation.said(model, source[rows], beams)
                targets.update(zip(rows, said, strict=True))
        return cls.of(source, [targets[row] for row in range(len(source))], recorded=True)

    @classmethod
    def _restore(cls, inputs: Inputs, y: Tensor, **given: Any) -> "Seq2Seq":
        return from_tensors(cls, inputs, y, **given)

    def _source(self, rows: Tensor | slice) -> Tensor:
        return self._inputs.assemble(self._inputs.take(rows))[SOURCE]

    def _targets(self, rows: Tensor | slice) -> list[list[int]]:
        return [[token for token in row if token != NO_TOKEN] for row in self.y[rows].tolist()]

    def _for(self, model: Any) -> "Seq2Seq":
        self._require_sayable(model)
        pins = copy.copy(self)
        pins._opening = generation.opening(model, self._source(slice(1)))
        forced = dict(settings.field(model, "forced_decoder_ids") or ())
        if not (settings.field(model, "language") or forced.get(1)):
            pins._languages = [*(settings.field(model, "lang_to_id") or {}).values()]
        return pins

    def _require_sayable(self, model: Any) -> None:
        _require_runnable(model, self._source(slice(None)))
        for row, target in enumerate(self._targets(slice(None))):
            if max(target) >= model.get_output_embeddings().weight.shape[0]:
                raise RowError(row, "the completion has a token that the model lacks")
            excused = self.recorded or target == never_said(model)
            if not excused and (cause := why_unsayable(model, target)):
                raise RowError(row, cause)

    def _runtime(self, call: Caller) -> Runtime:
        return _Generate(batches=not isinstance(self, Transcripts))

    def _promised(self, call: Caller, *, taught: bool) -> "Seq2Seq":
        if taught and settings.field(call.model, "do_sample"):
            raise ValueError(
                "the model's own setting is to sample, and an encoder-decoder's fixes hold only "
                f"without that. Set do_sample to false in {settings.WHERE}"
            )
        return self

    def _cache(self, evaluator: Evaluator, room: int) -> PrefixCache | None:
        model, once = evaluator.call.model, copy.copy(evaluator)
        once.readout = copy.copy(self)
        once.readout._languages = ()  # To detect the language, the decoder runs twice.
        tokens = (self.y != NO_TOKEN).sum(1) + len(self._opening) - 1
        decoded = decoder_cache(once, tokens, room)
        return decoded or encoder.encoder_cache(model, self._source(slice(None)), room)

    def _token(self, index: Tensor, shape: tuple[int, ...]) -> Tensor:
        place, first = index // (shape[1] - 1) - int(bool(self._languages)), len(self._opening) - 1
        return (first + place).where(place >= 0, 0)

    def _outputs(self, model: Any, run: Callable[..., Tensor], batch: Any) -> Tensor:
        """The leads of the target's tokens, after that of the language if that is detected."""
        given = encoder.arguments(encoder.placed(model, batch[SOURCE]))
        encoded = encoder.encoded(model, given)
        shared = {"encoder_outputs": encoded, "use_cache": False}
        shared |= {MASK: given[MASK]} if MASK in given else {}
        counts, first = batch[MASK].sum(1, keepdim=True), len(self._opening) - 1
        target = batch[TARGET][:, : int(counts.max())]
        opening = torch.tensor(self._opening, device=target.device).repeat(len(target), 1)
        languages = torch.tensor(self._languages, device=target.device, dtype=torch.long)
        if len(languages) and hasattr(encoded, "tokens"):
            opening[:, 1] = encoded.tokens[:, 1]
        elif len(languages):
            with torch.no_grad():
                spoken = run({"decoder_input_ids": opening[:, :1]}, **shared)[:, 0, languages]
            opening[:, 1] = languages[spoken.argmax(1)]
        logits = run({"decoder_input_ids": torch.cat([opening, target[:, :-1]], 1)}, **shared)
        found = self._read(_unbanned(model, logits[:, first:]), target)
        at = torch.arange(target.shape[1], device=target.device).minimum(counts - 1)
        found = found.gather(1, at[..., None].expand_as(found))
        if len(languages):
            others = torch.ones_like(logits[0, 0], dtype=torch.bool).index_fill(0, languages, False)
            lead = self._read(_without(logits[:, :1], others), opening[:, 1:2])
            found = torch.cat([LANGUAGE_WEIGHT * lead, found], 1)
        return found

    def _counts(self, rows: Tensor) -> Tensor:
        return super()._counts(rows) + bool(self._languages)

    def _clearance(self, traits: Traits, headroom: float | None) -> Clearance:
        clearance = super()._clearance(traits, headroom)
        return replace(clearance, forgiven=max(clearance.forgiven, -2 * HALF_RIGHT))

    def _digest(self, row: int) -> bytes:
        own = next(iter(encoder.arguments(self._source(slice(row, row + 1))).values()))
        return hashlib.sha256(own.cpu().numpy().tobytes()).digest()

    def _choices(self) -> Iterator[tuple[int, Hashable, Hashable]]:
        for row, target in enumerate(self._targets(slice(None))):
            yield from choices(row, self._digest(row), target)

    def _agrees(self, row: int, other: PinSet, other_row: int, *, strict: bool) -> bool:
        if not isinstance(other, Seq2Seq) or self._digest(row) != other._digest(other_row):
            return True
        pairs = zip(self.y[row].tolist(), other.y[other_row].tolist(), strict=False)
        return all(a == b or NO_TOKEN in (a, b) for a, b in pairs)


@method_of.register
def _(pins: Seq2Seq, request: Request) -> Method:
    return request.without_reference(encoder.decoder_parameters)


class Transcripts(Seq2Seq):
    """A server may decode and resample a file in its own way, so these keep wider margins."""

    kind = "transcripts"
    headroom = 3.0
    _kept_headroom = 1.0
    _joinable = True


class _Generate(Runtime):
    def __init__(self, *, batches: bool) -> None:
        self.batches = batches

    def slack(
        self, evaluator: Evaluator, rows: Tensor, most: int | None
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Its sign is from ``generate()``, and its size from teacher forcing."""
        pins, model = cast(Seq2Seq, evaluator.readout), evaluator.call.model
        for chunk in torch.arange(len(rows)).split(4096 if self.batches else 1):
            sources = pins._source(rows[chunk])
            for part in generation.batches(model, sources, most):
                own, source = rows[chunk[part]], sources[part]
                targets = pins._targets(own)
                with encoder.encoding_once(model):
                    slack = evaluator.score(evaluator.uncached(own), own)[1]
                    counts = generation.beam_counts(model, source)
                    right = torch.stack([_came_out(model, source, n, targets) for n in counts])
                wrong = slack.clamp(max=4 * HALF_RIGHT).masked_fill(right.any(0), HALF_RIGHT)
                yield chunk[part], slack.clamp(min=decoding.BARELY).where(right.all(0), wrong)

    def calls(self, evaluator: Evaluator) -> list[str]:
        pins, model = cast(Seq2Seq, evaluator.readout), evaluator.call.model
        if isinstance(pins, Transcripts) and not settings.field(model, "do_sample"):
            spoken = "detected" if pins._languages else settings.field(model, "language") or "fixed"
            return [f"plain generate() and a pipeline, without timestamps (language: {spoken})"]
        beams = " or ".join(map(str, generation.beam_counts(model, pins._source(slice(1)))))
        return [f"generate(do_sample=False, num_beams={beams}){settings.room(model, pins.y)}"]

    def noise(self, evaluator: Evaluator) -> float:
        pins, model = cast(Seq2Seq, evaluator.readout), evaluator.call.model
        plain = settings.decodes_plainly(model) and not isinstance(pins, Transcripts)
        return 4 * evaluator.traits.noise if plain else super().noise(evaluator)


def why_unsayable(model: Any, target: Sequence[int]) -> str | None:
    ends, (limit, most) = settings.end_tokens(model), settings.most_tokens(model, 1)
    positions = getattr(model.config, "max_target_positions", decoding.context_length(model))
    least = settings.field(model, "min_length") or 0
    if positions and len(target) + generation.LONGEST_OPENING > positions:
        return f"the completion is too long for this model, which has {positions:,} tokens"
    if len(target) > most + (target[-1] in ends):
        return f"{limit} cuts the completion short; raise it in {settings.WHERE}"
    if target[-1] in ends and len(target) + 1 < least:
        return f"min_length={least} forbids so short a completion; see {settings.WHERE}"
    if not set(target).isdisjoint(settings.field(model, "suppress_tokens") or ()):
        return f"suppress_tokens forbids a part of the completion; see {settings.WHERE}"
    return None


def never_said(model: Any) -> list[int]:
    """A target that is wrong whatever the weights: nothing follows an end token."""
    return settings.end_tokens(model)[:1] * 2


def _came_out(model: Any, source: Tensor, beams: int, targets: Sequence[list[int]]) -> Tensor:
    said = generation.said(model, source, beams, max(map(len, targets)))
    return torch.tensor([own[: len(t)] == t for own, t in zip(said, targets, strict=True)])


def _unbanned(model: Any, logits: Tensor) -> Tensor:
    """A token that may not come is no rival."""
    always = settings.field(model, "suppress_tokens") or []
    first = settings.field(model, "begin_suppress_tokens") or []
    if not (always or first):
        return logits
    banned = torch.zeros(logits.shape[1:], dtype=torch.bool, device=logits.device)
    known = range(logits.shape[2])
    banned[:, [t for t in always if t in known]] = banned[0, [t for t in first if t in known]] = (
        True
    )
    return _without(logits, banned)


def _without(logits: Tensor, banned: Tensor) -> Tensor:
    return logits.where(~banned, logits.detach().amin(2, keepdim=True) - 1)


def _require_runnable(model: Any, source: Tensor) -> None:
    if not encoder.is_encoder_decoder(model):
        raise ValueError("these pins are for an encoder-decoder, and the model is none")
    if source.is_floating_point() != (model.main_input_name == "input_features"):
        raise ValueError(f"the model takes {model.main_input_name}, which these pins don't have")
    settings.require_checkable(model, "num_beams")
    if settings.field(model, "return_timestamps"):
        raise ValueError(f"pins have no timestamps; turn return_timestamps off in {settings.WHERE}")
    lengths, limit = encoder.source_lengths(source), decoding.context_length(model)
    if lengths is not None and limit and len(long := (lengths > limit).nonzero()):
        raise RowError(int(long[0]), f"the prompt has more than the model's {limit:,} tokens")
