"""Turn the files given to ``fix`` into pins to learn, to keep, and to measure by."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from pintune._cli.formats.cells import counted, folded, listed, quoted
from pintune._cli.formats.export import unguarded
from pintune._cli.formats.pins import Label, Pin
from pintune._cli.formats.table import Table
from pintune._cli.integrations.label_names import LabelNames
from pintune._cli.integrations.tasks import Classes
from pintune._cli.jobs.running import predictions
from pintune._cli.jobs.subject import Subject
from pintune._cli.store.folder import has_ledger, read_ledger
from pintune._cli.store.ledger import Ledger


@dataclass(frozen=True)
class Lessons:
    subject: Subject
    """With a class for each new label."""
    learn: Sequence[Pin]
    new_labels: Sequence[str]
    head: Sequence[str]
    """The parameters that grew."""


def read_lessons(subject: Subject, name: str, declared: Sequence[str]) -> Lessons:
    """``name`` is a file of fixes, or a folder whose pins are to be learnt."""
    source: Ledger | Table
    if has_ledger(name):
        source = read_ledger(name)
        subject = subject.informed_by(source)
    else:
        source = subject.table(name, labelled=True)
    task, new = subject.checkpoint.task, []
    shapes = {key: p.shape for key, p in subject.checkpoint.module.named_parameters()}
    if isinstance(task, Classes) and not task.single_logit:
        if new := _new_labels(subject, task, source, declared):
            grown = subject.checkpoint.relabelled([*task.names, *new])
            subject = replace(subject, checkpoint=grown)
            subject.settings.tell(f"the model gets {counted(len(new), 'new label')}: {listed(new)}")
    elif declared:
        raise ValueError("--new-label needs a model that picks one of several classes")
    named = subject.checkpoint.module.named_parameters()
    head = [key for key, p in named if p.requires_grad and p.shape != shapes[key]]
    if isinstance(source, Table):
        return Lessons(subject, subject.stated_pins(source), new, head)
    if not source.pins:
        raise ValueError(f"{name} has no pins to learn")
    return Lessons(subject, _adopted(subject, source.pins), new, head)


def read_keep(subject: Subject, name: str) -> list[Pin]:
    """A row without an answer pins today's, unless the ledger has that input already."""
    if has_ledger(name):
        ledger = read_ledger(name)
        return _adopted(subject.informed_by(ledger), ledger.pins)
    table = subject.table(name, main=False)
    rows = list(zip(subject.samples(table), subject.answers(table), strict=True))
    stated = [Pin(sample, answer) for sample, answer in rows if answer is not None]
    if len(stated) < len(rows):
        subject.settings.tell(
            f"{name} has no {quoted(subject.label_names[0])} for "
            f"{counted(len(rows) - len(stated), 'row')}; pinning what the model answers today"
        )
    pinned = {pin.sample.key for pin in subject.ledger.pins}
    others = [sample for sample, answer in rows if answer is None and sample.key not in pinned]
    today = zip(others, predictions(subject, others), strict=True)
    return stated + [Pin(sample, given.answer, recorded=True) for sample, given in today]


def _new_labels(
    subject: Subject, task: Classes, source: Ledger | Table, declared: Sequence[str]
) -> list[str]:
    names = [name.strip() for name in declared if name.strip()]
    if isinstance(source, Ledger):
        labels = [pin.answer for pin in source.pins if isinstance(pin.answer, Label)]
        lacking = [label for label in labels if task.translate(label) is None]
        if lacking and len(lacking) == len(labels) and not names:
            raise ValueError(
                f"{subject.name} has the labels {listed(task.names)}, and none of the pins' "
                f"labels, such as {quoted(lacking[0].label)}; rename them in its config"
            )
        names += [label.label for label in lacking]
    known = set(map(folded, task.names))
    new = list({folded(name): name for name in names if folded(name) not in known}.values())
    if isinstance(source, Table):
        position = source.position(subject.label_names)
        cells = [(cells[position], source.where(n)) for n, cells in unguarded(source).rows]
        new += LabelNames([*task.names, *new]).additions(cells)
    return new


def _adopted(subject: Subject, pins: Sequence[Pin]) -> list[Pin]:
    """Another folder's pins, as this model's."""
    adopted = []
    for pin in pins:
        answer = subject.checkpoint.task.translate(pin.answer)
        if answer is None:
            raise ValueError(f"{subject.name} cannot give the answer of the pin {pin}")
        adopted.append(replace(pin, answer=answer, round=0))
    return adopted
