"""Fill an output folder, and let it pass only if every pin holds on what its files contain."""

from dataclasses import dataclass
from pathlib import Path

from pintune._cli.jobs.refusal import RefusedError
from pintune._cli.jobs.subject import Subject
from pintune._cli.jobs.verdict import Verdict, judge
from pintune._cli.report.content import Findings, Report
from pintune._cli.report.page import render
from pintune._cli.store.folder import write_ledger
from pintune._cli.store.ledger import Ledger
from pintune._cli.store.staging import writing


@dataclass(frozen=True)
class Output:
    out: Path
    draft: Path
    """Where it is built."""
    bare: bool = False
    """Whether to leave out the ledger and the report, which hold the user's data."""

    def save(self, subject: Subject, ledger: Ledger) -> Verdict:
        with writing(self.out):
            subject.checkpoint.save(self.draft)
            if not self.bare:
                write_ledger(ledger, self.draft)
        saved = Subject.open(str(self.draft), subject.settings, ledger if self.bare else None)
        verdict = judge(saved)
        if verdict.broken:
            raise RefusedError(
                "broken",
                "these pins do not hold on the saved files:",
                [broken.pin for broken in verdict.broken],
                f"To check the model that it started from, run: pintune verify {subject.name}",
                len(ledger.pins),
            )
        return verdict

    def report(self, verdict: Verdict, findings: Findings) -> None:
        if self.bare:
            return
        checkpoint = verdict.subject.checkpoint
        weight = next(checkpoint.module.parameters())
        report = Report(
            name=self.out.resolve().name,
            ledger=verdict.subject.ledger,
            margins=verdict.margins,
            unit=checkpoint.task.unit,
            platform=f"{weight.device.type}, {str(weight.dtype).removeprefix('torch.')}",
            findings=findings,
        )
        page = render(report)
        with writing(self.out):
            (self.draft / "report.html").write_text(page, "utf-8", "backslashreplace")
