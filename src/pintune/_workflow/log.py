"""``log`` and ``pins``: what a history holds. Neither loads the model."""

from collections.abc import Iterator
from typing import Any

from pintune._formats.cells import counted, listed
from pintune._formats.export import PIN_ID
from pintune._report.figures import held_out, level
from pintune._store.folder import round_record
from pintune._store.history import read_history
from pintune._store.ledger import Round
from pintune._tune.changes import percent
from pintune._workflow.call import Folder, history_at, named
from pintune._workflow.results import LogResult


def log(folder: Folder, *, history: Folder | None = None) -> LogResult:
    """List the rounds that made a folder.

    Args:
        folder: A folder that pintune wrote.
        history: Where its pins and rounds are, if not beside it.
    """
    given = named(folder, "folder"), history_at(history)
    ledger = read_history(*given, lambda path, *_: path.read_bytes().splitlines())
    steps = [*enumerate(ledger.rounds, 1)]
    rounds = [
        {"round": n, "perplexity": None, **round_record(s), "removed": len(s.removed)}
        for n, s in steps
    ]
    lines = [line for number, step in steps for line in _lines(number, step)]
    shown = (
        "round",
        "time",
        "command",
        "model",
        "learned",
        "skipped",
        "removed",
        "pins",
        "confidence",
    )
    return LogResult(
        status="listed",
        kind=ledger.kind,
        pins=len(ledger.pins),
        confidence=ledger.confidence,
        serve=ledger.serve,
        rounds=rounds,
        _lines=lines or ["No rounds: all have been undone."],
        _listed=len(lines),
        _rows=[{key: own[key] for key in shown} | _scores(own["holdout"]) for own in rounds],
    )


def pins(folder: Folder, *, history: Folder | None = None) -> list[dict[str, Any]]:
    """The inputs of a folder's pins, each with a ``pin_id``, to send to any server.

    Add each answer under the key ``prediction``, and pass the rows to ``verify``.

    Args:
        folder: A folder that pintune wrote.
        history: Where its pins are, if not beside it.
    """
    ledger = read_history(named(folder, "folder"), history_at(history))
    samples = {pin.sample.id: pin.sample for pin in ledger.pins}
    return [{PIN_ID: key, **sample.cells} for key, sample in samples.items()]


def _scores(holdout: Any) -> dict[str, Any]:
    keys = ("before", "after", "negative_flips", "positive_flips")
    return {f"holdout_{key}": holdout[key] for key in keys if key in (holdout or ())}


def _lines(number: int, step: Round) -> Iterator[str]:
    tally = {"learned": step.learned, "skipped": step.skipped, "removed": len(step.removed)}
    changes = [f"{what} {count:,}" for what, count in tally.items() if count]
    yield f"Round {number}  {step.time}  {step.command} {step.model}"
    if files := [f"{role}: {name}" for role, name in step.files.items() if name != role]:
        yield "  " + ", ".join(files)
    yield "  " + ", ".join([*changes, counted(step.pins, "pin")])
    if step.confidence:
        yield f"  confidence: at least {level(step.confidence)}"
    if step.serve:
        yield f"  also checked in: {listed(step.serve)}"
    if step.new_labels:
        yield f"  new labels: {listed(step.new_labels)}"
    if step.holdout:
        yield f"  {'in PyTorch: ' * bool(step.serve)}{held_out(step.holdout)}"
        if step.holdout.get("dropped"):
            yield "  WARNING: that drop is more than chance explains"
    if log := step.traffic:
        counts = f"{log['changed']:,} of {log['rows']:,} answers changed"
        yield f"  traffic: {counts}, which is at most {percent(log['bound'])}"
    for name, change in step.measures.items():
        yield f"  {name} {change['before']:.2f} -> {change['after']:.2f}"
