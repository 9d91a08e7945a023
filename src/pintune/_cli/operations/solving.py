"""Tune a model, and say what came of it in the user's terms."""

import glob
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import cast

from pintune._cli.console import note
from pintune._cli.formats.cells import counted
from pintune._cli.formats.pins import Pin
from pintune._cli.operations.model import Model
from pintune._cli.operations.refusal import RefusedError
from pintune._cli.operations.running import Group, groups
from pintune._protect.training import train
from pintune._solver.outcome import Reason
from pintune._tune.options import Options
from pintune._tune.patch import Patch
from pintune._tune.problem import tuned_for
from pintune._tune.result import Result, TuningError
from pintune._tune.solving import solve as tune


@dataclass(frozen=True)
class Given:
    """The pins that ``fix`` was given."""

    learn: Sequence[Pin]
    keep: Sequence[Pin]
    holdout: Sequence[Pin]
    new_labels: Sequence[str]
    grown: Sequence[str]
    """The parameters that grew for the new labels, and are tuned whatever else is."""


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


def solve(model: Model, given: Given, reference: object = None) -> Solution:
    """Change the model so that the fixes, the ledger's pins and those to keep hold.

    A pin to keep may be skipped for not holding now. One in the ledger never is.
    """
    pinned, keep, args = model.ledger.pins, given.keep, model.args
    options = Options(
        params=args.params or None,
        replace=args.replace,
        headroom=args.headroom,
        reference=reference,
        epochs=args.epochs,
        learning_rate=args.learning_rate,
        memory=int(args.memory * 2**30),
        distributed=args.distributed,
        confirm=False,  # Every pin is run from the saved files.
    )
    # The library refuses two kept pins that disagree. Where one is the ledger's, that one stands.
    inputs, equal = {p.sample.key for p in pinned if not p.recorded}, {p.key for p in pinned}
    overruled = [pin for pin in keep if pin.sample.key in inputs and pin.key not in equal]
    kept = [*pinned, *(pin for pin in keep if pin.sample.key not in inputs)]
    solution = _attempt(model, replace(given, keep=kept), options)
    if lapsed := [pin for pin in solution.skipped if pin.round]:
        note(f"{model.name} had broken {counted(len(lapsed), 'pin')} of its own; mending that too")
        solution.patch.revert(model.task.module)
        again = set(map(id, lapsed))
        learn, kept = [*given.learn, *lapsed], [pin for pin in kept if id(pin) not in again]
        solution = _attempt(model, replace(given, learn=learn, keep=kept), options)
    return replace(solution, skipped=[*solution.skipped, *overruled])


def _attempt(model: Model, given: Given, options: Options) -> Solution:
    parts = [groups(model.task, pins) for pins in (given.holdout, given.learn, given.keep)]
    (holdout, learning, keeping), module = parts, model.task.module
    unseen, learn, keep = ([group.pin_set for group in part] for part in parts)
    chosen = tuned_for(module, options.params, learn + keep)
    if frozen := [name for name, parameter in chosen.items() if not parameter.requires_grad]:
        raise ValueError(f"--params matches {frozen[0]}, which is frozen and would not be saved")
    patterns = [glob.escape(name) for name in (*chosen, *given.grown)]
    trained = patterns if options.params else ()
    options = replace(options, params=patterns, trained=trained, holdout=unseen)
    try:
        if model.args.train:
            result = train(module, learn, keep, options)
        else:
            result = tune(module, learn, keep, options)
    except TuningError as error:
        if error.result is None or not error.result.conflicts:
            raise
        at_fault = _pins_at(error.result.conflicts, [*learning, *keeping])
        raise _refusal(error.result, at_fault, given, options) from error
    flips = (result.holdout.negative, result.holdout.positive) if result.holdout else ((), ())
    return Solution(
        result,
        _pins_at(result.skipped, keeping),
        _pins_at(result.replaced, keeping),
        *(_pins_at(places, holdout) for places in flips),
    )


def _pins_at(places: Sequence[tuple[int, int]], among: Sequence[Group]) -> list[Pin]:
    return [among[number].pins[row] for number, row in places]


def _refusal(result: Result, pins: Sequence[Pin], given: Given, options: Options) -> RefusedError:
    why = "found no weights that satisfy every pin:"
    if result.reason is Reason.TWO_ANSWERS:
        why, advice = "these give one input two answers:", "Correct or delete one row of each pair."
        new = set(map(id, given.learn))
        if not options.replace and len({id(pin) in new for pin in pins}) == 2:
            advice += " If a fix is meant to overrule a kept or earlier pin, pass --replace."
    elif result.reason is Reason.ROW_LIMIT:
        advice = "They need more rows than fit in memory. Raise --memory, or fix fewer at once."
    else:
        advice = (
            "Look for near-identical inputs with different answers among these, and drop or "
            "unpin them; or let more layers change, with --params '*'."
        )
    return RefusedError(result.status.value, why, pins, advice, len(given.learn) + len(given.keep))
