"""Check pins by running the model."""

from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from pintune._model.budget import Budget
from pintune._model.calling import Caller, Forward
from pintune._model.evaluator import Runner
from pintune._model.state import borrowed
from pintune._pins.base import PinRef, Pins, as_sets
from pintune._pins.bound import named
from pintune._progress import Progress
from pintune._tune.distributed import assembled


@dataclass(frozen=True, eq=False)
class Verification:
    """True exactly when every pin holds."""

    pins: int
    broken: list[PinRef]
    slack: tuple[Tensor, ...] = field(repr=False)  # Per set; positive where a pin holds.

    @property
    def ok(self) -> bool:
        return not self.broken

    def __bool__(self) -> bool:
        return self.ok


def verify(
    model: nn.Module,
    pins: Pins,
    *,
    forward: Forward | None = None,
    progress: bool | None = None,
    distributed: bool = False,
) -> Verification:
    """Run ``model`` forward on every pin, in eval mode, and list those that don't hold.

    The answer is for the device and dtype that the model has now. The model is not changed.
    With ``distributed``, each rank of ``torch.distributed`` makes this call and runs a share.
    """
    if pins is None:
        raise ValueError("there are no pins to verify")
    sets = named("pins", as_sets(pins, "pins"))
    with (
        assembled(distributed) as processes,
        borrowed(model),
        Progress(progress if processes.leads else False) as bar,
    ):
        processes.require_same(model, list(sets.values()), None)
        bound = processes.bind(Runner(Caller(model, forward), Budget()), sets, bar)
        everyone = torch.arange(len(bound))
        bar.stage("verifying", len(bound))
        slack = bound.slack(everyone, bound.native)
    return Verification(len(bound), bound.refs(everyone[slack <= 0]), slack.split(bound.sizes))
