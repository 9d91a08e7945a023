"""A round of ``fix`` in a few sentences."""

from collections.abc import Iterator, Mapping
from typing import Any

from pintune._formats.cells import counted
from pintune._report import figures
from pintune._report.findings import Findings
from pintune._report.regions import proved
from pintune._report.traffic import recall_lines
from pintune._store.ledger import Round

ROLES = {"fixes": "fixes", "pins": "kept pins", "holdout": "held-out rows"}


def lines(step: Round, found: Findings) -> Iterator[str]:
    if found.warning:
        yield f"WARNING: {found.warning}."
    counts = {"fix": step.learned, "reviewed row": found.reviewed}
    learned = " and ".join(counted(n, what) for what, n in counts.items() if n) or "0 fixes"
    yield f"Learned {learned}. {figures.holding(step.pins)} on the saved files{found.promises}."
    yield from proved([proof for _, proof in found.proofs])
    if found.traffic:
        yield from found.traffic.lines()
    elif not step.holdout:
        yield "The effect on other inputs is unmeasured: pass a log as `traffic=`, or `holdout=`."
    if found.review:
        yield str(found.review)
    yield from figures.places(["torch", *step.serve], found.calls)
    if found.skipped:
        yield f"Skipped {counted(step.skipped, 'row')} of `keep=` that the model already got wrong."
    if found.replaced:
        yield f"Replaced {counted(len(found.replaced), 'pin')} that a fix contradicts."
    yield from figures.measured(step.measures, found.titles)
    if found.spreads:
        medians = (
            f"{ROLES[role]} {' -> '.join(map(figures.chance, spread.medians))}"
            for role, spread in found.spreads.items()
        )
        yield f"Median confidence{' in PyTorch' * bool(step.serve)}: {', '.join(medians)}."
    if found.variations:
        yield f"{found.variations} ({figures.shares(found.variations.interval)})."
    if found.side_effects:
        yield f"{found.side_effects}."
    yield from _unpinned(step, found)


def _unpinned(step: Round, found: Findings) -> Iterator[str]:
    if held := step.holdout:
        yield f"{figures.held_out(held)}."
        worse = held["negative_flips"] / held["rows"]
        line = f"That is {worse:.1%} gone wrong ({figures.shares(held['flip_interval'])})"
        yield f"{line}{_unsure(held)}. Intervals are of 95%."
        for name, own in found.served_holdout.items():
            yield f"In {name}: {figures.held_out(own)}{_unsure(own)}."
        yield from recall_lines(found.recall)


def _unsure(held: Mapping[str, Any]) -> str:
    if "unsure" not in held:
        return ""
    threshold = figures.level(held["threshold"])
    return f"; {counted(held['unsure'], 'row')} fell below a confidence of {threshold}"
