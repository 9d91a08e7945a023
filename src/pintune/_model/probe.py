"""Try a model on a few samples before trusting it with all of them."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from pintune._inputs.inputs import Inputs, Streamed
from pintune._model.calling import Caller
from pintune._model.precision import HALVES, rounding_noise
from pintune._model.readout import Readout

# Batching may move outputs by this share of their size. Beyond it, no input has one answer.
MOST_BATCH_EFFECT = 0.05
TF32_NOISE = 2**-10


@dataclass(frozen=True, eq=False)
class Traits:
    """What a model does with one form of input."""

    cast: bool  # Floating inputs must be given the model's dtype.
    trim: bool  # Padding on the right may be cut off,
    fill: tuple[Tensor, ...] | None  # if it is this.
    shape: tuple[int, ...]  # One sample's outputs.
    dtype: torch.dtype
    probabilities: bool  # The outputs are those of a softmax.
    noise: float  # How much outputs may move with the batch.
    peak: float  # Bytes of the largest activation, per sample or, with `trim`, per token.
    total: float  # Bytes of all activations, likewise.


class _Meter(TorchFunctionMode):
    """Add up the sizes of the new tensors that a forward pass makes."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.weights = {id(t) for t in (*model.parameters(), *model.buffers())}
        self.peak = self.total = self.taped = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        first = result[0] if isinstance(result, tuple) and result else result
        if isinstance(first, Tensor) and first.layout == torch.strided and not first.is_nested:
            origin = first if first._base is None else first._base
            if id(origin) not in self.weights:
                self.peak = max(self.peak, first.nbytes)
                self.total += first.nbytes
                self.taped += first.nbytes * first.requires_grad
        return result


def taped_bytes(model: nn.Module, run: Callable[[], Tensor]) -> int:
    """Of the activations that depend on a tuned parameter. A backward pass needs no others."""
    with torch.enable_grad(), _Meter(model) as meter:
        run()
    return meter.taped


def probe(call: Caller, inputs: Inputs, readout: Readout) -> Traits:
    """Refuse a model that can't run on ``inputs``, is random, or mixes the samples of a batch."""
    lengths, ragged = inputs.lengths, readout.per_token
    large = sum(p.numel() for p in call.model.parameters()) > 10**7
    picks = torch.linspace(0, len(inputs) - 1, 2 if large else 5).long()
    rows = picks if lengths is None else lengths.argsort(stable=True)[picks]
    meter = _Meter(call.model)
    cast, together = _first_call(call, inputs, rows, readout, meter)
    size = max(float(together.nan_to_num(0, 0, 0).abs().max()), 1e-30)
    # Small outputs may be differences of larger numbers, and carry their rounding.
    noise = rounding_noise(together.dtype) * max(size, 1.0)

    def gap(count: int, width: int | None = None) -> float:
        again = call(inputs, rows[:count], readout, width=width, cast=cast)
        before = together[:count, : again.shape[1]] if ragged else together[:count]
        if again.numel() != before.numel():
            return torch.inf
        difference = again.reshape(before.shape).cpu().double() - before.cpu()
        return float(difference.nan_to_num(0).abs().max())

    felt, effect = torch.inf, 0.0  # How far padding moves the outputs, and the batch.
    if lengths is not None and inputs.mask is not None:
        shortest = int(lengths[rows[0]])
        if readout._causal or shortest < inputs.mask.shape[1]:
            with suppress(Exception):  # Whatever it raises, the model needs the width it was given.
                felt = gap(1, shortest)
    trim = felt <= noise or (call.unpadded and felt < torch.inf)
    if felt > noise and isinstance(inputs, Streamed) and inputs.filled:
        raise ValueError(
            "the dataset's rows differ in length, and the model doesn't ignore a padding of zeros; "
            "pad them to one length with the tokenizer"
        )
    if felt > noise and gap(1) > noise:
        # The meter turns some fused kernels off, so compare plain calls from here on.
        together = call(inputs, rows, readout, cast=cast)
        effect = gap(1)
        if gap(len(rows)) > noise:
            raise ValueError(
                "the model is still random in eval mode: two runs on the same input differ. "
                "Look for dropout that ignores self.training, sampling, or state kept between calls"
            )
        if effect > MOST_BATCH_EFFECT * max(size, 1.0):
            raise ValueError(
                f"the model's output for a sample moves by {effect:.3g} with the rest of the "
                "batch. Look for BatchNorm without running statistics, or a layer that expects "
                "the sequence axis first (then transpose in forward=)"
            )
    # Half precision seldom moves by all that it may, and the last sweep is there for when it does.
    noise = max(noise / 4 if together.dtype in HALVES else noise, 2 * effect)
    if call.device.type == "cuda" and together.dtype == torch.float32:
        noise = max(noise, TF32_NOISE * max(size, 1.0))  # The model may be served with TF32.
    units = len(rows) * (inputs.mask.shape[1] if trim and inputs.mask is not None else 1)
    peak = max(meter.peak, together.nbytes)
    shape = (-1, *together.shape[2:]) if ragged else tuple(together.shape[1:])
    flat = together.reshape(len(rows), -1).float()
    excess = float((flat.sum(1) - 1).abs().max())
    softmax = bool(flat.min() >= 0) and excess < 8 * rounding_noise(together.dtype) + 1e-4
    sizes = peak / units, max(meter.total, peak) / units
    return Traits(cast, trim, inputs.padding, shape, together.dtype, softmax, noise, *sizes)


def _first_call(
    call: Caller, inputs: Inputs, rows: Tensor, readout: Readout, meter: _Meter
) -> tuple[bool, Tensor]:
    """Inputs go in as they are, and are cast only for a model that refuses them so."""
    foreign = any(v.is_floating_point() and v.dtype != call.dtype for v in inputs.leaves)
    for cast in (False, True)[: 1 + foreign]:
        try:
            with meter:
                return cast, call(inputs, rows, readout, cast=cast)
        except (RuntimeError, TypeError, IndexError, ValueError, AssertionError) as error:
            if type(error).__module__ != "builtins":
                raise
            failure = error
    message = f"the model can't run on x ({inputs.describe()}): {failure}"
    if isinstance(inputs, Streamed) and len(inputs.leaves) > 1:
        message += ". If the dataset's items include their answers, pass it alone: Labels(dataset)"
    raise ValueError(message) from failure
