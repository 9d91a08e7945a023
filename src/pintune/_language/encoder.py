"""The encoder of an encoder-decoder: its inputs, and the ways to run it only once.

A *source* is ``(samples, 1, ...)``: token ids padded with −1, or the features of audio. The axis of
length one keeps it from being taken for a sequence that goes with the decoder's tokens.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import wraps
from typing import Any, cast

import torch
from torch import Tensor, nn

from pintune._inputs.arrays import MASK
from pintune._model.cache import PrefixCache
from pintune._model.kernels import own_products
from pintune._model.parameters import SMALL_MODEL, feed_forward, size
from pintune._model.prefix import Prefix, replaced, watched
from pintune._model.reuse import reuse_of
from pintune._model.state import device_of

_INPUTS = ("input_ids", "input_features", "inputs_embeds")


def is_encoder_decoder(model: Any) -> bool:
    return bool(getattr(getattr(model, "config", None), "is_encoder_decoder", False))


def decoder_parameters(model: Any, trainable: set[nn.Parameter]) -> set[nn.Parameter]:
    """The decoder's last feed-forward layer. Of a small model, all matrices in its blocks."""
    stacks = [m for m in model.get_decoder().children() if isinstance(m, nn.ModuleList)]
    blocks: Any = max(stacks, key=len, default=[model])
    every = (p for block in blocks for p in block.parameters())
    chosen = every if size(trainable) <= SMALL_MODEL else feed_forward(blocks[-1])
    return ({p for p in chosen if p.ndim > 1} & trainable) or trainable


def source_lengths(source: Tensor) -> Tensor | None:
    return None if source.is_floating_point() else (source[:, 0] >= 0).sum(1).cpu()


def arguments(source: Tensor) -> dict[str, Tensor]:
    if (lengths := source_lengths(source)) is None:
        return {"input_features": source[:, 0]}
    ids = source[:, 0, : int(lengths.max())]
    return {"input_ids": ids.clamp(min=0), MASK: (ids >= 0).long()}


def placed(model: Any, source: Tensor) -> Tensor:
    return source.to(device_of(model), model.dtype if source.is_floating_point() else None)


@dataclass(frozen=True, eq=False)
class _Encoder(Prefix):
    output_type: type

    @property
    def taps(self) -> tuple[()]:
        return ()

    @contextmanager
    def recording(
        self, keep: Callable[[Tensor], None], ends: Tensor, stop: bool = False
    ) -> Iterator[None]:
        with replaced({self.blocks[0]: watched(self.blocks[0], lambda output: keep(output[0]))}):
            yield

    @contextmanager
    def replaying(self, output: Tensor) -> Iterator[None]:
        with replaced({self.blocks[0]: lambda **_: self.output_type(last_hidden_state=output)}):
            yield


def encoder_cache(model: Any, source: Tensor, room: int) -> PrefixCache | None:
    """If the encoder is frozen."""
    encoder, lengths = model.get_encoder(), source_lengths(source)
    if any(parameter.requires_grad for parameter in encoder.parameters()):
        return None
    output = encoder(**arguments(placed(model, source[:1])))
    prefix = _Encoder((encoder,), (None,), output[0], type(output))
    if lengths is None:
        return PrefixCache(prefix, torch.ones(len(source), dtype=torch.long), False, room)
    return PrefixCache(prefix, lengths, True, room)


def encoded(model: Any, given: Mapping[str, Tensor]) -> Any:
    encoder = model.get_encoder()
    with replaced({encoder: _reusing(model)}):
        return encoder(**given)


@contextmanager
def encoding_once(model: Any) -> Iterator[None]:
    """For several calls on one batch without padding. Whisper alone would encode it twice."""
    encoder, forward = model.get_encoder(), _reusing(model)
    last: list[Any] = []

    @wraps(encoder.forward)
    def remembering(*args: Any, **named: Any) -> Any:
        given = _given(args, named)
        if not (last and torch.equal(last[0], given)):
            last[:] = given, forward(*args, **named)
        return type(last[1])(**last[1])  # Beam search writes to it.

    with replaced({encoder: remembering}):
        yield


def _reusing(model: Any) -> Callable[..., Any]:
    """The encoder's ``forward``. If it is frozen, it hears each recording once in a call, alone."""
    encoder, reuse = model.get_encoder(), reuse_of(model)
    forward, replaced_already = encoder.forward, "forward" in vars(encoder)
    if not reuse or replaced_already or model.main_input_name != "input_features":
        return forward

    def each(*args: Any, **named: Any) -> Any:
        from transformers.modeling_outputs import BaseModelOutput

        outputs = []
        for own in _given(args, named).split(1):
            if (output := reuse.output(own)) is None:
                with own_products():
                    reuse.keep(own, output := forward(input_features=own)[0])
            outputs.append(output)
        return BaseModelOutput(last_hidden_state=cast(Any, torch.cat(outputs)))

    return each if reuse.is_frozen(encoder) else forward


def _given(args: Sequence[Any], named: Mapping[str, Any]) -> Tensor:
    return next(value for value in (*args, *map(named.get, _INPUTS)) if value is not None)
