"""Where pins that hold may still not get their answers, because of how a model is served."""

import torch

from pintune._pins.base import PinSet
from pintune._pins.bound import BoundPins

PADDING = (
    "this model's answers depend on padding. The pins hold for each input alone, and may not in "
    "the tokenizer's padded batches; serve one input at a time, or batch those of equal length"
)
SWAPPING = (
    "this model replaces its own layers when it meets some inputs, as BigBird does with a short "
    "text. The pins hold on a freshly loaded model, and may not after such an input; set its "
    "config to the mode that it ends in"
)


def cautions(bound: BoundPins) -> list[str]:
    found = {PADDING: _feels_padding(bound), SWAPPING: bound.evaluators.runner.call.fresh.swapped}
    return [text for text, applies in found.items() if applies]


def _feels_padding(bound: BoundPins) -> bool:
    """By the row with the most padding, run as it was given."""
    call, rows = bound.evaluators.runner.call, []
    for number, pins in enumerate(bound.sets):
        if bound.traits[number].trim and not pins._causal and call.unpadded:
            tokens = pins._inputs.tokens
            rows.append((_width(pins) - int(tokens.min()), number, int(tokens.argmin())))
    padding, number, row = max(rows, default=(0, 0, 0))
    if not padding:
        return False
    pins, traits, at = bound.sets[number], bound.traits[number], torch.tensor([row])
    outputs = call(pins._inputs, at, pins, cast=traits.cast).cpu().double()
    pin = torch.tensor(bound.numbering.items([(number, row)]))
    gap = pins._slack(pins._values(outputs, at), at) - bound.slack(pin, bound.native)
    return bool(gap.abs() > 8 * traits.noise)


def _width(pins: PinSet) -> int:
    assert pins._inputs.mask is not None
    return pins._inputs.mask.shape[1]
