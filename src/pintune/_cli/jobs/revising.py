"""``undo`` and ``unpin``: a new folder from an old one, with no solving."""

from pathlib import Path

from pintune._cli.formats.cells import counted
from pintune._cli.formats.foreign import explained
from pintune._cli.jobs.fixing import without_labels
from pintune._cli.jobs.publishing import Output
from pintune._cli.jobs.subject import Settings, Subject
from pintune._cli.report.content import Findings
from pintune._cli.store.folder import read_ledger
from pintune._cli.store.ledger import Ledger, Round
from pintune._cli.store.staging import staged
from pintune._tune.patch import Patch


def undo(folder: str, out: Path, settings: Settings) -> Ledger:
    """Take back the last round: its weights, its labels and its pins."""
    ledger = read_ledger(folder)
    if not ledger.rounds or ledger.rounds[-1].command == "fit":
        raise ValueError(f"{folder} has no fix or unpin to undo")
    last = ledger.rounds[-1]
    with staged(out, [folder]) as draft:
        subject = Subject.open(folder, settings, ledger)
        if last.patch:
            with explained(f"cannot undo round {len(ledger.rounds)} of {folder}"):
                Patch.load(last.patch).revert(subject.checkpoint.module)
        output = Output(out, draft)
        verdict = output.save(without_labels(subject, len(last.new_labels)), ledger.before())
        note = f"round {len(ledger.rounds)} ({last.command}) was undone"
        output.report(verdict, Findings(notes=[note], undone=True))
    return verdict.subject.ledger


def unpin(folder: str, file: str, out: Path, settings: Settings) -> Round:
    """Release the pins on the inputs in ``file``, whatever their answers."""
    ledger = read_ledger(folder)
    with staged(out, [folder, file]) as draft:
        subject = Subject.open(folder, settings, ledger)
        samples = subject.samples(subject.table(file))
        inputs = {sample.key for sample in samples}
        released = [pin for pin in ledger.pins if pin.sample.key in inputs]
        if not released:
            raise ValueError(f"no row of {file} is pinned in {folder}; inputs must match exactly")
        pinned = {pin.sample.key for pin in released}
        if others := [sample for sample in samples if sample.key not in pinned]:
            settings.tell(f"no pin for {counted(len(others), 'row')}, such as {others[0]}")
        step = Round("unpin", folder, {"unpin": Path(file).resolve().name})
        output, ledger = Output(out, draft), ledger.after(step, (), released)
        output.report(output.save(subject, ledger), Findings(released=released))
    return ledger.rounds[-1]


def strip(folder: str, out: Path, settings: Settings) -> int:
    """The checkpoint alone, checked against the pins a last time. Returns their number."""
    ledger = read_ledger(folder)
    with staged(out, [folder]) as draft:
        Output(out, draft, bare=True).save(Subject.open(folder, settings, ledger), ledger)
    return len(ledger.pins)
