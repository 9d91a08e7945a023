"""The regions among a call's pins, in the user's terms."""

from collections.abc import Sequence
from typing import Any

from pintune._formats.samples import Pin
from pintune._report.regions import MOST_PICTURED, Picture, picture
from pintune._runtimes.proof import Proof
from pintune._tasks.base import Task

Proofs = Sequence[tuple[Pin, Proof]]


def records(task: Task, proofs: Proofs) -> list[dict[str, Any]]:
    """For a result."""
    return [
        {
            "source": pin.sample.source,
            "row": pin.sample.row,
            "status": proof.status,
            "boxes": proof.boxes,
            "margin": None if proof.margin is None else proof.margin * task.scale,
            "counterexample": None
            if proof.counterexample is None
            else dict(task.counterexample(pin, proof)[0]),
        }
        for pin, proof in proofs
    ]


def pictures(old: Task, new: Task, pins: Sequence[Pin]) -> dict[object, Picture]:
    """By the keys of the first regions among ``pins``."""
    regions = [*{pin.key: pin for pin in pins if new.is_region(pin)}.values()][:MOST_PICTURED]
    return {pin.key: picture(own) for pin in regions if (own := new.plane(pin, old))}


def require_no_regions(task: Task, pins: Sequence[Pin], why: str) -> None:
    for pin in filter(task.is_region, pins):
        raise ValueError(f"{pin.sample.where} is a region, and {why}")
