"""``diff``: two models on one file."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from pintune._checks import require_probability
from pintune._formats.cells import quoted
from pintune._formats.samples import Answer, Pin, Prediction, Sample
from pintune._formats.table import Source
from pintune._pins.base import PinRef
from pintune._report.difference import BETTER, OTHER, WORSE, Changed, Confident, Difference
from pintune._report.page import render_difference
from pintune._tasks.batches import predictions
from pintune._tune.holdout import SURE, Holdout, Limits
from pintune._workflow.call import Data, Folder, calling, history_at, named
from pintune._workflow.diff_result import diff_result
from pintune._workflow.measuring import field_scores
from pintune._workflow.model import Model
from pintune._workflow.results import DiffResult
from pintune._workflow.running import attempts
from pintune._workflow.serving import as_served, one_runtime

Judged = tuple[list[Prediction], list[bool]]
"""What a model says of each row, and whether that is known to be right."""


def diff(
    old: Folder,
    new: Folder,
    data: Data,
    *,
    report: Folder | None = None,
    history: Folder | None = None,
    serve: str | None = None,
    threshold: float | None = None,
    max_flips: int | str | None = None,
    max_drop: float | None = None,
    device: Any = "cpu",
    **options: Any,
) -> DiffResult:
    """List the rows that two models answer differently.

    Where the rows have answers, the result says which got worse and which better. Past a budget,
    the result is false and its status is ``over_budget``.

    Args:
        old: A folder, or a name on the Hugging Face Hub.
        new: Another model for the same task.
        data: Inputs, with or without their answers.
        report: A path at which to write a page of the changes, such as ``"diff.html"``.
        history: Where the new model's pins are, if not beside it.
        serve: The runtime in which both models answer. The default is PyTorch.
        threshold: Count the answers of at least this confidence, and the wrong ones among them.
            The default is the new folder's confidence, or 0.9.
        max_flips: How many rows may go from right to wrong, or a share such as ``"1%"``.
        max_drop: By how many points a score may fall.
        device: Where the models run.
        **options: The options for reading data, such as ``text_column``.
    """
    limits, runtime = Limits(max_flips, max_drop), one_runtime(serve)
    require_probability("threshold", threshold)
    page = None if report is None else Path(named(report, "report"))
    if page and page.suffix.lower() not in (".html", ".htm"):
        page /= "report.html"
    with calling(device, options) as call:
        source = call.source(data, "data")
        first = Model.open(named(old, "old"), call, data=source)
        second = Model.open(named(new, "new"), call, data=source, history=history_at(history))
        found = _compared(first, second, source, runtime, threshold, limits)
        if page:
            page.parent.mkdir(parents=True, exist_ok=True)
            page.write_text(render_difference(found), "utf-8", "backslashreplace")
        return diff_result(found, page, call.notes)


def _compared(
    old: Model,
    new: Model,
    source: Source,
    runtime: str | None,
    threshold: float | None,
    limits: Limits,
) -> Difference:
    """The answers in the data are read in the new model's terms."""
    if threshold and not new.task.probabilistic:
        raise ValueError(f"`threshold=` is for models that choose labels, and {new.name} does not")
    old.read_as(new.ledger)
    new.read_as(old.ledger)
    samples, wanted = zip(*new.rows(new.table(source)), strict=True)
    rows = [row for row, answer in enumerate(wanted) if answer is not None]
    if not rows and limits.on_holdout:
        raise ValueError(
            f"`max_flips=` and `max_drop=` count rows that go from right to wrong, and {source} "
            f"has no right answers; give those in a column {quoted(new.task.label_names[0])}"
        )
    old.task.read_with(new.task.options)
    before, was = _judged(old, old.task.samples(old.table(source)), wanted, runtime)
    after, now = _judged(new, samples, wanted, runtime)
    changes = []
    for row, sample in enumerate(samples):
        verdict = OTHER if was[row] == now[row] else WORSE if was[row] else BETTER
        if verdict != OTHER or before[row].text != after[row].text:
            changes.append(Changed(sample, wanted[row], before[row], after[row], verdict))
    changes.sort(key=lambda change: (WORSE, BETTER, OTHER).index(change.verdict))
    found = partial(Difference, old.name, new.name, runtime, samples, changes)
    if not rows:
        return found(None)
    shares = (sum(right) / len(rows) for right in (was, now))
    flips = ([PinRef(0, i) for i in rows if a[i] > b[i]] for a, b in ((was, now), (now, was)))
    held = Holdout(len(rows), *shares, *flips)  # type: ignore[arg-type]
    pins = [Pin(samples[row], wanted[row]) for row in rows]
    first, second = (
        field_scores(new.task, pins, [own[i] for i in rows]) for own in (before, after)
    )
    measures = {name: {"before": first[name], "after": second[name]} for name in first}
    titles = {own.name: own.title.replace("held-out ", "") for own in new.task.measures}
    excess = held.excess(limits)
    for own in new.task.measures:
        fall = own.sign * (first[own.name] - second[own.name])
        if limits.max_drop is not None and fall > limits.max_drop + 1e-9:
            excess = f"{titles[own.name]} got worse by {fall:.2f} points"
    threshold = threshold or new.ledger.confidence or SURE
    sure = _confident(threshold, rows, (before, was), (after, now))
    return found(held, measures, titles, excess, sure if new.task.probabilistic else None)


def _confident(threshold: float, rows: Sequence[int], *models: Judged) -> Confident:
    passed = [
        [right[row] for row in rows if (said[row].probability or 0) >= threshold]
        for said, right in models
    ]
    return Confident(threshold, [*map(len, passed)], [own.count(False) for own in passed])


def _judged(
    model: Model, samples: Sequence[Sample], wanted: Sequence[Answer | None], runtime: str | None
) -> Judged:
    task = as_served(model, runtime, samples)
    own = [answer and task.translate(answer) for answer in wanted]
    pins = {row: Pin(samples[row], answer) for row, answer in enumerate(own) if answer}
    others = [row for row in range(len(samples)) if row not in pins]
    said = dict(zip(pins, attempts(task, [*pins.values()]), strict=True))
    said.update(zip(others, predictions(task, [samples[row] for row in others]), strict=True))
    right = [row in pins and task.is_right(pins[row].answer, said[row]) for row in range(len(own))]
    return [said[row] for row in range(len(samples))], right
