"""Fill an output folder, and let it pass only if every pin holds on what its files contain."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from torch import nn

from pintune._formats.cells import listed
from pintune._notes import note
from pintune._report.findings import Findings
from pintune._report.page import render
from pintune._runtimes.names import NAMED, runtime_named
from pintune._runtimes.served import Served
from pintune._store.extras import carry_over
from pintune._store.folder import REPORT, memo_path, write_ledger
from pintune._store.history import read_history
from pintune._store.ledger import Ledger
from pintune._store.model_note import exports_in, write_note
from pintune._store.staging import Draft, writing
from pintune._tune.patch import fingerprints
from pintune._workflow.call import Call
from pintune._workflow.checking import Checked
from pintune._workflow.model import Model
from pintune._workflow.refusal import refused


class SavedModel:
    """A model written to ``draft``, and loaded from there again with none of the caller's options.

    A ``bare`` one has no history. ``model`` keeps the tensors that a round has just ``tuned``.
    It shares the rest with the loaded one from then on, so that they are in memory only once.
    """

    def __init__(
        self,
        model: Model,
        ledger: Ledger,
        draft: Draft,
        *,
        bare: bool = False,
        tuned: Sequence[str] | None = None,
    ) -> None:
        self.out, self.draft, folder = draft.out, draft, draft.model
        files = _write(model, ledger, draft, bare=bare, remember=tuned is not None)
        before, released = fingerprints(model.task.module), _release(model.task.module, tuned or ())
        stored = ledger if bare else read_history(str(folder), str(draft.history))
        saved = Model.open(str(folder), Call(model.call.scratch, model.call.device), stored)
        self.task, self.ledger = saved.task, saved.ledger
        now = fingerprints(saved.task.module)
        lost = sorted(name for name in before | now if before.get(name) != now.get(name))
        places = [None, *(files.get(name) or runtime_named(name) for name in self.ledger.serve)]
        checked = Checked(self.task, self.ledger.pins, places, exported=bool(exports_in(folder)))
        self.margins, self.notes, self.calls = checked.margins, checked.cautions, checked.calls
        self.proofs = checked.proofs
        if broken := checked.broken():
            why = "these pins do not hold on the saved files:"
            advice = f"Verify {model.name}, to check the model that it started from."
            pins, lines = [own.pin for own in broken], [own.words(self.task) for own in broken]
            raise refused("broken", why, advice, len(ledger.pins), pins, lines=lines)
        if lost:
            raise ValueError(
                f"{model.name} doesn't load again as it was saved: {listed(lost, 3)} would differ. "
                "Nothing was written"
            )
        for name, parameter in released.items():
            parameter.data = saved.task.module.get_parameter(name).data
        note(*self.notes)

    def report(self, findings: Findings) -> None:
        findings = replace(findings, notes=[*findings.notes, *self.notes], calls=self.calls)
        findings = replace(findings, proofs=self.proofs)
        page = render(self.out.resolve().name, self.task, self.ledger, self.margins, findings)
        with writing(self.out):
            (self.draft.history / REPORT).write_text(page, "utf-8", "backslashreplace")


def _release(module: nn.Module, kept: Collection[str]) -> dict[str, nn.Parameter]:
    """The ``kept`` ones are copied, or they would hold their whole file in memory."""
    for name, parameter in module.named_parameters():
        parameter.data = parameter.data.clone() if name in kept else parameter.new_empty(0)
    return {name: own for name, own in module.named_parameters() if name not in kept}


def _write(
    model: Model, ledger: Ledger, draft: Draft, *, bare: bool, remember: bool
) -> dict[str, Served]:
    """Returns the runtimes that have files, each on the one that was written."""
    out, folder, memos, files = draft.out, draft.model, dict[str, Path](), {}
    with writing(out):
        model.task.save(folder)
        if model.on_disk:
            given = {pin.sample.source for pin in ledger.every_pin}
            given |= {Path(name).name for name in draft.inputs}
            texts = [text for pin in ledger.every_pin for text in pin.sample.texts]
            carry_over(model.name, folder, given, texts)
    for name, runtime in zip(ledger.serve, model.runtimes(ledger.serve), strict=True):
        old = Path(model.name, runtime.file or "")
        if runtime.file and not ledger.pins and NAMED[name].given:
            runtime.model = runtime.model or runtime.on_file(name, old).model
        if runtime.file and (ledger.pins or NAMED[name].given):
            if runtime.model is None:  # An export needs an input.
                Checked(model.task, ledger.pins[:1], [runtime])
            with writing(out):
                runtime.model.save(folder / runtime.file)
                if remember and not bare and name in model.ledger.serve and old.is_file():
                    memo = memo_path(draft.history, len(ledger.rounds), name)
                    runtime.remember(old, folder / runtime.file, memo)
                    memos |= {name: memo} if memo.exists() else {}
            files[name] = runtime.on_file(name, folder / runtime.file)
        runtime.prepare(model.task.module)  # That frees its copy of the model.
    if memos:
        *earlier, last = ledger.rounds
        ledger = replace(ledger, rounds=[*earlier, replace(last, exports=memos)])
    if not bare:
        with writing(out):
            write_note(ledger, write_ledger(ledger, draft.history), folder)
    return files
