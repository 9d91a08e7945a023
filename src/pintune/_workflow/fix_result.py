"""What ``fix`` returns of a round."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from pintune._report import summary
from pintune._report.findings import Findings
from pintune._store.history import beside, report_of
from pintune._store.ledger import Round
from pintune._store.pin_lines import pin_record
from pintune._workflow.results import FixResult, TrafficRecord, row_of
from pintune._workflow.review import REVIEW


def fix_result(
    step: Round,
    found: Findings,
    traffic: TrafficRecord | None,
    out: Path,
    bare: bool,
    notes: Sequence[str],
    seconds: float,
) -> FixResult:
    medians = {
        role: dict(zip(("before", "after"), spread.medians, strict=True))
        for role, spread in found.spreads.items()
    }
    changes = {
        "fix": found.fixes,
        "worse": found.negative,
        "better": found.positive,
        "unsure": found.unsure,
    }
    rows = [
        row_of(
            pin.sample,
            verdict=verdict,
            wanted=str(pin.answer),
            old=old.text,
            new=new.text,
            old_score=old.probability,
            new_score=new.probability,
        )
        for verdict, own in changes.items()
        for pin, old, new in own
    ]
    tried, guess, report = (
        found.variations,
        found.estimate,
        "" if bare else f"; see {report_of(out)}",
    )
    review = (
        []
        if bare or not (traffic and traffic.changed)
        else [f"To see which changes are right, label {beside(out) / REVIEW} for `reviewed=`."]
    )
    return FixResult(
        status="solved",
        pins=step.pins,
        learned=step.learned,
        skipped=step.skipped,
        skipped_rows=[*map(pin_record, found.skipped)],
        replaced=len(found.replaced),
        new_labels=step.new_labels,
        holdout=step.holdout,
        served_holdout=found.served_holdout or None,
        recall=found.recall or None,
        traffic=traffic,
        reviewed=found.review and found.review.record,
        warning=found.warning,
        confidence=step.confidence,
        median_confidence=medians or None,
        variations=tried
        and {"unseen": tried.size, "right": tried.right, "interval": tried.interval},
        side_effects=found.side_effects and asdict(found.side_effects),
        estimate=guess
        and {
            "pins": guess.size,
            "flips": guess.flips,
            "share": guess.share,
            "interval": guess.interval,
        },
        runtimes=["torch", *step.serve],
        calls=found.calls,
        regions=found.records,
        out=out,
        history=None if bare else beside(out),
        seconds=seconds,
        measures=step.measures,
        notes=notes,
        _lines=[*summary.lines(step, found), *review, f"Wrote {out} in {seconds:.0f} s{report}"],
        _rows=rows,
    )
