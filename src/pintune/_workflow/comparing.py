"""What a round changed, row by row. The model is run only where the solver's figures can't tell."""

from collections.abc import Sequence
from dataclasses import replace

from pintune._formats.samples import Pin, Prediction
from pintune._model.reuse import end_reuse
from pintune._report.findings import Change, Findings, Spread
from pintune._tasks.base import Task
from pintune._workflow.fix_data import FixData
from pintune._workflow.model import Model
from pintune._workflow.running import attempts
from pintune._workflow.solving import Solution

BEFORE, AFTER = 0, 1


def spreads(model: Model, given: FixData, solution: Solution) -> dict[str, Spread]:
    kept, known, found = [*model.ledger.pins, *given.keep], solution.probabilities, {}
    for role, pins in {"fixes": given.learn, "pins": kept, "holdout": given.holdout}.items():
        if pairs := [known[id(pin)] for pin in pins if id(pin) in known]:
            found[role] = Spread(*zip(*pairs, strict=True))
    return found


def compared(
    found: Findings,
    given: FixData,
    solution: Solution,
    old: Task,
    new: Task,
    confidence: float | None,
) -> Findings:
    """Compare the saved model with the one in memory, which this takes back to how it was."""
    solution.patch.revert(old.module)
    if given.new_labels:
        end_reuse(old.module)
        old.take_back({}, len(given.new_labels))
    known = solution.probabilities

    def said(task: Task, pins: Sequence[Pin], when: int) -> dict[int, Prediction]:
        # The solver's "before" is of a model that has its new labels already.
        usable = [
            p for p in pins if id(p) in known and p.answer.exact and (when or not given.new_labels)
        ]
        chances = ((pin, known[id(pin)][when]) for pin in usable)
        implied = {id(p): Prediction(p.answer, str(p.answer), c) for p, c in chances if c > 0.5}
        others = [pin for pin in pins if id(pin) not in implied]
        return implied | dict(zip(map(id, others), attempts(task, others), strict=True))

    flipped = set(map(id, solution.negative))
    unsure = [pin for pin in solution.unsure if id(pin) not in flipped]
    unsure.sort(key=lambda pin: known[id(pin)][AFTER])
    lists = solution.negative, solution.positive, unsure
    shown = [pin for rows in lists for pin in rows]
    before = said(old, [*given.learn, *given.reviewed, *shown], BEFORE)
    held = {id(pin): _holds(pin, before[id(pin)], confidence) for pin in given.learn}
    held |= {id(pin): _holds(pin, before[id(pin)], None) for pin in given.reviewed}
    fixes = sorted(given.learn, key=lambda pin: held[id(pin)])
    after = {
        id(pin): Prediction(pin.answer, str(pin.answer), known.get(id(pin), (None, None))[AFTER])
        for pin in fixes
    }
    after |= said(new, [*(pin for pin in fixes if not pin.answer.exact), *shown], AFTER)

    def changes(pins: Sequence[Pin]) -> list[Change]:
        return [(pin, before[id(pin)], after[id(pin)]) for pin in pins]

    negative, positive, fallen = map(changes, lists)
    found = replace(found, fixes=changes(fixes), wrong=len(held) - sum(held.values()))
    return replace(found, negative=negative, positive=positive, unsure=fallen)


def _holds(pin: Pin, said: Prediction, confidence: float | None) -> bool:
    needed = max(pin.confidence, confidence or 0)
    return pin.answer.is_met_by(said) and (said.probability is None or said.probability >= needed)
