"""After many rounds there are many small sets. Neighbours of one form share their batches."""

import copy
from collections.abc import Iterator, Sequence
from itertools import groupby

import torch
from torch import Tensor

from pintune._inputs.arrays import padded
from pintune._inputs.inputs import Inputs
from pintune._model.probe import Traits
from pintune._pins.base import PinSet

JOIN_BELOW_BYTES = 8 * 2**20


def moved(pins: PinSet, inputs: Inputs, origin: Tensor | None) -> PinSet:
    """These pins on the same inputs with their tokens moved, as ``Runner.aligned`` gives."""
    if origin is None:
        return pins
    pins = copy.copy(pins)
    pins._inputs = inputs
    if pins.per_token:
        pins.y = pins.y[torch.arange(len(pins))[:, None], origin]
    return pins


def joined(sets: Sequence[PinSet], traits: Sequence[Traits]) -> Iterator[tuple[PinSet, Traits]]:
    for _, alike in groupby(zip(sets, traits, strict=True), lambda pair: _form(*pair)):
        parts, (own, *_) = zip(*alike, strict=True)
        whole = copy.copy(parts[0])
        whole._inputs = Inputs.join([pins._inputs for pins in parts], own.fill)
        for other in parts[1:]:
            whole._absorb(other)
        for name in whole._fields if parts[1:] else ():
            values = [getattr(pins, name) for pins in parts]
            if whole.per_token and values[0].ndim > 1:
                width = max(value.shape[1] for value in values)
                values = [padded(value, width, torch.tensor(whole._padding)) for value in values]
            setattr(whole, name, torch.cat(values))
        yield whole, own


def _form(pins: PinSet, traits: Traits) -> object:
    if not pins._joinable or pins._inputs.nbytes >= JOIN_BELOW_BYTES:
        return object()
    shape = pins.y.shape[1 + (pins.per_token and pins._inputs.mask is not None) :]
    return type(pins), shape, pins.y.dtype, pins._fields, pins.settings(), traits
