"""Fill an output folder, and let it pass only if every pin holds on what its files contain."""

from dataclasses import replace
from pathlib import Path

from pintune._cli.console import note
from pintune._cli.operations.checking import Checked, stored_in
from pintune._cli.operations.model import Model
from pintune._cli.operations.refusal import RefusedError
from pintune._cli.report.findings import Findings
from pintune._cli.report.page import render
from pintune._cli.store.folder import write_ledger
from pintune._cli.store.ledger import Ledger
from pintune._cli.store.staging import writing
from pintune._runtimes.onnx import OnnxFile


class Saved:
    """A model written to ``draft``, and loaded from there again.

    A ``bare`` folder has no ledger, which holds the user's data.
    """

    def __init__(self, model: Model, ledger: Ledger, draft: Path, *, bare: bool = False) -> None:
        self.out, self.draft = model.args.out, draft
        with writing(self.out):
            model.task.save(draft)
            if not bare:
                write_ledger(ledger, draft)
        for runtime in model.runtimes(ledger.serve):
            if runtime.file and ledger.pins:
                if runtime.model is None:  # An export needs an input.
                    Checked(model.task, ledger.pins[:1], [runtime])
                with writing(self.out):
                    runtime.model.save(draft / runtime.file)
            runtime.prepare(model.task.module)  # That frees its copy of the model.
        saved = Model.open(str(draft), model.args, ledger if bare else None)
        self.task, self.ledger = saved.task, saved.ledger
        places = [None, *(stored_in(draft, name, self.ledger.serve) for name in self.ledger.serve)]
        checked = Checked(self.task, self.ledger.pins, places)
        self.margins, self.notes = checked.margins, checked.cautions
        if broken := checked.broken():
            why = "these pins do not hold on the saved files:"
            advice = f"To check the model that it started from, run: pintune verify {model.name}"
            pins, lines = [own.pin for own in broken], [own.words(self.task) for own in broken]
            raise RefusedError("broken", why, pins, advice, len(ledger.pins), lines=lines)
        if any(isinstance(place, OnnxFile) for place in places):
            self.notes += self.task.exported
        note(*self.notes)

    def report(self, findings: Findings) -> None:
        findings = replace(findings, notes=[*findings.notes, *self.notes])
        page = render(self.out.resolve().name, self.task, self.ledger, self.margins, findings)
        with writing(self.out):
            (self.draft / "report.html").write_text(page, "utf-8", "backslashreplace")
