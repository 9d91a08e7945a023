"""``fix``: one round of learning under the pins."""

import io
from argparse import Namespace
from collections.abc import Sequence
from contextlib import redirect_stderr, suppress
from dataclasses import replace
from pathlib import Path

from pintune._cli.console import note
from pintune._cli.figures import promises, scores
from pintune._cli.flags import served
from pintune._cli.formats.cells import counted, listed
from pintune._cli.formats.pins import Pin
from pintune._cli.operations.comparing import compared, spreads
from pintune._cli.operations.model import Model
from pintune._cli.operations.publishing import Saved
from pintune._cli.operations.refusal import RefusedError
from pintune._cli.operations.solving import Given, Solution, solve
from pintune._cli.operations.sources import read_fixes, read_keep
from pintune._cli.report.findings import Findings
from pintune._cli.store.folder import has_ledger, patch_path
from pintune._cli.store.ledger import Round
from pintune._cli.store.staging import staged, writing


def fix(args: Namespace) -> tuple[Round, Findings]:
    with staged(args.out, [args.model, *_files(args).values()]) as draft:
        model = Model.open(args.model, args)
        task, rounds, given = model.task, model.ledger.rounds, _read(model, args)
        notes = _overlap(given.holdout, [*given.learn, *model.ledger.pins, *given.keep])
        if not (given.keep or model.ledger.pins or has_ledger(args.learn)):
            notes.append("only the fixes are pinned; name what must not change with --keep")
        if args.train and args.reach:
            notes.append(
                "--reach has no effect with --train, where --epochs decides how far it goes"
            )
        notes += task.review(given.learn)
        note(*notes)
        measure = task.measurement(given.learn, args.reference)
        before = measure.take() if measure else 0.0

        solution = solve(model, given, measure and measure.reference)

        step = _round(model, given, solution)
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
        ledger = model.ledger_after(
            step, given.learn, [*kept, *solution.promised], solution.replaced
        )
        saved = Saved(model, ledger, draft, bare=args.no_pins)
        findings = Findings(
            skipped=solution.skipped,
            replaced=solution.replaced,
            steps=solution.result.history,
            seconds=solution.result.seconds,
            notes=notes,
            titles={measure.name: measure.title} if measure else {},
            warning=solution.result.warning,
            estimate=None if given.holdout else solution.result.estimate,
            survival=solution.result.variations,
            spreads=spreads(model, given, solution),
            promises=promises(ledger.pins),
            served_holdout={
                name: scores(held, given.confidence, probabilistic=task.probabilistic)
                for name, held in solution.result.served_holdout.items()
            },
        )
        if not args.no_pins:
            saved.report(compared(findings, given, solution, task, saved.task))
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
    model.serve = served(args, model.ledger.serve)
    if args.train and model.task.why_no_training:
        raise ValueError(model.task.why_no_training)
    for flag, value in {"--confidence": args.confidence, "--reach": args.reach}.items():
        if value and not model.task.probabilistic:
            raise ValueError(f"{flag} is for models that choose labels, and {model.name} does not")
    shapes = {key: p.shape for key, p in model.task.module.named_parameters()}
    learn, new_labels = read_fixes(model, args.learn, args.new_label)
    if unfit := [name for name in model.serve if name not in model.task.runtimes]:
        others = listed(model.task.runtimes)
        raise ValueError(f"--serve {unfit[0]} is not for this kind of model, which has {others}")
    named, holdout = model.task.module.named_parameters(), []
    grown = [key for key, p in named if p.requires_grad and p.shape != shapes[key]]
    if args.holdout is not None:
        holdout = model.stated_pins(model.table(args.holdout, labelled=True, main=False))
    keep = [] if args.keep is None else read_keep(model, args.keep)
    confidence = model.ledger.confidence if args.confidence is None else args.confidence
    return Given(learn, keep, holdout, new_labels, grown, confidence or None)


def _overlap(holdout: Sequence[Pin], pins: Sequence[Pin]) -> list[str]:
    pinned = {pin.sample.key for pin in pins}
    shared = sum(pin.sample.key in pinned for pin in holdout)
    remark = f"the held-out file shares {counted(shared, 'input')} with the pins"
    return [f"{remark}, which flatters its score"] if shared else []


def _round(model: Model, given: Given, solution: Solution) -> Round:
    args, held, sure = model.args, solution.result.holdout, model.task.probabilistic
    return Round(
        "fix --train" if args.train else "fix",
        args.model,
        {role: Path(name).resolve().name for role, name in _files(args).items()},
        learned=len(given.learn),
        skipped=len(solution.skipped),
        new_labels=given.new_labels,
        holdout=scores(held, given.confidence, probabilistic=sure) if held else None,
        confidence=given.confidence,
        serve=model.serve,
    )
