"""Fill an output folder, and let it pass only if every pin holds on what its files contain."""

from dataclasses import replace
from pathlib import Path

from pintune._formats.cells import listed
from pintune._notes import note
from pintune._report.findings import Findings
from pintune._report.page import render
from pintune._store.extras import carry_over
from pintune._store.folder import REPORT, write_ledger
from pintune._store.history import read_history
from pintune._store.ledger import Ledger
from pintune._store.model_note import exports_in, write_note
from pintune._store.staging import Draft, writing
from pintune._tune.patch import differences
from pintune._workflow.call import Call
from pintune._workflow.checking import Checked, stored_in
from pintune._workflow.model import Model
from pintune._workflow.refusal import refused


class SavedModel:
    """A model written to ``draft``, and loaded from there again with none of the caller's options.

    A ``bare`` one has no history.
    """

    def __init__(self, model: Model, ledger: Ledger, draft: Draft, *, bare: bool = False) -> None:
        self.out, self.draft, folder = draft.out, draft, draft.model
        _write(model, ledger, draft, bare=bare)
        stored = ledger if bare else read_history(str(folder), str(draft.history))
        saved = Model.open(str(folder), Call(model.call.scratch, model.call.device), stored)
        self.task, self.ledger = saved.task, saved.ledger
        places = [None, *(stored_in(folder, name, self.ledger.serve) for name in self.ledger.serve)]
        checked = Checked(self.task, self.ledger.pins, places, exported=bool(exports_in(folder)))
        self.margins, self.notes, self.calls = checked.margins, checked.cautions, checked.calls
        if broken := checked.broken():
            why = "these pins do not hold on the saved files:"
            advice = f"Verify {model.name}, to check the model that it started from."
            pins, lines = [own.pin for own in broken], [own.words(self.task) for own in broken]
            raise refused("broken", why, advice, len(ledger.pins), pins, lines=lines)
        if lost := differences(model.task.module, saved.task.module):
            raise ValueError(
                f"{model.name} doesn't load again as it was saved: {listed(lost, 3)} would differ. "
                "Nothing was written"
            )
        note(*self.notes)

    def report(self, findings: Findings) -> None:
        findings = replace(findings, notes=[*findings.notes, *self.notes], calls=self.calls)
        page = render(self.out.resolve().name, self.task, self.ledger, self.margins, findings)
        with writing(self.out):
            (self.draft.history / REPORT).write_text(page, "utf-8", "backslashreplace")


def _write(model: Model, ledger: Ledger, draft: Draft, *, bare: bool) -> None:
    out, folder = draft.out, draft.model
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
