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
from pintune._cli.formats.cells import counted
from pintune._cli.formats.pins import Pin
from pintune._cli.operations.comparing import compared, spreads
from pintune._cli.operations.measuring import Measured
from pintune._cli.operations.model import Model
from pintune._cli.operations.publishing import Saved
from pintune._cli.operations.refusal import RefusedError
from pintune._cli.operations.solving import Given, Solution, solve
from pintune._cli.operations.sources import read_fixes, read_judging, read_keep
from pintune._cli.report.findings import Findings
from pintune._cli.store.folder import patch_path
from pintune._cli.store.history import has_pins, own_ledger
from pintune._cli.store.ledger import Round
from pintune._cli.store.staging import staged, writing


def fix(args: Namespace) -> tuple[Round, Findings]:
    inputs = [args.model, args.history, args.reference, *args.learn, *args.keep, *args.holdout]
    with staged(args.out, [*filter(None, inputs)]) as draft:
        model = _opened(args)
        task, rounds, given = model.task, model.ledger.rounds, _read(model, args)
        given, notes = _unseen(given, [*given.learn, *model.ledger.pins, *given.keep])
        if not (args.keep or model.ledger.pins or any(map(has_pins, args.learn))):
            notes.append("only the fixes are pinned; name what must not change with --keep")
        if args.train and args.reach:
            notes.append(
                "--reach has no effect with --train, where --epochs decides how far it goes"
            )
        notes += task.review(given.learn)
        note(*notes)
        reference = None if args.reference is None else task.reference(args.reference)
        measured = Measured(task, given)

        solution = solve(model, given, reference)

        measures, worse = measured.again(model, solution.result.perplexity)
        remarks = [*filter(None, [solution.result.remark])]
        note(*remarks)
        notes += remarks
        step = replace(_round(model, given, solution), measures=measures)
        if not args.no_pins:
            with writing(args.out):
                path = patch_path(draft.history, len(rounds) + 1)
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
            titles=measured.titles,
            warning=solution.result.warning or worse,
            estimate=None if given.holdout else solution.result.estimate,
            survival=solution.result.variations,
            spreads=spreads(model, given, solution),
            promises=promises(ledger.pins),
            calls=saved.calls,
            served_holdout={
                name: scores(held, given.confidence, probabilistic=task.probabilistic)
                for name, held in solution.result.served_holdout.items()
            },
        )
        if not args.no_pins:
            saved.report(compared(findings, given, solution, task, saved.task))
        del saved  # Its weights are mapped from the draft.
    return ledger.rounds[-1], findings


def assist(args: Namespace) -> None:
    """The part of ``fix`` for every process but the first: its share of the sweeps, in silence."""
    with redirect_stderr(io.StringIO()), suppress(RefusedError):
        model = _opened(args)
        solve(model, _read(model, args))


def _opened(args: Namespace) -> Model:
    ledger = own_ledger(args.model, args.history, needed=True)
    return Model.open(args.model, args, ledger, args.learn[0], args.history)


def _files(args: Namespace) -> dict[str, str]:
    given = {"learn": args.learn, "keep": args.keep, "holdout": args.holdout}
    named = {role: [Path(name).resolve().name for name in own] for role, own in given.items()}
    return {role: ", ".join(names) for role, names in named.items() if names}


def _read(model: Model, args: Namespace) -> Given:
    model.serve = served(args, model.ledger.serve)
    if args.train and model.task.why_no_training:
        raise ValueError(model.task.why_no_training)
    if args.max_perplexity_rise is not None and not model.task.writes_text:
        raise ValueError("--max-perplexity-rise is for causal language models")
    reach = None if model.task.writes_text else args.reach
    for flag, value in {"--confidence": args.confidence, "--reach": reach}.items():
        if value and not model.task.probabilistic:
            raise ValueError(f"{flag} is for models that choose labels, and {model.name} does not")
    shapes = {key: p.shape for key, p in model.task.module.named_parameters()}
    learn, new_labels = read_fixes(model, args.learn, args.new_label)
    model.require_runtimes(model.serve)
    named = model.task.module.named_parameters()
    grown = [key for key, p in named if p.requires_grad and p.shape != shapes[key]]
    references = read_judging(model, args.holdout)
    keep = [pin for name in args.keep for pin in read_keep(model, name)]
    keep += model.task.companions(learn)
    holdout = model.task.respelt(references)
    confidence = model.ledger.confidence if args.confidence is None else args.confidence
    return Given(learn, keep, holdout, new_labels, grown, confidence or None, references)


def _unseen(given: Given, pins: Sequence[Pin]) -> tuple[Given, list[str]]:
    """A held-out row that is pinned would flatter the score, and hide a drop."""
    pinned = {pin.sample.key for pin in pins}
    holdout, references = (
        [pin for pin in rows if pin.sample.key not in pinned]
        for rows in (given.holdout, given.references)
    )
    if given.holdout and not holdout:
        return given, ["every held-out row is pinned, so its score says nothing of other inputs"]
    shared = len(given.holdout) - len(holdout)
    remarks = [f"left out {counted(shared, 'held-out row')} with a pinned input"] * bool(shared)
    return replace(given, holdout=holdout, references=references), remarks


def _round(model: Model, given: Given, solution: Solution) -> Round:
    args, held, sure = model.args, solution.result.holdout, model.task.probabilistic
    had = model.ledger.pins if any(map(has_pins, args.learn)) else ()
    # With a folder of the same descent.
    shared = {(pin.sample.key, str(pin.answer)) for pin in had}
    return Round(
        "fix --train" if args.train else "fix",
        args.model,
        _files(args),
        learned=sum((pin.sample.key, str(pin.answer)) not in shared for pin in given.learn),
        skipped=len(solution.skipped),
        new_labels=given.new_labels,
        holdout=scores(held, given.confidence, probabilistic=sure) if held else None,
        confidence=given.confidence,
        serve=model.serve,
    )
