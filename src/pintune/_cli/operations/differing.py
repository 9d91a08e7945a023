"""``diff``: two models on one file."""

from argparse import Namespace
from collections.abc import Sequence
from functools import partial

from pintune._cli.formats.cells import quoted
from pintune._cli.formats.pins import Answer, Pin, Prediction, Sample
from pintune._cli.operations.measuring import field_scores
from pintune._cli.operations.model import Model
from pintune._cli.operations.running import attempts, predictions
from pintune._cli.operations.serving import as_served
from pintune._cli.report.difference import BETTER, OTHER, WORSE, Changed, Confident, Difference
from pintune._cli.tasks.base import Task
from pintune._pins.base import PinRef
from pintune._tune.holdout import SURE, Holdout

Judged = tuple[list[Prediction], list[bool]]
"""What a model says of each row, and whether that is known to be right."""


def diff(args: Namespace) -> tuple[Difference, Task]:
    """The answers in the file are read in the new model's terms."""
    old = Model.open(args.old, args, file=args.file)
    new = Model.open(args.new, args, file=args.file, history=args.history)
    if args.threshold and not new.task.probabilistic:
        raise ValueError(f"--threshold is for models that choose labels, and {args.new} does not")
    old.read_as(new.ledger)
    new.read_as(old.ledger)
    samples, wanted = zip(*new.rows(new.table(args.file)), strict=True)
    rows = [row for row, answer in enumerate(wanted) if answer is not None]
    if not rows and (args.max_flips is not None or args.max_drop is not None):
        raise ValueError(
            f"--max-flips and --max-drop count rows that go from right to wrong, and {args.file} "
            f"has no right answers; give those in a column {quoted(new.task.label_names[0])}"
        )
    old.task.read_with(new.task.reading)
    before, was = _judged(old, old.task.samples(old.table(args.file)), wanted)
    after, now = _judged(new, samples, wanted)
    changes = []
    for row, sample in enumerate(samples):
        verdict = OTHER if was[row] == now[row] else WORSE if was[row] else BETTER
        if verdict != OTHER or before[row].text != after[row].text:
            changes.append(Changed(sample, wanted[row], before[row], after[row], verdict))
    changes.sort(key=lambda change: (WORSE, BETTER, OTHER).index(change.verdict))
    found = partial(Difference, args.old, args.new, args.serve, len(samples), changes)
    if not rows:
        return found(None), new.task
    shares = (sum(right) / len(rows) for right in (was, now))
    flips = ([PinRef(0, i) for i in rows if a[i] > b[i]] for a, b in ((was, now), (now, was)))
    held = Holdout(len(rows), *shares, *flips)  # type: ignore[arg-type]
    pins = [Pin(samples[row], wanted[row]) for row in rows]
    first, second = (
        field_scores(new.task, pins, [own[i] for i in rows]) for own in (before, after)
    )
    measures = {name: {"before": first[name], "after": second[name]} for name in first}
    titles = {own.name: own.title.replace("held-out ", "") for own in new.task.measures}
    excess = held.excess(args.max_flips, args.max_drop)
    for own in new.task.measures if args.max_drop is not None else ():
        if (fall := own.sign * (first[own.name] - second[own.name])) > args.max_drop + 1e-9:
            excess = f"{titles[own.name]} got worse by {fall:.2f} points"
    threshold = args.threshold or new.ledger.confidence or SURE
    sure = _confident(threshold, rows, (before, was), (after, now))
    return found(held, measures, titles, excess, sure if new.task.probabilistic else None), new.task


def _confident(threshold: float, rows: Sequence[int], *models: Judged) -> Confident:
    passed = [
        [right[row] for row in rows if (said[row].probability or 0) >= threshold]
        for said, right in models
    ]
    return Confident(threshold, [*map(len, passed)], [own.count(False) for own in passed])


def _judged(model: Model, samples: Sequence[Sample], wanted: Sequence[Answer | None]) -> Judged:
    task = as_served(model, model.args.serve, samples)
    own = [answer and task.translate(answer) for answer in wanted]
    pins = {row: Pin(samples[row], answer) for row, answer in enumerate(own) if answer}
    others = [row for row in range(len(samples)) if row not in pins]
    said = dict(zip(pins, attempts(task, [*pins.values()]), strict=True))
    said.update(zip(others, predictions(task, [samples[row] for row in others]), strict=True))
    right = [row in pins and task.is_right(pins[row].answer, said[row]) for row in range(len(own))]
    return [said[row] for row in range(len(samples))], right
