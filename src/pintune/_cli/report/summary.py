"""What ``fix`` prints of a round: in words, and as JSON."""

from collections.abc import Iterator, Mapping
from typing import Any

from pintune._cli import figures
from pintune._cli.console import holding
from pintune._cli.formats.cells import counted
from pintune._cli.report.findings import Findings
from pintune._cli.store.ledger import Round
from pintune._cli.store.pin_lines import pin_record

ROLES = {"fixes": "fixes", "pins": "kept pins", "holdout": "held-out rows"}


def warning(text: str) -> str:
    return f"WARNING: {text}."


def lines(step: Round, found: Findings) -> Iterator[str]:
    if found.warning:
        yield warning(found.warning)
    learned = counted(step.learned, "fix")
    yield f"Learned {learned}. {holding(step.pins)} on the saved files{found.promises}."
    yield from figures.places(["torch", *step.serve], found.calls)
    if found.skipped:
        yield f"Skipped {counted(step.skipped, 'row')} of --keep that the model already got wrong."
    if found.replaced:
        yield f"Replaced {counted(len(found.replaced), 'pin')} that a fix contradicts."
    yield from figures.measured(step.measures, found.titles)
    if found.spreads:
        medians = (
            f"{ROLES[role]} {' -> '.join(map(figures.chance, spread.medians))}"
            for role, spread in found.spreads.items()
        )
        yield f"Median confidence{' in PyTorch' * bool(step.serve)}: {', '.join(medians)}."
    if found.survival:
        yield f"{found.survival} ({figures.shares(found.survival.interval)})."
    yield from _unpinned(step, found)


def _unpinned(step: Round, found: Findings) -> Iterator[str]:
    if held := step.holdout:
        yield f"{figures.held_out(held)}."
        worse = held["negative_flips"] / held["rows"]
        line = f"That is {worse:.1%} gone wrong ({figures.shares(held['flip_interval'])})"
        yield f"{line}{_unsure(held)}. Intervals are of 95%."
        for name, own in found.served_holdout.items():
            yield f"In {name}: {figures.held_out(own)}{_unsure(own)}."
        return
    if found.estimate:
        yield f"Estimate: {found.estimate}."
    yield "Inputs without a pin may have changed; measure that with --holdout."


def _unsure(held: Mapping[str, Any]) -> str:
    if "unsure" not in held:
        return ""
    threshold = figures.level(held["threshold"])
    return f"; {counted(held['unsure'], 'row')} fell below a confidence of {threshold}"


def record(step: Round, found: Findings) -> dict[str, Any]:
    medians = {
        role: dict(zip(("before", "after"), spread.medians, strict=True))
        for role, spread in found.spreads.items()
    }
    return {
        "warning": found.warning,
        "pins": step.pins,
        "broken": [],
        "learned": step.learned,
        "skipped": step.skipped,
        "holdout": step.holdout,
        "replaced": len(found.replaced),
        "new_labels": step.new_labels,
        "skipped_rows": [pin_record(pin) for pin in found.skipped],
        "confidence": step.confidence,
        "runtimes": ["torch", *step.serve],
        "calls": found.calls,
        "served_holdout": found.served_holdout or None,
        "median_confidence": medians or None,
        "variations": figures.survival_record(found.survival),
        "estimate": figures.estimate_record(found.estimate),
        **step.measure_keys,
    }
