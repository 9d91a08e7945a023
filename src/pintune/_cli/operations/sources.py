"""Turn the files and folders given to ``fix`` into pins."""

from collections.abc import Sequence
from dataclasses import replace

from pintune._cli.console import note
from pintune._cli.flags import served
from pintune._cli.formats.cells import counted, listed, quoted
from pintune._cli.formats.pins import Pin
from pintune._cli.operations.checking import Checked
from pintune._cli.operations.model import Model
from pintune._cli.operations.running import predictions
from pintune._cli.store.history import has_pins, read_history


def read_fixes(
    model: Model, names: Sequence[str], declared: Sequence[str]
) -> tuple[list[Pin], list[str]]:
    """The pins of files and folders, and the labels that the model has gained for them."""
    pins = [pin for name in names if has_pins(name) for pin in _taken_over(model, name)]
    files, cells = [name for name in names if not has_pins(name)], []
    tables = [model.table(name, labelled=True, main=name == files[0]) for name in files]
    for table in tables:
        position = table.position(model.task.label_names)
        cells += [(row[position], table.where(number)) for number, row in table.rows]
    if new := model.task.add_labels(model.name, declared, pins, cells):
        note(f"the model gets {counted(len(new), 'new label')}: {listed(new)}")
    stated = [pin for table in tables for pin in model.stated_pins(table, aloud=True)]
    return [*_adopted(model, pins), *model.task.in_full(stated, taught=True)], new


def read_judging(model: Model, names: Sequence[str], *, main: bool = False) -> list[Pin]:
    """Labelled rows to judge a model by."""
    tables = [model.table(name, labelled=True, main=main and name == names[0]) for name in names]
    return [pin for table in tables for pin in model.stated_pins(table, aloud=not main)]


def _taken_over(model: Model, name: str) -> Sequence[Pin]:
    ledger = read_history(name)
    model.read_as(ledger)
    model.serve = served(model.args, [*model.serve, *ledger.serve])
    if model.args.confidence is None:
        model.inherited_confidence = (
            max(model.inherited_confidence or 0, ledger.confidence or 0) or None
        )
    if not ledger.pins:
        raise ValueError(f"{name} has no pins to learn")
    return ledger.pins


def read_keep(model: Model, name: str) -> list[Pin]:
    """A row without an answer pins today's, unless the ledger has that input already."""
    if has_pins(name):
        ledger = read_history(name)
        model.require_kind(ledger)
        model.task.read_with(model.task.reading.answering_as(ledger.options))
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
    return [*model.task.in_full(model.task.respelt(stated), taught=False), *recorded]


def _as_confident(model: Model, name: str, pins: Sequence[Pin]) -> list[Pin]:
    """A pin to keep that lacks its confidence on this model may still keep its label."""
    promised = [pin for pin in pins if pin.confidence]
    found = zip(promised, Checked(model.task, promised).margins, strict=True)
    if lacking := {id(pin) for pin, margin in found if margin <= 0}:
        note(
            f"{model.name} lacks the promised confidence for {counted(len(lacking), 'pin')} of "
            f"{name}; at most the label is kept. To mend that, pass the folder as --learn"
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
