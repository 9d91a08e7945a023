"""Fill an output folder, and let it pass only if every pin holds on what its files contain."""

from pathlib import Path

from pintune._cli.operations.model import Model
from pintune._cli.operations.refusal import RefusedError
from pintune._cli.operations.running import margins, predictions, shortfall
from pintune._cli.report.findings import Findings
from pintune._cli.report.page import render
from pintune._cli.store.folder import write_ledger
from pintune._cli.store.ledger import Ledger
from pintune._cli.store.staging import writing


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
        saved = Model.open(str(draft), model.args, ledger if bare else None)
        self.task, self.ledger = saved.task, saved.ledger
        self.margins = margins(self.task, self.ledger.pins)
        found = zip(self.ledger.pins, self.margins, strict=True)
        if broken := [pin for pin, margin in found if margin <= 0]:
            why = "these pins do not hold on the saved files:"
            advice = f"To check the model that it started from, run: pintune verify {model.name}"
            said = zip(broken, predictions(self.task, [p.sample for p in broken]), strict=True)
            lines = [shortfall(self.task, pin, prediction) for pin, prediction in said]
            raise RefusedError("broken", why, broken, advice, len(ledger.pins), lines=lines)

    def report(self, findings: Findings) -> None:
        page = render(self.out.resolve().name, self.task, self.ledger, self.margins, findings)
        with writing(self.out):
            (self.draft / "report.html").write_text(page, "utf-8", "backslashreplace")
