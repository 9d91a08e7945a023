"""Turn the data and the folders given to ``fix`` into pins."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pintune._errors import explained
from pintune._formats.cells import counted, listed, quoted
from pintune._formats.samples import Pin
from pintune._formats.table import Source
from pintune._notes import note
from pintune._report.traffic import Review
from pintune._store.history import has_pins, read_history
from pintune._tasks.batches import predictions
from pintune._workflow.checking import Checked
from pintune._workflow.model import Model
from pintune._workflow.proofs import require_no_regions
from pintune._workflow.review import read_review

MOST_REFERENCE_CHARACTERS = 2_000_000


@dataclass(frozen=True)
class FixData:
    learn: Sequence[Pin]
    keep: Sequence[Pin]
    holdout: Sequence[Pin]
    written: Sequence[Pin]
    """The held-out rows as the user wrote them, for the task's own scores."""
    new_labels: Sequence[str]
    grown: Sequence[str]
    """The parameters that grew for the new labels, and are tuned whatever else is."""
    reviewed: Sequence[Pin] = ()
    """They must hold like fixes, but only need their answers."""
    review: Review | None = None

    @property
    def size(self) -> int:
        return len(self.learn) + len(self.reviewed) + len(self.keep)

    def without_pinned_holdout(self, earlier: Sequence[Pin]) -> "FixData":
        """A held-out row that is pinned would flatter the score, and hide a drop."""
        pinned = {pin.sample.key for pin in (*self.learn, *self.reviewed, *earlier, *self.keep)}
        holdout, written = (
            [pin for pin in rows if pin.sample.key not in pinned]
            for rows in (self.holdout, self.written)
        )
        if self.holdout and not holdout:
            note("every held-out row is pinned, so its score says nothing of other inputs")
            return self
        if shared := len(self.holdout) - len(holdout):
            note(f"left out {counted(shared, 'held-out row')} with a pinned input")
        return replace(self, holdout=holdout, written=written)


def read_data(
    model: Model,
    sources: Mapping[str, Sequence[Source]],
    declared: Sequence[str],
) -> FixData:
    """The model gains the ``declared`` labels, and any others that the fixes clearly bring."""
    shapes = {key: p.shape for key, p in model.task.module.named_parameters()}
    fixes, new_labels = _read_fixes(model, sources["learn"], declared)
    named = model.task.module.named_parameters()
    grown = [key for key, p in named if p.requires_grad and p.shape != shapes[key]]
    written = read_judging(model, sources["holdout"])
    require_no_regions(model.task, written, "held-out rows must be single inputs")
    kept = [pin for source in sources["keep"] for pin in _read_keep(model, source)]
    held = model.task.prepared(written, "judge")
    pins, review = read_review(model, *sources["reviewed"]) if sources["reviewed"] else ([], None)
    reviewed = model.task.prepared(pins, "learn") if pins else ()
    return FixData(fixes, kept, held, written, new_labels, grown, reviewed, review)


def read_reference(model: Model, given: object) -> list[str] | None:
    """The lines of a file, or texts."""
    if given is None:
        return None
    if isinstance(given, str | Path):
        encoding = model.task.options.encoding or "utf-8-sig"
        with explained(f"cannot read {given} as text"), open(given, encoding=encoding) as text:
            lines = text.read(MOST_REFERENCE_CHARACTERS).split("\n")
    else:
        found: list[Any] = (
            list(given)
            if isinstance(given, Iterable) and not hasattr(given, "columns")
            else [given]
        )
        if not all(isinstance(line, str) for line in found):
            raise ValueError("`reference=` takes the path of a text file, or a list of texts")
        lines = found
    if len(lines := [line for line in lines if line.strip()]) < 2:
        raise ValueError("the reference needs at least two lines of text")
    return lines


def _read_fixes(
    model: Model, names: Sequence[Source], declared: Sequence[str]
) -> tuple[list[Pin], list[str]]:
    """The pins of files and folders, and the labels that the model has gained for them."""
    pins = [pin for name in names if has_pins(name) for pin in _taken_over(model, str(name))]
    files, cells = [name for name in names if not has_pins(name)], []
    tables = [model.table(name, labelled=True, main=name == files[0]) for name in files]
    for table in tables:
        position = table.position(model.task.label_names)
        cells += [(row[position], table.where(number)) for number, row in table.rows]
    if new := model.task.add_labels(model.name, declared, pins, cells):
        note(f"the model gets {counted(len(new), 'new label')}: {listed(new)}")
    stated = [pin for table in tables for pin in model.stated_pins(table, aloud=True)]
    return [*_adopted(model, pins), *model.task.prepared(stated, "learn")], new


def read_judging(model: Model, names: Sequence[Source], *, main: bool = False) -> list[Pin]:
    """Labelled rows to judge a model by."""
    tables = [model.table(name, labelled=True, main=main and name == names[0]) for name in names]
    return [pin for table in tables for pin in model.stated_pins(table, aloud=not main)]


def _taken_over(model: Model, name: str) -> Sequence[Pin]:
    ledger = read_history(name)
    model.read_as(ledger)
    model.serve = [*model.serve, *ledger.serve]
    model.inherited_confidence = (
        max(model.inherited_confidence or 0, ledger.confidence or 0) or None
    )
    if not ledger.pins:
        raise ValueError(f"{name} has no pins to learn")
    return ledger.pins


def _read_keep(model: Model, name: Source) -> list[Pin]:
    """A row without an answer pins today's, unless the ledger has that input already."""
    if has_pins(name):
        ledger = read_history(name := str(name))
        model.require_kind(ledger)
        model.task.read_with(model.task.options.answering_as(ledger.options))
        return _as_confident(model, name, _adopted(model, ledger.pins))
    rows = model.rows(model.table(name, main=False), aloud=True)
    stated = [Pin(sample, answer) for sample, answer in rows if answer is not None]
    if len(stated) < len(rows):
        note(
            f"{name} has no {quoted(model.task.label_names[0])} for "
            f"{counted(len(rows) - len(stated), 'row')}; pinning what the model answers today"
        )
    pinned = {pin.sample.key for pin in model.ledger.pins}
    others = [sample for sample, answer in rows if answer is None and sample.key not in pinned]
    today = zip(others, predictions(model.task, others), strict=True)
    recorded = [Pin(sample, given.answer, recorded=True) for sample, given in today]
    return [*model.task.prepared(stated, "keep"), *recorded]


def _as_confident(model: Model, name: str, pins: Sequence[Pin]) -> list[Pin]:
    """A pin to keep that lacks its confidence on this model may still keep its label."""
    promised = [pin for pin in pins if pin.confidence]
    found = zip(promised, Checked(model.task, promised).margins, strict=True)
    if lacking := {id(pin) for pin, margin in found if margin <= 0}:
        note(
            f"{model.name} lacks the promised confidence for {counted(len(lacking), 'pin')} of "
            f"{name}; at most the label is kept. To mend that, pass the folder as `learn=`"
        )
    return [replace(pin, confidence=0.0) if id(pin) in lacking else pin for pin in pins]


def _adopted(model: Model, pins: Sequence[Pin]) -> list[Pin]:
    """Another folder's pins, as this model's."""
    adopted = []
    for pin in pins:
        answer = model.task.translate(pin.answer)
        if answer is None:
            raise ValueError(f"{model.name} cannot give the answer of the pin {pin}")
        adopted.append(replace(pin, answer=answer, round=0))
    return adopted
