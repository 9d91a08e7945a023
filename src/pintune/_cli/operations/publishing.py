"""Fill an output folder, and let it pass only if every pin holds on what its files contain."""

from argparse import Namespace
from dataclasses import replace
from pathlib import Path

from pintune._cli.console import note
from pintune._cli.formats.cells import listed
from pintune._cli.operations.checking import Checked, stored_in
from pintune._cli.operations.model import Model
from pintune._cli.operations.refusal import RefusedError
from pintune._cli.report.findings import Findings
from pintune._cli.report.page import render
from pintune._cli.store.extras import carry_over
from pintune._cli.store.folder import REPORT, write_ledger
from pintune._cli.store.history import read_history
from pintune._cli.store.ledger import Ledger
from pintune._cli.store.model_note import write_note
from pintune._cli.store.staging import Draft, writing
from pintune._runtimes.onnx import OnnxFile
from pintune._tune.patch import differences


class Saved:
    """A model written to ``draft``, and loaded from there again with none of the command's flags.

    A ``bare`` one has no history.
    """

    def __init__(self, model: Model, ledger: Ledger, draft: Draft, *, bare: bool = False) -> None:
        self.out, self.draft, folder = model.args.out, draft, draft.model
        _write(model, ledger, draft, bare=bare)
        stored = ledger if bare else read_history(str(folder), str(draft.history))
        saved = Model.open(str(folder), Namespace(device=model.args.device), stored)
        self.task, self.ledger = saved.task, saved.ledger
        places = [None, *(stored_in(folder, name, self.ledger.serve) for name in self.ledger.serve)]
        checked = Checked(self.task, self.ledger.pins, places)
        self.margins, self.notes, self.calls = checked.margins, checked.cautions, checked.calls
        if broken := checked.broken():
            why = "these pins do not hold on the saved files:"
            advice = f"To check the model that it started from, run: pintune verify {model.name}"
            pins, lines = [own.pin for own in broken], [own.words(self.task) for own in broken]
            raise RefusedError("broken", why, pins, advice, len(ledger.pins), lines=lines)
        if lost := differences(model.task.module, saved.task.module):
            raise ValueError(
                f"{model.name} doesn't load again as it was saved: {listed(lost, 3)} would differ. "
                "Nothing was written"
            )
        if any(isinstance(place, OnnxFile) for place in places):
            self.notes += self.task.exported
        note(*self.notes)

    def report(self, findings: Findings) -> None:
        findings = replace(findings, notes=[*findings.notes, *self.notes], calls=self.calls)
        page = render(self.out.resolve().name, self.task, self.ledger, self.margins, findings)
        with writing(self.out):
            (self.draft.history / REPORT).write_text(page, "utf-8", "backslashreplace")


def _write(model: Model, ledger: Ledger, draft: Draft, *, bare: bool) -> None:
    out, folder = model.args.out, draft.model
    with writing(out):
        model.task.save(folder)
        if model.on_disk:
            given = {pin.sample.source for pin in ledger.every_pin}
            given |= {Path(name).name for name in draft.inputs}
            texts = [text for pin in ledger.every_pin for text in pin.sample.texts]
            carry_over(model.name, folder, given, texts)
    for runtime in model.runtimes(ledger.serve):
        if runtime.file and ledger.pins:
            if runtime.model is None:  # An export needs an input.
                Checked(model.task, ledger.pins[:1], [runtime])
            with writing(out):
                runtime.model.save(folder / runtime.file)
        runtime.prepare(model.task.module)  # That frees its copy of the model.
    if not bare:
        with writing(out):
            write_note(ledger, write_ledger(ledger, draft.history), folder)
