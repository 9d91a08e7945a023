"""``undo`` and ``unpin``: a new folder from an old one, with no solving."""

from argparse import Namespace
from pathlib import Path

from pintune._cli.console import note
from pintune._cli.formats.cells import counted
from pintune._cli.formats.foreign import explained
from pintune._cli.operations.model import Model
from pintune._cli.operations.publishing import Saved
from pintune._cli.report.findings import Findings
from pintune._cli.store.folder import read_ledger
from pintune._cli.store.ledger import Ledger, Round
from pintune._cli.store.staging import staged
from pintune._tune.patch import Patch


def undo(args: Namespace) -> Ledger:
    """Take back the last round: its weights, its labels and its pins."""
    folder, ledger = args.folder, read_ledger(args.folder)
    if not ledger.rounds or ledger.rounds[-1].command == "fit":
        raise ValueError(f"{folder} has no fix or unpin to undo")
    last = ledger.rounds[-1]
    with staged(args.out, [folder]) as draft:
        model = Model.open(folder, args, ledger)
        if last.patch:
            with explained(f"cannot undo round {len(ledger.rounds)} of {folder}"):
                Patch.load(last.patch).revert(model.task.module)
            model.task.take_back(ledger.options)
        if last.new_labels:
            model.task.drop_labels(len(last.new_labels))
        undone = f"round {len(ledger.rounds)} ({last.command}) was undone"
        Saved(model, ledger.before(), draft).report(Findings(notes=[undone], undone=True))
    return ledger.before()


def unpin(args: Namespace) -> tuple[int, int]:
    """Release the pins on the file's inputs, whatever their answers. Counts gone and left."""
    folder, file, ledger = args.folder, args.file, read_ledger(args.folder)
    with staged(args.out, [folder, file]) as draft:
        model = Model.open(folder, args, ledger)
        samples = model.task.samples(model.table(file))
        inputs = {sample.key for sample in samples}
        released = [pin for pin in ledger.pins if pin.sample.key in inputs]
        if not released:
            raise ValueError(f"no row of {file} is pinned in {folder}; inputs must match exactly")
        pinned = {pin.sample.key for pin in released}
        if others := [sample for sample in samples if sample.key not in pinned]:
            note(f"no pin for {counted(len(others), 'row')}, such as {others[0]}")
        step = Round("unpin", folder, {"unpin": Path(file).resolve().name})
        ledger = ledger.after(step, (), released)
        Saved(model, ledger, draft).report(Findings(released=released))
    return len(released), len(ledger.pins)


def strip(args: Namespace) -> tuple[int, int]:
    """The checkpoint alone, checked against the pins a last time. Counts as ``unpin``."""
    folder, ledger = args.folder, read_ledger(args.folder)
    with staged(args.out, [folder]) as draft:
        Saved(Model.open(folder, args, ledger), ledger, draft, bare=True)
    return len(ledger.pins), 0
