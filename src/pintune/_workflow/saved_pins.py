"""The way between the library's pins, which are tensors, and a history's, which are texts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from pintune._formats.samples import Answer, Pin, Prediction, Sample
from pintune._pins.base import PinSet
from pintune._store.folder import PINS
from pintune._store.history import model_of, read_history
from pintune._tune.options import Options
from pintune._tune.verification import Verification, check
from pintune._workflow.call import calling
from pintune._workflow.checking import Broken, Place
from pintune._workflow.model import Model
from pintune._workflow.running import groups


@dataclass(frozen=True)
class _Tensor(Answer):
    def __str__(self) -> str:
        return "its saved answer"


def pin_sets(path: Path) -> tuple[PinSet, ...]:
    """Of a model's folder, its history or the pins in that, as that model encodes them."""
    name = str(path.parent if path.name == PINS else path)
    with calling() as call:
        model = Model.open(model_of(name), call, read_history(name))
        model.task.require_plain_outputs()
        return tuple(group.pin_set for group in groups(model.task, model.ledger.pins))


def held_to_saved(
    model: Model, sets: Sequence[PinSet], source: str, places: Sequence[Place]
) -> tuple[list[Broken], Verification]:
    """Give ``model`` pins that are tensors, in place of its own, and check those."""
    model.task.require_plain_outputs()
    found = check(model.task.module, sets, places, Options())
    pins = {
        (number, row): Pin(Sample({"set": f"set {number}"}, source, row), _Tensor())
        for number, own in enumerate(sets)
        for row in range(len(own))
    }
    model.ledger = replace(model.ledger, pins=[*pins.values()])
    names = (place.name if place else None for place in places)
    where = [*zip(names, found.broken_in.values(), strict=True)]
    runtime = {ref: name for name, refs in reversed(where) for ref in refs}
    other = Prediction(Answer(), "something else")
    margins = {ref: float(found.slack[ref[0]][ref[1]]) for ref in found.broken}
    broken = {ref: Broken(pins[ref], other, m, runtime[ref]) for ref, m in margins.items()}
    for ref, proof in ((ref, own) for ref, own in found.proofs.items() if ref in broken):
        x = proof.counterexample
        said = replace(other, text="unknown" if x is None else f"{other.text} for {x.tolist()}")
        broken[ref] = replace(broken[ref], said=said, proof=proof if x is None else None)
    return [*broken.values()], found
