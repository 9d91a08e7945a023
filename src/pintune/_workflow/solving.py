"""Tune a model, and say what came of it in the user's terms."""

import glob
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

from pintune._formats.cells import counted
from pintune._formats.samples import Pin
from pintune._model import parameters
from pintune._notes import note
from pintune._pins.base import PinRef, PinSet
from pintune._protect.training import TrainingConfig, train
from pintune._report.traffic import recalls
from pintune._solver.outcome import Reason
from pintune._tasks.base import Task
from pintune._tune.holdout import Perplexity
from pintune._tune.methods.base import Method
from pintune._tune.methods.choice import default_method
from pintune._tune.options import Options
from pintune._tune.patch import Patch
from pintune._tune.result import Result, TuningError
from pintune._tune.solving import solve as tune
from pintune._workflow import failures
from pintune._workflow.fix_data import FixData
from pintune._workflow.measuring import PERPLEXITY
from pintune._workflow.model import Model
from pintune._workflow.refusal import refused
from pintune._workflow.running import Group, groups


@dataclass(frozen=True)
class Plan:
    """How a round is to change the weights."""

    options: Options
    config: Method
    reach: float | None
    vary: bool
    training: TrainingConfig | None


@dataclass(frozen=True)
class Solution:
    result: Result
    skipped: Sequence[Pin]
    replaced: Sequence[Pin]
    negative: Sequence[Pin]
    positive: Sequence[Pin]
    unsure: Sequence[Pin]
    promised: Sequence[Pin]
    """The pins that have a confidence or a proof now, each with it."""
    probabilities: Mapping[int, tuple[float, float]]
    """Of a pin's answer before and after, by its ``id``, where the model gives any."""
    recall: Mapping[str, Any]
    """Of the held-out rows, by class."""

    @property
    def patch(self) -> Patch:
        return cast(Patch, self.result.patch)


def solve(model: Model, given: FixData, plan: Plan) -> Solution:
    """Change the model so that the fixes, the ledger's pins and those to keep hold.

    A pin to keep may be skipped for not holding now. One in the ledger never is.
    """
    pinned, keep = model.ledger.pins, given.keep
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
    solution = _attempt(model, replace(given, keep=kept), plan)
    if lapsed := [pin for pin in solution.skipped if pin.round]:
        note(f"{model.name} had broken {counted(len(lapsed), 'pin')} of its own; mending that too")
        solution.patch.revert(model.task.module)
        again = set(map(id, lapsed))
        learn, kept = [*given.learn, *lapsed], [pin for pin in kept if id(pin) not in again]
        solution = _attempt(model, replace(given, learn=learn, keep=kept), plan)
    return replace(solution, skipped=[*solution.skipped, *overruled])


def _attempt(model: Model, given: FixData, plan: Plan) -> Solution:
    task, options, config = model.task, plan.options, plan.config
    parts = {role: groups(task, getattr(given, role)) for role in ("holdout", "learn", "keep")}
    parts["learn"] += (reviewed := groups(task, given.reviewed))
    unseen, learn, keep = ([group.pin_set for group in part] for part in parts.values())
    if plan.vary and plan.reach != 0 and task.probabilistic and _varies(task, given.learn):
        config = replace(config, variations=partial(_variations, task, parts["learn"]))
    method = default_method(task.module, learn, keep, config, plan.reach, options.confidence)
    chosen = parameters.choose(task.module, options.params, method.parameters)
    if frozen := [name for name, parameter in chosen.items() if not parameter.requires_grad]:
        why = "has no place in an adapter" if model.lora else "is frozen and would not be saved"
        raise ValueError(f"`params=` matches {frozen[0]}, which {why}")
    patterns = [glob.escape(name) for name in (*chosen, *given.grown)]
    limits, earlier = options.limits, _earlier_rises(model)
    if limits.max_perplexity_rise is None and math.prod(earlier) > 1:
        limits = replace(limits, max_perplexity_rise=Perplexity(1, math.prod(earlier)).remaining())
    own = replace(options, params=patterns, holdout=unseen, limits=limits, reviewed=len(reviewed))
    try:
        if plan.training:
            training = replace(plan.training, params=patterns if options.params else ())
            result = train(task.module, learn, keep, own, training)
        else:  # Every pin is run from the saved files.
            result = tune(task.module, learn, keep, own, method, confirm=False)
    except TuningError as error:
        raise _refusal(error, task, given, plan, parts, earlier) from error
    return _solution(result, parts)


