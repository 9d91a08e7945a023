"""``diff``: two models on one file."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from pintune._checks import require_probability
from pintune._formats.cells import quoted
from pintune._formats.draw import Draw
from pintune._formats.samples import Answer, Pin, Prediction, Sample
from pintune._formats.sources import drawn
from pintune._formats.table import Table
from pintune._notes import note
from pintune._pins.base import PinRef
from pintune._report.difference import BETTER, OTHER, WORSE, Changed, Confident, Difference
from pintune._report.page import render_difference
from pintune._report.traffic import Logged, recalls
from pintune._tasks.batches import predictions
from pintune._tune.holdout import SURE, Holdout, Limits
from pintune._tune.traffic.division import Division, sample_size
from pintune._workflow.call import Data, Folder, calling, history_at, named
from pintune._workflow.diff_result import diff_result
from pintune._workflow.measuring import field_scores
from pintune._workflow.model import Model
from pintune._workflow.results import DiffResult
from pintune._workflow.review import REVIEW, may_replace, traffic_record, write_review
from pintune._workflow.running import attempts
from pintune._workflow.serving import as_served, one_runtime
from pintune._workflow.traffic import (
    answered_otherwise,
    drawn_source,
    guided_before,
    picked_before,
    picked_words,
    with_inputs,
)

GATED = 20_000  # Rows. A gate runs once, so it can afford a tighter bound than a search.
PEEKED = 10  # Rows in memory, which show what task the data is for.

Judged = tuple[list[Prediction], list[bool]]
"""What a model says of each row, and whether that is known to be right."""


def diff(
    old: Folder,
    new: Folder,
    data: Data,
    *,
    report: Folder | None = None,
    review: Folder | None = None,
    history: Folder | None = None,
    serve: str | None = None,
    threshold: float | None = None,
    max_flips: int | str | None = None,
    max_drop: float | None = None,
    max_changed: float | str | None = None,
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
        review: A path at which to write the changed rows, to label them for ``fix``. The default is
            ``review.csv`` beside the report.
        history: Where the new model's pins are, if not beside it.
        serve: The runtime in which both models answer. The default is PyTorch.
        threshold: Count the answers of at least this confidence, and the wrong ones among them.
            The default is the new folder's confidence, or 0.9.
        max_flips: How many rows may go from right to wrong, or a share such as ``"1%"``.
        max_drop: By how many points a score may fall.
        max_changed: A budget on the upper bound of the share that is answered differently, such as
            ``0.01`` or ``"1%"``. With this budget alone, a long file is sampled.
        device: Where the models run.
        **options: The options for reading data, such as ``text_column``.
    """
    limits, runtime = Limits(max_flips, max_drop, max_changed=max_changed), one_runtime(serve)
    require_probability("threshold", threshold)
    page = None if report is None else Path(named(report, "report"))
    if page and page.suffix.lower() not in (".html", ".htm"):
        page /= "report.html"
    with calling(device, options) as call:
        peek = drawn(data, "data", call.scratch, Draw(PEEKED))
        first = Model.open(named(old, "old"), call, data=peek)
        second = Model.open(named(new, "new"), call, data=peek, history=history_at(history))
        first.read_as(second.ledger)
        second.read_as(first.ledger)
        sheet, draw = _review_at(review, page, second), None
        if limits.changed and not limits.on_holdout:
            draw = max(GATED, sample_size(limits.changed, writes=False))
        found = _compared(first, second, data, draw, runtime, threshold, limits)
        record = traffic_record(second.task, found.traffic)
        for path in filter(None, [page, sheet]):
            path.parent.mkdir(parents=True, exist_ok=True)
        if page:
            page.write_text(render_difference(found), "utf-8", "backslashreplace")
        if sheet:
            write_review(sheet, record, call.scratch)
        return diff_result(found, record, page, sheet, call.notes)


