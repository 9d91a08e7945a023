"""Tune a model, and say what came of it in the user's terms."""

import glob
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import cast

from pintune._cli.formats.cells import counted
from pintune._cli.formats.pins import Pin
from pintune._cli.jobs.lessons import Lessons
from pintune._cli.jobs.refusal import RefusedError
from pintune._cli.jobs.running import Group, groups
from pintune._model.budget import DEFAULT_BYTES
from pintune._pins.base import PinSet
from pintune._protect.training import train
from pintune._tune.options import Options
from pintune._tune.patch import Patch
from pintune._tune.problem import tuned_for
from pintune._tune.result import ConflictError, Result, TuningError
from pintune._tune.solving import solve as tune


@dataclass(frozen=True)
class Dials:
    replace: bool = False
    params: Sequence[str] = ()
    headroom: float | None = None
    reference: Sequence[Sequence[int]] | None = None
    schedule: tuple[int | None, float | None] | None = None  # Given for a round that trains.
    memory: int = DEFAULT_BYTES
    distributed: bool = False


@dataclass(frozen=True)
class Solution:
    result: Result
    skipped: Sequence[Pin]
    replaced: Sequence[Pin]
    negative: Sequence[Pin]
    positive: Sequence[Pin]

    @property
    def patch(self) -> Patch:
        return cast(Patch, self.result.patch)


def solve(
    lessons: Lessons, keep: Sequence[Pin], holdout: Sequence[Group], dials: Dials
) -> Solution:
    """Change the model so that the lessons, the ledger's pins and ``keep`` hold.

    A pin in ``keep`` may be skipped for not holding now. One in the ledger never is.
    """
    subject = lessons.subject
    if dials.schedule is not None and subject.ledger.kind == "prompt":
        raise ValueError("--train is not for language models; use pintune.protect for those")
    pinned = subject.ledger.pins
    # The library refuses two kept pins that disagree. Where one is the ledger's, that one stands.
    inputs, equal = {p.sample.key for p in pinned if not p.recorded}, {p.key for p in pinned}
    overruled = [pin for pin in keep if pin.sample.key in inputs and pin.key not in equal]
    kept = [*pinned, *(pin for pin in keep if pin.sample.key not in inputs)]
    solution = _attempt(lessons, lessons.learn, kept, holdout, dials)
    if lapsed := [pin for pin in solution.skipped if pin.round]:
        subject.settings.tell(
            f"{subject.name} had broken {counted(len(lapsed), 'pin')} of its own; mending that too"
        )
        solution.patch.revert(subject.checkpoint.module)
        again = set(map(id, lapsed))
        kept = [pin for pin in kept if id(pin) not in again]
        solution = _attempt(lessons, [*lessons.learn, *lapsed], kept, holdout, dials)
    skipped = [*solution.skipped, *overruled]
    return replace(solution, skipped=skipped)


def _attempt(
    lessons: Lessons,
    learn: Sequence[Pin],
    keep: Sequence[Pin],
    holdout: Sequence[Group],
    dials: Dials,
) -> Solution:
    learning, keeping = groups(lessons.subject, learn), groups(lessons.subject, keep)
    to_learn, to_keep = ([group.pin_set for group in part] for part in (learning, keeping))
    module = lessons.subject.checkpoint.module
    patterns = _patterns(lessons, dials, to_learn + to_keep)
    request = Options(
        params=patterns,
        holdout=[group.pin_set for group in holdout],
        replace=dials.replace,
        headroom=dials.headroom,
        reference=dials.reference,
        memory=dials.memory,
        distributed=dials.distributed,
        confirm=False,  # Every pin is run from the saved files.
    )
    try:
        if dials.schedule is None:
            result = tune(module, to_learn, to_keep, request)
        else:
            request = replace(
                request,
                epochs=dials.schedule[0],
                learning_rate=dials.schedule[1],
                trained=patterns if dials.params else (),
            )
            result = train(module, to_learn, to_keep, request)
    except TuningError as error:
        if error.result is None or not error.result.conflicts:
            raise
        at_fault = _pins_at(error.result.conflicts, [*learning, *keeping])
        raise _refusal(error, at_fault, learn, len(learn) + len(keep), dials) from error
    flips = (result.holdout.negative, result.holdout.positive) if result.holdout else ((), ())
    return Solution(
        result,
        _pins_at(result.skipped, keeping),
        _pins_at(result.replaced, keeping),
        *(_pins_at(places, holdout) for places in flips),
    )


def _patterns(lessons: Lessons, dials: Dials, sets: list[PinSet]) -> list[str]:
    """The chosen or default parameters, and a head that has grown."""
    chosen = tuned_for(lessons.subject.checkpoint.module, list(dials.params) or None, sets)
    if frozen := [name for name, parameter in chosen.items() if not parameter.requires_grad]:
        raise ValueError(f"--params matches {frozen[0]}, which is frozen and would not be saved")
    return [glob.escape(name) for name in (*chosen, *lessons.head)]


def _pins_at(places: Sequence[tuple[int, int]], among: Sequence[Group]) -> list[Pin]:
    return [among[number].pins[row] for number, row in places]


def _refusal(
    error: TuningError, pins: Sequence[Pin], learn: Sequence[Pin], held: int, dials: Dials
) -> RefusedError:
    assert error.result
    status = error.result.status.value
    if not isinstance(error, ConflictError):
        advice = (
            "Look for near-identical inputs with different answers among these, and drop or "
            "unpin them; or let more layers change, with --params '*'."
        )
        if "memory=" in str(error):
            advice = "They need more rows than fit in memory. Raise --memory, or fix fewer at once."
        return RefusedError(status, "found no weights that satisfy every pin:", pins, advice, held)
    new = set(map(id, learn))
    advice = "Correct or delete one row of each pair."
    if not dials.replace and len({id(pin) in new for pin in pins}) == 2:
        advice += " If a fix is meant to overrule a kept or earlier pin, pass --replace."
    return RefusedError(status, "these give one input two answers:", pins, advice, held)