def _earlier_rises(model: Model) -> list[float]:
    """Of the perplexity, as ratios, since the last rise past the budget that the user accepted.

    Each round measures on its own text, so only their ratios can be put together.
    """
    rises: list[float] = []
    for change in filter(None, (step.measures.get(PERPLEXITY) for step in model.ledger.rounds)):
        rises.append(change["after"] / change["before"])
        if Perplexity(1, math.prod(rises)).excess(None):
            rises = []
    return rises


def _refusal(
    error: TuningError,
    task: Task,
    given: FixData,
    plan: Plan,
    parts: Mapping[str, Sequence[Group]],
    earlier: Sequence[float],
) -> TuningError:
    failed, options, held = error.result, plan.options, given.size
    if failed and failed.reason is Reason.OVER_BUDGET:
        for place, over in failed._holdouts.items():
            if over.objection(options.limits):
                worse, sure = _pins_at(over.negative, parts["holdout"]), task.probabilistic
                return failures.over_budget(
                    over, place, worse, held, options, plan.reach, probabilistic=sure
                )
        if failed.perplexity:
            most = options.limits.max_perplexity_rise
            return failures.too_perplexing(failed.perplexity, most, earlier, held, plan.reach)
    if failed is None or not failed.conflicts:
        return refused(str(error.status), str(error), "", held)
    at_fault = _pins_at(failed.conflicts, [*parts["learn"], *parts["keep"]])
    return failures.no_solution(failed, at_fault, [*given.learn, *given.reviewed], held, options)


def _varies(task: Task, learn: Sequence[Pin]) -> bool:
    return any(any(task.variations(pin.sample)) for pin in learn)


def _solution(result: Result, parts: Mapping[str, Sequence[Group]]) -> Solution:
    pins = {role: [pin for group in part for pin in group.pins] for role, part in parts.items()}
    skipped, replaced = (_pins_at(at, parts["keep"]) for at in (result.skipped, result.replaced))
    gone = set(map(id, (*skipped, *replaced)))
    holding = [pin for pin in (*pins["learn"], *pins["keep"]) if id(pin) not in gone]
    levels = [level for own in result.pins for level in own.confidence.tolist()]
    promised = [replace(p, confidence=c) for p, c in zip(holding, levels, strict=True) if c]
    proved = _pins_at([*result.proofs], [*parts["learn"], *parts["keep"]])
    for pin, proof in zip(proved, result.proofs.values(), strict=True):
        promised += [] if id(pin) in gone else [replace(pin, partition=proof.partition)]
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
    was, flipped = held._held if held else [], {*map(id, (*worse, *better))}
    now = [right != (id(pin) in flipped) for pin, right in zip(pins["holdout"], was, strict=True)]
    recall = recalls([pin.answer for pin in pins["holdout"]], was, now)
    return Solution(
        result, skipped, replaced, worse, better, unsure, promised, probabilities, recall
    )


def _variations(
    task: Task, learning: Sequence[Group], fixes: Sequence[PinRef]
) -> tuple[list[PinSet], list[PinSet]]:
    seen: list[Pin] = []
    unseen: list[Pin] = []
    most = task.chunk / 4  # Each brings six more inputs into memory.
    for pin in _pins_at(fixes[:: math.ceil(len(fixes) / most)], learning):
        for part, samples in zip((seen, unseen), task.variations(pin.sample), strict=True):
            part += [Pin(sample, pin.answer) for sample in samples]
    first, second = ([group.pin_set for group in groups(task, part)] for part in (seen, unseen))
    return first, second


def _pins_at(places: Sequence[tuple[int, int]], among: Sequence[Group]) -> list[Pin]:
    return [among[number].pins[row] for number, row in places]