def _review_at(given: Folder | None, page: Path | None, model: Model) -> Path | None:
    path = page and page.with_name(REVIEW) if given is None else Path(named(given, "review"))
    path = path / REVIEW if path and path.is_dir() else path
    if path is None or may_replace(path, model.task):
        return path
    if given is not None:
        raise ValueError(f"{path} exists, and is not an empty review; name another with `review=`")
    note(f"left {path} as it is, since it is not an empty review; name another with `review=`")
    return None


def _compared(
    old: Model,
    new: Model,
    data: Data,
    size: int | None,
    runtime: str | None,
    threshold: float | None,
    limits: Limits,
) -> Difference:
    """The answers in the data are read in the new model's terms. ``size`` is that of a sample."""
    if threshold and not new.task.probabilistic:
        raise ValueError(f"`threshold=` is for models that choose labels, and {new.name} does not")
    table, total = _table(new, data, size)
    samples, wanted = zip(*new.rows(table), strict=True)
    keys = [sample.key for sample in samples]
    picked = picked_before(new) & {*keys}
    division = Division.of(keys, limits.changed, seen=guided_before(new, samples) | picked)
    division = replace(division, taught=len(picked))
    if picked and limits.changed:
        note(picked_words(division))
    rows = [row for row, answer in enumerate(wanted) if answer is not None]
    if not rows and limits.on_holdout:
        raise ValueError(
            f"`max_flips=` and `max_drop=` count rows that go from right to wrong, and {table} "
            f"has no right answers; give those in a column {quoted(new.task.label_names[0])}"
        )
    old.task.read_with(new.task.options)
    before, was = _judged(old, old.task.samples(_table(old, data, size)[0]), wanted, runtime)
    after, now = _judged(new, samples, wanted, runtime)
    changes = []
    for row, sample in enumerate(samples):
        verdict = OTHER if was[row] == now[row] else WORSE if was[row] else BETTER
        if verdict != OTHER or before[row].text != after[row].text:
            changes.append(Changed(sample, wanted[row], before[row], after[row], verdict))
    changes.sort(key=lambda change: (WORSE, BETTER, OTHER).index(change.verdict))
    order = Draw(len(samples)).of(division.rows)
    traffic = division.counted(answered_otherwise(before, after, order))
    logged, over = Logged(traffic, samples, total), traffic.excess(limits.changed)
    found = partial(Difference, old.name, new.name, runtime, samples, changes, traffic=logged)
    if not rows:
        return found(None, excess=over)
    shares = (sum(right) / len(rows) for right in (was, now))
    flips = ([PinRef(0, i) for i in rows if a[i] > b[i]] for a, b in ((was, now), (now, was)))
    held = Holdout(len(rows), *shares, *flips)  # type: ignore[arg-type]
    pins = [Pin(samples[row], wanted[row]) for row in rows]
    first, second = (
        field_scores(new.task, pins, [own[i] for i in rows]) for own in (before, after)
    )
    measures = {name: {"before": first[name], "after": second[name]} for name in first}
    titles = {own.name: own.title.replace("held-out ", "") for own in new.task.measures}
    excess = held.excess(limits) or over
    for own in new.task.measures:
        fall = own.sign * (first[own.name] - second[own.name])
        if limits.max_drop is not None and fall > limits.max_drop + 1e-9:
            excess = f"{titles[own.name]} got worse by {fall:.2f} points"
    threshold = threshold or new.ledger.confidence or SURE
    sure = _confident(threshold, rows, (before, was), (after, now))
    recall = recalls([pin.answer for pin in pins], *([own[i] for i in rows] for own in (was, now)))
    return found(held, measures, titles, excess, sure if new.task.probabilistic else None, recall)


def _table(model: Model, data: Data, size: int | None) -> tuple[Table, int]:
    """In the order of the data, with the number of rows that it has in all."""
    if size is None:
        table = model.table(model.call.source(data, "data"))
        return table, len(table.rows)
    table = model.table(drawn_source(model, data, "data", draw := Draw(size)), draw=draw)
    table, _ = with_inputs(model, table)
    return replace(table, rows=sorted(table.rows, key=lambda row: row[0])), draw.total or 0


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
