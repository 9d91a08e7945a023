"""Check pins by running the model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from pintune._model.budget import Budget
from pintune._model.calling import Caller, Forward
from pintune._model.evaluator import Runner
from pintune._model.state import borrowed
from pintune._pins.base import PinRef, Pins, as_sets
from pintune._pins.bound import named
from pintune._pins.verdict import verdict
from pintune._progress import Progress
from pintune._runtimes.base import Runtime
from pintune._runtimes.proof import Proof
from pintune._runtimes.serving import Serve, runtimes
from pintune._tune.cautions import cautions
from pintune._tune.distributed import assembled
from pintune._tune.link import excused
from pintune._tune.options import Options


@dataclass(frozen=True, eq=False)
class Verification:
    """From ``verify`` on a module. It is true, and ``ok``, exactly when every pin holds.

    Attributes:
        pins: How many were checked.
        broken: The ``(set, row)`` of each that doesn't hold. ``broken_in`` has them by runtime.
        slack: For each set, how far each pin is from breaking. It is positive where one holds.
        calls: The calls that the verdict is for, in words.
        proofs: By ``(set, row)``, the ``Proof`` of each region. One that is unknown is broken.
    """

    pins: int
    broken: list[PinRef]
    slack: tuple[Tensor, ...] = field(repr=False)
    broken_in: Mapping[str, list[PinRef]] = field(repr=False, default_factory=dict)
    cautions: Sequence[str] = field(repr=False, default=())
    calls: Sequence[str] = ()
    proofs: Mapping[PinRef, Proof] = field(repr=False, default_factory=dict)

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
    serve: Serve = None,
) -> Verification:
    """Run ``model`` forward on every pin, in eval mode, and list those that don't hold.

    The answer is for the device and dtype that the model has now, and for the runtimes in
    ``serve``: those of ``tune``, or paths of ONNX files. The model is not changed.
    With ``distributed``, each rank of ``torch.distributed`` makes this call and runs a share.
    """
    with excused(distributed):
        if pins is None:
            raise ValueError("there are no pins to verify")
        options = Options(forward=forward, progress=progress, distributed=distributed)
        sets, places = as_sets(pins, "pins"), [None, *runtimes(serve, files=True)]
    return check(model, sets, places, options)


def check(
    model: nn.Module, pins: Pins, places: Sequence[Runtime | None], options: Options
) -> Verification:
    """``None`` stands for each set's own runtime. The others are taken as last prepared."""
    sets, found = named("pins", as_sets(pins, "pins")), {}
    with (
        assembled(options.distributed) as processes,
        borrowed(model),
        Progress(options.progress if processes.leads else False) as bar,
    ):
        processes.require_same(model, list(sets.values()), [p and p.name for p in places])
        bound = processes.bind(Runner(Caller(model, options.forward), Budget()), sets, bar)
        everyone = torch.arange(len(bound))
        for runtime in (place or bound.native for place in places):
            bar.stage(f"verifying in {runtime.name}", len(bound))
            found[runtime.name] = verdict(bound, everyone, runtime)
        remarks = cautions(bound) if None in places else []
    slack = torch.stack(list(found.values())).amin(0)
    broken_in = {name: bound.refs(everyone[own <= 0]) for name, own in found.items()}
    broken = bound.refs(everyone[slack <= 0])
    return Verification(
        len(bound), broken, slack.split(bound.sizes), broken_in, remarks, bound.calls, bound.proofs
    )
