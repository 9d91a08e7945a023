"""Tune a model, and say what came of it in the user's terms."""

import glob
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

from pintune._cli.console import note
from pintune._cli.formats.cells import counted
from pintune._cli.formats.pins import Pin
from pintune._cli.operations import failures
from pintune._cli.operations.model import Model
from pintune._cli.operations.running import Group, groups
from pintune._cli.tasks.base import Task
from pintune._pins.base import PinRef, PinSet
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
    confidence: float | None
    """What this round promises."""
    references: Sequence[Pin] = ()
    """The held-out rows as they were written."""


@dataclass(frozen=True)
class Solution:
    result: Result
    skipped: Sequence[Pin]
    replaced: Sequence[Pin]
    negative: Sequence[Pin]
    positive: Sequence[Pin]
    unsure: Sequence[Pin]
    promised: Sequence[Pin]
    """The pins that have a confidence now, each with it."""
    probabilities: Mapping[int, tuple[float, float]]
    """Of a pin's answer before and after, by its ``id``, where the model gives any."""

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
        confidence=given.confidence,
        reach=args.reach,
        max_flips=args.max_flips,
        max_drop=args.max_drop,
        max_perplexity_rise=math.inf,  # `measuring` judges it, with the earlier rounds'.
        reference=reference,
        epochs=args.epochs,
        learning_rate=args.learning_rate,
        memory=int(args.memory * 2**30),
        distributed=args.distributed,
        runtimes=model.runtimes(model.serve),
        confirm=False,  # Every pin is run from the saved files.
    )
    # The library refuses two kept pins that disagree. Where one is the ledger's, that one stands.
    stated: defaultdict[Any, list[Any]] = defaultdict(list)
    kept, overruled = [*pinned], []
    for pin in pinned:
        stated[pin.sample.key] += [] if pin.recorded else [pin.answer]
    for pin in keep:
        if any(map(pin.answer.contradicts, stated[pin.sample.key])):
            overruled.append(pin)
        elif pin.confidence or pin.answer not in stated[pin.sample.key]:
            kept.append(pin)
    solution = _attempt(model, replace(given, keep=kept), options)
    if lapsed := [pin for pin in solution.skipped if pin.round]:
        note(f"{model.name} had broken {counted(len(lapsed), 'pin')} of its own; mending that too")
        solution.patch.revert(model.task.module)
        again = set(map(id, lapsed))
        learn, kept = [*given.learn, *lapsed], [pin for pin in kept if id(pin) not in again]
        solution = _attempt(model, replace(given, learn=learn, keep=kept), options)
    return replace(solution, skipped=[*solution.skipped, *overruled])


def _attempt(model: Model, given: Given, options: Options) -> Solution:
    task, held = model.task, len(given.learn) + len(given.keep)
    parts = {role: groups(task, getattr(given, role)) for role in ("holdout", "learn", "keep")}
    unseen, learn, keep = ([group.pin_set for group in part] for part in parts.values())
    chosen = tuned_for(task.module, options.params, learn + keep)
    if frozen := [name for name, parameter in chosen.items() if not parameter.requires_grad]:
        raise ValueError(f"--params matches {frozen[0]}, which is frozen and would not be saved")
    patterns = [glob.escape(name) for name in (*chosen, *given.grown)]
    trained = patterns if options.params else ()
    options = replace(options, params=patterns, trained=trained, holdout=unseen)
    if model.args.vary and options.reach != 0 and task.probabilistic and task.most_varied:
        options = replace(options, variations=partial(_variations, task, parts["learn"]))
    try:
        result = (train if model.args.train else tune)(task.module, learn, keep, options)
    except TuningError as error:
        if (failed := error.result) and failed.reason is Reason.OVER_BUDGET:
            budget = options.max_flips, options.max_drop
            place, over = next(own for own in failed._holdouts.items() if own[1].objection(*budget))
            worse = _pins_at(over.negative, parts["holdout"])
            raise failures.over_budget(
                over, place, worse, held, options, probabilistic=task.probabilistic
            ) from error
        if failed is None or not failed.conflicts:
            raise TuningError(failures.with_flags(error), failed) from error
        at_fault = _pins_at(failed.conflicts, [*parts["learn"], *parts["keep"]])
        raise failures.no_solution(failed, at_fault, given.learn, held, options) from error
    except ValueError as error:
        raise ValueError(failures.with_flags(error)) from error
    return _solution(result, parts)


def _solution(result: Result, parts: Mapping[str, Sequence[Group]]) -> Solution:
    pins = {role: [pin for group in part for pin in group.pins] for role, part in parts.items()}
    skipped, replaced = (_pins_at(at, parts["keep"]) for at in (result.skipped, result.replaced))
    gone = set(map(id, (*skipped, *replaced)))
    holding = [pin for pin in (*pins["learn"], *pins["keep"]) if id(pin) not in gone]
    levels = [level for own in result.pins for level in own.confidence.tolist()]
    promised = [replace(p, confidence=c) for p, c in zip(holding, levels, strict=True) if c]
    probabilities = {
        id(pin): (before, after)
        for role, own in result.confidence.items()
        for pin, before, after in zip(
            pins[role], own.before.tolist(), own.after.tolist(), strict=True
        )
        if not math.isnan(before + after)
    }
    held = result.holdout
    changes = (held.negative, held.positive, held.unsure) if held else ((), (), ())
    worse, better, unsure = (_pins_at(places, parts["holdout"]) for places in changes)
    result = replace(result, pins=(), served={})  # They hold the inputs, caches and models.
    return Solution(result, skipped, replaced, worse, better, unsure, promised, probabilities)


def _variations(
    task: Task, learning: Sequence[Group], fixes: Sequence[PinRef]
) -> tuple[list[PinSet], list[PinSet]]:
    seen: list[Pin] = []
    unseen: list[Pin] = []
    for pin in _pins_at(fixes[:: math.ceil(len(fixes) / task.most_varied)], learning):
        for part, samples in zip((seen, unseen), task.variations(pin.sample), strict=True):
            part += [Pin(sample, pin.answer) for sample in samples]
    first, second = ([group.pin_set for group in groups(task, part)] for part in (seen, unseen))
    return first, second


def _pins_at(places: Sequence[tuple[int, int]], among: Sequence[Group]) -> list[Pin]:
    return [among[number].pins[row] for number, row in places]
