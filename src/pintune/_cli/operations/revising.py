"""``undo`` and ``unpin``: a new folder from an old one, with no solving."""

from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pintune._cli.console import note
from pintune._cli.formats.cells import counted
from pintune._cli.formats.foreign import explained
from pintune._cli.operations.model import Model
from pintune._cli.operations.publishing import Saved
from pintune._cli.report.findings import Findings
from pintune._cli.store.history import model_of, own_ledger, read_history
from pintune._cli.store.ledger import Ledger, Round
from pintune._cli.store.staging import Draft, staged
from pintune._tune.patch import Patch


def undo(args: Namespace) -> Ledger:
    """Take back the last round: its weights, its labels and its pins."""
    ledger = read_history(args.folder, args.history)
    if not ledger.rounds or ledger.rounds[-1].command == "fit":
        raise ValueError(f"{args.folder} has no fix or unpin to undo")
    last = ledger.rounds[-1]
    with _revised(args, ledger) as (model, draft):
        if last.patch:
            with explained(f"cannot undo round {len(ledger.rounds)} of {args.folder}"):
                Patch.load(last.patch).revert(model.task.module)
            model.task.take_back(ledger.options)
        if last.new_labels:
            model.task.drop_labels(len(last.new_labels))
        undone = f"round {len(ledger.rounds)} ({last.command}) was undone"
        Saved(model, ledger.before(), draft).report(Findings(notes=[undone], undone=True))
    return ledger.before()


def unpin(args: Namespace) -> tuple[int, int]:
    """Release the pins on the file's inputs, whatever their answers. Counts gone and left."""
    folder, file, ledger = args.folder, args.file, read_history(args.folder, args.history)
    with _revised(args, ledger, file) as (model, draft):
        samples = model.task.samples(model.table(file, answers=False))
        inputs = {sample.content for sample in samples}
        known = ledger.every_pin if args.forget else ledger.pins
        if not (released := [pin for pin in known if pin.sample.content in inputs]):
            raise ValueError(f"no row of {file} is pinned in {folder}; inputs must match exactly")
        pinned = {pin.sample.content for pin in released}
        if others := [sample for sample in samples if sample.content not in pinned]:
            note(f"no pin for {counted(len(others), 'row')}, such as {others[0]}")
        command = "unpin --forget" if args.forget else "unpin"
        step = Round(command, folder, {"unpin": Path(file).resolve().name})
        if args.forget:
            ledger = ledger.forgetting(inputs).after(step, ())
            note(f"{folder} and the folders before it still have those rows in their histories")
        else:
            ledger = ledger.after(step, (), released)
        count = len({pin.key for pin in released})
        remark = f"this round {'forgot' if args.forget else 'released'} {counted(count, 'pin')}"
        Saved(model, ledger, draft).report(Findings(notes=[remark]))
    return count, len(ledger.pins)


def strip(args: Namespace) -> tuple[int, int]:
    """The checkpoint alone, checked against the pins a last time. Counts as ``unpin``."""
    ledger = own_ledger(args.folder, args.history, needed=True) if args.history else None
    ledger = ledger or read_history(args.folder, args.history)
    with _revised(args, ledger) as (model, draft):
        Saved(model, ledger, draft, bare=True)
    return len(ledger.pins), 0


@contextmanager
def _revised(args: Namespace, ledger: Ledger, *files: str) -> Iterator[tuple[Model, Draft]]:
    folder = model_of(args.folder)
    with staged(args.out, [*filter(None, [folder, args.history, *files])]) as draft:
        yield Model.open(folder, args, ledger), draft
