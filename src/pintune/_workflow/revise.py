"""``undo`` and ``unpin``: a new folder from an old one, with no solving."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from pintune._errors import explained
from pintune._formats.cells import counted
from pintune._formats.samples import Pin
from pintune._formats.table import Source
from pintune._huggingface.lora import shrunk
from pintune._notes import note
from pintune._report.figures import holding
from pintune._report.findings import Findings
from pintune._runtimes.names import NAMED
from pintune._store.history import model_of, own_ledger, read_history
from pintune._store.ledger import Ledger, Round
from pintune._store.staging import Draft, staged
from pintune._tune.patch import Patch
from pintune._workflow.adapting import MERGED, SHAPE
from pintune._workflow.call import Call, Data, Folder, calling, history_at, named
from pintune._workflow.model import Model
from pintune._workflow.publishing import SavedModel
from pintune._workflow.results import UndoResult, UnpinResult, rows_of


def undo(
    folder: Folder, *, out: Folder, history: Folder | None = None, device: Any = "cpu"
) -> UndoResult:
    """Write a folder as it was before its last round: its weights bit for bit, labels and pins.

    Args:
        folder: A folder that ``fix`` or ``unpin`` wrote.
        out: A new folder for the model. Its history goes to ``OUT.pintune``.
        history: Where the folder's pins and rounds are, if not beside it.
        device: Where the model runs, to check the pins.
    """
    name, home, target = named(folder, "folder"), history_at(history), Path(named(out, "out"))
    ledger = read_history(name, home)
    if not ledger.rounds or ledger.rounds[-1].command == "fit":
        raise ValueError(f"{name} has no fix or unpin to undo")
    last, number, earlier = ledger.rounds[-1], len(ledger.rounds), ledger.before()
    if last.patch and SHAPE in ledger.options and MERGED not in last.serve:
        raise ValueError(
            f"round {number} is in the base model of the adapter {name}; undo it there"
        )
    with calling(device) as call, _revised(call, name, ledger, target, home) as (model, draft):
        if last.patch:
            with explained(f"cannot undo round {number} of {name}"):
                Patch.load(last.patch).revert(model.task.module)
            model.task.take_back(ledger.options, len(last.new_labels))
        if (shape := earlier.options.get(SHAPE)) and shape != ledger.options.get(SHAPE):
            model.task.module = shrunk(model.task.module, shape)
        earlier = _with_earlier_files(model, earlier, last)
        undone = f"round {number} ({last.command}) was undone"
        SavedModel(model, earlier, draft).report(Findings(notes=[undone], undone=True))
    return UndoResult(
        status="undone",
        pins=len(earlier.pins),
        rounds=number - 1,
        out=target,
        notes=call.notes,
        _lines=[f"Undid round {number}. {holding(len(earlier.pins))}. Wrote {target}"],
        _rows=rows_of([pin for pin in ledger.pins if pin.round == number]),
    )


def _with_earlier_files(model: Model, earlier: Ledger, last: Round) -> Ledger:
    """A copy of a user's file can't be made anew, once a round has dropped it."""
    for name, memo in last.exports.items():
        if name in model.ledger.serve:
            model.runtimes([name])[0].take_back(memo)
    lost = [name for name in earlier.serve if NAMED[name].given and name not in model.ledger.serve]
    for name in lost:
        note(f"the round had dropped {NAMED[name].file}, so the folder has none")
    serve = [name for name in earlier.serve if name not in lost]
    return replace(earlier, options={**earlier.options, "serve": serve}) if lost else earlier


def unpin(
    folder: Folder,
    data: Data = None,
    *,
    out: Folder,
    all: bool = False,
    forget: bool = False,
    history: Folder | None = None,
    device: Any = "cpu",
    **options: Any,
) -> UnpinResult:
    """Write a folder without the pins on some inputs, or without any. The weights stay the same.

    Args:
        folder: A folder that pintune wrote.
        data: The inputs to release, whatever their answers. ``undo`` brings them back.
        out: A new folder for the model. Its history goes to ``OUT.pintune``.
        all: In place of ``data``, write the model alone, with no history.
        forget: Erase those inputs from the whole history, so that ``undo`` can't bring them back.
        history: Where the folder's pins and rounds are, if not beside it.
        device: Where the model runs, to check the pins.
        **options: The options for reading data, such as ``text_column``.
    """
    if bool(all) == (data is not None):
        raise ValueError("unpin needs either the inputs to release, or `all=True`")
    name, home, target = named(folder, "folder"), history_at(history), Path(named(out, "out"))
    ledger = (own_ledger(name, home, needed=True) if all and home else None) or read_history(
        name, home
    )
    with calling(device, options) as call:
        source = None if all else call.source(data, "data")
        with _revised(call, name, ledger, target, home, source) as (model, draft):
            if source is None:
                SavedModel(model, ledger, draft, bare=True)  # It checks the pins a last time.
                removed, left = ledger.pins, 0
            else:
                removed, left = _release(model, name, source, draft, forget=forget)
    verb = "Forgot" if forget else "Removed"
    return UnpinResult(
        status="unpinned",
        pins=left,
        removed=len(removed),
        out=target,
        notes=call.notes,
        _lines=[f"{verb} {counted(len(removed), 'pin')}. {holding(left)}. Wrote {target}"],
        _rows=rows_of(removed),
    )


def _release(
    model: Model, folder: str, source: Source, draft: Draft, *, forget: bool
) -> tuple[Sequence[Pin], int]:
    """The pins that are gone, and how many are left."""
    ledger, samples = model.ledger, model.task.samples(model.table(source, answers=False))
    inputs, known = (
        {sample.content for sample in samples},
        ledger.every_pin if forget else ledger.pins,
    )
    if not (
        released := [*{pin.key: pin for pin in known if pin.sample.content in inputs}.values()]
    ):
        raise ValueError(f"no row of {source} is pinned in {folder}; inputs must match exactly")
    pinned = {pin.sample.content for pin in released}
    if others := [sample for sample in samples if sample.content not in pinned]:
        note(f"no pin for {counted(len(others), 'row')}, such as {others[0]}")
    command = "unpin --forget" if forget else "unpin"
    step = Round(command, folder, {"unpin": Path(str(source)).resolve().name})
    if forget:
        ledger = ledger.forgetting(inputs).after(step, ())
        note(f"{folder} and the folders before it still have those rows in their histories")
    else:
        ledger = ledger.after(step, (), released)
    remark = f"this round {'forgot' if forget else 'released'} {counted(len(released), 'pin')}"
    SavedModel(model, ledger, draft).report(Findings(notes=[remark]))
    return released, len(ledger.pins)


@contextmanager
def _revised(
    call: Call, name: str, ledger: Ledger, out: Path, *inputs: Source | None
) -> Iterator[tuple[Model, Draft]]:
    with staged(out, [folder := model_of(name), *inputs]) as draft:
        yield Model.open(folder, call, ledger), draft
