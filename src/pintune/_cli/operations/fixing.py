"""``fix``: one round of learning under the pins."""

import io
from argparse import Namespace
from collections.abc import Sequence
from contextlib import redirect_stderr, suppress
from dataclasses import replace
from pathlib import Path

from pintune._cli.console import note
from pintune._cli.formats.cells import counted
from pintune._cli.formats.pins import Pin, Prediction
from pintune._cli.operations.model import Model
from pintune._cli.operations.publishing import Saved
from pintune._cli.operations.refusal import RefusedError
from pintune._cli.operations.running import predictions
from pintune._cli.operations.solving import Given, Solution, solve
from pintune._cli.operations.sources import read_fixes, read_keep
from pintune._cli.report.page import MOST_FIXES, MOST_ROWS, Change, Findings
from pintune._cli.store.folder import has_ledger, patch_path
from pintune._cli.store.ledger import Round
from pintune._cli.store.staging import staged, writing
from pintune._cli.tasks.base import Task


def fix(args: Namespace) -> tuple[Round, Findings]:
    with staged(args.out, [args.model, *_files(args).values()]) as draft:
        model = Model.open(args.model, args)
        task, rounds, given = model.task, model.ledger.rounds, _read(model, args)
        notes = _overlap(given.holdout, [*given.learn, *model.ledger.pins, *given.keep])
        if not (given.keep or model.ledger.pins or has_ledger(args.learn)):
            notes.append("only the fixes are pinned; name what must not change with --keep")
        notes += task.review(given.learn)
        note(*notes)
        measure = task.measurement(given.learn, args.reference)
        before = measure.take() if measure else 0.0

        solution = solve(model, given, measure and measure.reference)

        step = _round(args, given, solution)
        if measure:
            name = measure.name
            step = replace(step, measures={name: {"before": before, "after": measure.take()}})
            warnings = measure.warn(
                [r.measures[name] for r in (*rounds, step) if name in r.measures]
            )
            note(*warnings)
            notes += warnings
        if not args.no_pins:
            with writing(args.out):
                path = patch_path(draft, len(rounds) + 1)
                solution.patch.save(path)
            step = replace(step, patch=path)
        dropped = set(map(id, (*solution.skipped, *solution.replaced)))
        kept = [pin for pin in given.keep if id(pin) not in dropped]
        ledger = model.ledger_after(step, given.learn, kept, solution.replaced)
        saved = Saved(model, ledger, draft, bare=args.no_pins)
        findings = Findings(
            skipped=solution.skipped,
            replaced=solution.replaced,
            steps=solution.result.history,
            seconds=solution.result.seconds,
            notes=notes,
            titles={measure.name: measure.title} if measure else {},
        )
        if not args.no_pins:
            saved.report(_compared(findings, given, solution, task, saved.task))
    return ledger.rounds[-1], findings


def assist(args: Namespace) -> None:
    """The part of ``fix`` for every process but the first: its share of the sweeps, in silence."""
    with redirect_stderr(io.StringIO()), suppress(RefusedError):
        model = Model.open(args.model, args)
        solve(model, _read(model, args))


def _files(args: Namespace) -> dict[str, str]:
    given = {"learn": args.learn, "keep": args.keep, "holdout": args.holdout}
    return {role: name for role, name in given.items() if name is not None}


def _read(model: Model, args: Namespace) -> Given:
    if args.train and model.task.why_no_training:
        raise ValueError(model.task.why_no_training)
    shapes = {key: p.shape for key, p in model.task.module.named_parameters()}
    learn, new_labels = read_fixes(model, args.learn, args.new_label)
    named, holdout = model.task.module.named_parameters(), []
    grown = [key for key, p in named if p.requires_grad and p.shape != shapes[key]]
    if args.holdout is not None:
        holdout = model.stated_pins(model.table(args.holdout, labelled=True, main=False))
    keep = [] if args.keep is None else read_keep(model, args.keep)
    return Given(learn, keep, holdout, new_labels, grown)


def _overlap(holdout: Sequence[Pin], pins: Sequence[Pin]) -> list[str]:
    pinned = {pin.sample.key for pin in pins}
    shared = sum(pin.sample.key in pinned for pin in holdout)
    remark = f"the held-out file shares {counted(shared, 'input')} with the pins"
    return [f"{remark}, which flatters its score"] if shared else []


def _round(args: Namespace, given: Given, solution: Solution) -> Round:
    scores = None
    if held := solution.result.holdout:
        keys = ("before", "after", "negative_flips", "positive_flips")
        scores = {"rows": len(given.holdout)} | {key: getattr(held, key) for key in keys}
    return Round(
        "fix --train" if args.train else "fix",
        args.model,
        {role: Path(name).resolve().name for role, name in _files(args).items()},
        learned=len(given.learn),
        skipped=len(solution.skipped),
        new_labels=given.new_labels,
        holdout=scores,
    )


def _compared(found: Findings, given: Given, solution: Solution, old: Task, new: Task) -> Findings:
    """Compare the saved model with the one in memory, which this takes back to how it was."""
    solution.patch.revert(old.module)
    if given.new_labels:
        old.drop_labels(len(given.new_labels))

    def said(task: Task, pins: Sequence[Pin]) -> dict[int, Prediction]:
        return dict(zip(map(id, pins), predictions(task, [p.sample for p in pins]), strict=True))

    negative, positive = solution.negative[:MOST_ROWS], solution.positive[:MOST_ROWS]
    before = said(old, [*given.learn, *negative, *positive])
    right = {id(pin): pin.answer.is_met_by(before[id(pin)]) for pin in given.learn}
    fixes = sorted(given.learn, key=lambda pin: right[id(pin)])[:MOST_FIXES]
    after = {id(pin): Prediction(pin.answer, str(pin.answer)) for pin in fixes}
    after |= said(new, [*(pin for pin in fixes if not pin.answer.exact), *negative, *positive])

    def changes(pins: Sequence[Pin]) -> list[Change]:
        return [(pin, before[id(pin)], after[id(pin)]) for pin in pins]

    found = replace(found, fixes=changes(fixes), wrong=len(right) - sum(right.values()))
    return replace(found, negative=changes(negative), positive=changes(positive))
