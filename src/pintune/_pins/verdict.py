"""A pin holds if it does alone. A batch decides only where it is shown to make no difference."""

import math

import torch
from torch import Tensor

from pintune._model.precision import is_half
from pintune._pins.bound import BoundPins
from pintune._runtimes.base import Runtime

TIGHTEST, SPREAD = 4, 4  # The first pins to be run alone.
DOUBT = 3  # So is every pin within this many times the largest effect that a batch has had,
LEAST_EFFECT = 1 / 32  # or this share of the noise: a few units in the last place.
MOST_EFFECT = 16  # Past this many times the noise, it isn't rounding, and all are run alone.
# In half precision a last bit can switch an expert, or grow to a logit, for one pin in thousands.
TIGHTEST_IN_HALF = 10_000


def verdict(bound: BoundPins, pins: Tensor, runtime: Runtime) -> Tensor:
    if runtime.batches and _in_half(bound, runtime) and len(pins) <= TIGHTEST_IN_HALF:
        return bound.slack(pins, runtime, alone=True)
    return alone(bound, pins, runtime, bound.slack(pins, runtime))


def alone(bound: BoundPins, pins: Tensor, runtime: Runtime, batched: Tensor) -> Tensor:
    """The ``batched`` slack of ``pins``, corrected wherever its sign could be the batch's doing."""
    return spot_checked(bound, pins, runtime, batched) if runtime.batches else batched


def spot_checked(bound: BoundPins, pins: Tensor, runtime: Runtime, batched: Tensor) -> Tensor:
    """Likewise, for slack that is from any shortcut."""
    if not len(pins):
        return batched
    spread, slack = bound.numbering.spread, batched.clone()
    noise = spread([traits.noise for traits in bound.traits])[pins]
    usual = spread([clearance.usual for clearance in bound.clearances(None)])[pins]
    count = min(TIGHTEST_IN_HALF if _in_half(bound, runtime) else TIGHTEST, len(pins))
    tightest = (slack.abs() / usual).topk(count, largest=False).indices
    others = torch.arange(SPREAD) * len(pins) // SPREAD
    todo, doubt = torch.cat([tightest, others]).unique(), LEAST_EFFECT * noise
    waiting = torch.ones(len(pins), dtype=torch.bool)
    while len(todo):
        bound.progress.stage("running pins alone", len(todo))
        slack[todo], waiting[todo] = bound.slack(pins[todo], runtime, alone=True), False
        effect = (slack - batched)[todo].abs().nan_to_num(0, math.inf)
        rounding = bool((effect <= MOST_EFFECT * noise[todo]).all())
        doubt = doubt.clamp(min=DOUBT * float(effect.max()) if rounding else math.inf)
        todo = (waiting & (slack.abs() < doubt)).nonzero()[:, 0]
    return slack


def _in_half(bound: BoundPins, runtime: Runtime) -> bool:
    return runtime.half or is_half(bound.evaluators.runner.call.model)
