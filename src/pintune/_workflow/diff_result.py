"""What ``diff`` returns."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pintune._formats.cells import counted, printable
from pintune._report import figures
from pintune._report.difference import Changed, Confident, Difference
from pintune._report.traffic import recall_lines
from pintune._tune.changes import percent
from pintune._workflow.results import DiffResult, TrafficRecord, columns_of, row_of

LISTED = 50


def diff_result(
    found: Difference,
    traffic: TrafficRecord,
    report: Path | None,
    review: Path | None,
    notes: Sequence[str],
) -> DiffResult:
    listed = [
        f"{own.verdict}: {own.sample}: {printable(own.old.text)} -> {printable(own.new.text)}"
        for own in found.changes[:LISTED]
    ]
    if more := len(found.changes[LISTED:]):
        listed.append(f"and {more:,} more, which the JSON and the DataFrame have")
    return DiffResult(
        ok=not found.excess,
        status="over_budget" if found.excess else "compared",
        rows=found.rows,
        changed=len(found.changes),
        changes=[
            {"row": c.sample.row, "inputs": c.sample.cells, **_said(c)} for c in found.changes
        ],
        labelled=found.labelled and figures.scores(found.labelled, None, probabilistic=False),
        confident=found.confident and _confident(found.confident),
        recall=found.recall or None,
        traffic=traffic,
        review=review,
        runtime=found.runtime or "torch",
        report=report,
        measures=found.measures,
        notes=notes,
        _lines=[*listed, *_lines(found, report, review)],
        _listed=len(listed),
        _columns=columns_of(found.samples, "verdict", "wanted", "old", "new"),
        _rows=[row_of(own.sample, **_said(own)) for own in found.changes],
    )


def _lines(found: Difference, report: Path | None, review: Path | None) -> list[str]:
    rows, where = counted(found.rows, "row"), f" in {found.runtime}" if found.runtime else ""
    lines = [f"{len(found.changes):,} of {rows} answered differently{where}."]
    log = found.traffic
    lines += [f"They are a sample of {log.total:,}."] * (log.total > found.rows)
    lines += log.direction
    lines.append(
        f"With 95% confidence, at most {percent(log.traffic.bound)} of such inputs change."
    )
    if found.labelled:
        scores = figures.scores(found.labelled, None, probabilistic=False)
        lines.append(f"{figures.held_out(scores, 'labelled row')}.")
    lines += recall_lines(found.recall)
    if sure := found.confident:
        lines.append(
            f"At a confidence of {figures.level(sure.threshold)} or more: "
            "{:,} -> {:,} of those are answered, {:,} -> {:,} wrongly.".format(
                *sure.answered, *sure.wrong
            )
        )
    lines += figures.measured(found.measures, found.titles)
    lines += [f"Over the budget: {found.excess}."] if found.excess else []
    lines += [f"To see which changes are right, label {review}"] if review else []
    return [*lines, f"See {report}" if report else "For a page of them, add `report='diff.html'`."]


def _confident(sure: Confident) -> dict[str, Any]:
    counts = {"answered": sure.answered, "wrong": sure.wrong}
    pairs = {name: {"before": old, "after": new} for name, (old, new) in counts.items()}
    return {"threshold": sure.threshold, **pairs}


def _said(own: Changed) -> dict[str, Any]:
    wanted = own.wanted and str(own.wanted)
    return {"verdict": own.verdict, "wanted": wanted, "old": own.old.text, "new": own.new.text}
