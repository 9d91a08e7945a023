"""A model as a command sees it: with its task, its ledger, and the way to read files for it."""

from argparse import Namespace
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

import torch

from pintune._cli.console import note
from pintune._cli.formats.cells import listed, quoted
from pintune._cli.formats.export import unguarded
from pintune._cli.formats.foreign import explained
from pintune._cli.formats.layouts import require_whole_input, to_be_learnt
from pintune._cli.formats.pins import Answer, Pin, Sample
from pintune._cli.formats.reading import read_table
from pintune._cli.formats.table import Names, Reading, Table, Wanted
from pintune._cli.huggingface.checkpoint import Checkpoint
from pintune._cli.operations.describing import how_read
from pintune._cli.store.history import has_pins, own_ledger, read_history
from pintune._cli.store.ledger import Ledger, Round
from pintune._cli.tasks import TASKS, task_type
from pintune._cli.tasks.base import Task
from pintune._runtimes.names import runtime_named
from pintune._runtimes.served import Served

_IN_PYTHON = (
    "The command line takes classifiers of texts, words and images, extractive question answering, "
    "rankers, language models, encoder-decoders and Whisper. In Python any module will do: "
    "pintune.tune(model, learn, keep, forward=lambda model, batch: ...), with Labels, TokenLabels, "
    "Outputs or your own PinSet"
)


class Model:
    def __init__(self, name: str, kind: str, task: Task, args: Namespace) -> None:
        self.name, self.task, self.args, self.ledger = name, task, args, Ledger(kind)
        self.flags = Reading.of(vars(args))
        task.read_with(self.flags)
        self.inherited_confidence: float | None = None
        """That of a folder whose pins it learns, for later rounds to default to."""
        self.serve: Sequence[str] = ()
        """The runtimes in which the next round's pins must hold too."""
        self.on_disk = False
        """Whether ``name`` is where its files are. One that ``fit`` trains has none yet."""
        self._runtimes: dict[str, Served] = {}

    @classmethod
    def open(
        cls,
        name: str,
        args: Namespace,
        ledger: Ledger | None = None,
        file: str | None = None,
        history: str | None = None,
    ) -> "Model":
        """``ledger`` takes the place of the model's own, which is in ``history`` if that is given.

        It decides between two tasks that take the model, or else the command's main ``file`` does.
        """
        ledger = ledger or own_ledger(name, history, needed=False)
        with explained(f"--device {args.device} is not available"):
            torch.zeros(1, device=args.device).cpu()
        checkpoint = Checkpoint(name)
        kind = _kind(checkpoint, partial(_is_meant, ledger, file, Reading.of(vars(args))))
        model = cls(name, kind, task_type(kind).load(checkpoint), args)
        model.on_disk = True
        model.task.module.to(args.device).eval()
        if ledger is not None:
            model.read_as(ledger)
            model.ledger = ledger
        return model

    def runtimes(self, names: Sequence[str]) -> list[Served]:
        """The same ones each time, so that the file that the solver checked is the one written."""
        return [self._runtimes.setdefault(name, runtime_named(name)) for name in names]

    def require_runtimes(self, names: Sequence[str]) -> None:
        if unfit := [name for name in names if name not in self.task.runtimes]:
            own = listed(self.task.runtimes)
            raise ValueError(f"--serve {unfit[0]} is not for this kind of model, which has {own}")

    def require_kind(self, ledger: Ledger) -> None:
        if ledger.kind != (kind := self.ledger.kind):
            raise ValueError(f"{self.name} takes {kind} inputs, but the pins are on {ledger.kind}s")

    def read_as(self, ledger: Ledger) -> None:
        """Let what ``ledger`` remembers fill the gaps in the flags."""
        self.require_kind(ledger)
        self.task.read_with(self.task.reading.filled(ledger.options))

    def ledger_after(
        self, step: Round, learn: Sequence[Pin], keep: Sequence[Pin] = (), gone: Sequence[Pin] = ()
    ) -> Ledger:
        """One round on, with today's way of reading files."""
        options = self.task.remembered(learn)
        if confidence := step.confidence or self.inherited_confidence:
            options["confidence"] = confidence
        if self.serve:
            options["serve"] = list(self.serve)
        return self.ledger.after(step, [*learn, *keep], gone, options)

    def table(
        self, name: str, *, labelled: bool = False, main: bool = True, answers: bool = True
    ) -> Table:
        """A command's ``main`` file must have the columns that flags name, so that a slip in a
        flag is noticed. Other files may use the usual names instead. Without ``answers``, the
        command wants the input of every row, whatever the file says of its answer.
        """
        task = self.task
        table = task.own_table(name, labelled) or self._read(name, labelled=labelled, main=main)
        table = unguarded(table.ignoring(self.flags.ignore or ()))
        if labelled:
            table.position(task.label_names)
        required, optional = task.columns()
        inputs = {at for at in map(table.find, [*required, *optional]) if at is not None}
        label = table.find(task.label_names)
        if task.input_names:  # A table model has been told which columns are its inputs.
            require_whole_input(table, inputs, label)
        if answers and label is not None:
            table, notes = to_be_learnt(table, inputs, label, written=task.generates)
            note(*notes)
        return task.arranged(table, answers=answers)

    def _read(self, name: str, *, labelled: bool, main: bool) -> Table:
        task, flags = self.task, self.flags
        required, optional = task.columns()
        (required if labelled else optional).append(task.label_names)
        if main:
            named = {flags.text_column, flags.pair_column, flags.image_column, flags.label_column}
            required = [names[:1] if names[0] in named else names for names in required]
        return read_table(name, Wanted(required, optional, advice=task.advice), task.reading)

    def rows(self, table: Table, *, aloud: bool = False) -> list[tuple[Sample, Answer | None]]:
        """``aloud``, it tells the user what it took the file for."""
        samples, position = self.task.samples(table), table.find(self.task.label_names)
        answers = [None] * len(samples) if position is None else self.task.answers(table, position)
        if aloud:
            note(how_read(self.task, table, position, answers))
        return list(zip(samples, answers, strict=True))

    def stated_pins(self, table: Table, *, aloud: bool = False) -> list[Pin]:
        """One for each row, which must have an answer."""
        pins = []
        for sample, answer in self.rows(table, aloud=aloud):
            if answer is None:
                column = quoted(table.columns[table.position(self.task.label_names)])
                place = table.where(sample.row) if sample.row else sample
                raise ValueError(f"{place}: no answer in column {column}{self.task.no_answer}")
            pins.append(Pin(sample, answer))
        return pins


def _kind(checkpoint: Checkpoint, is_meant: Callable[[str, Sequence[Names]], bool]) -> str:
    passed = None
    for kind in TASKS:
        if (task := task_type(kind)).takes(checkpoint):
            if not (columns := task.only_for(checkpoint)) or is_meant(kind, columns):
                return kind
            passed = kind
    if passed:
        return passed
    what = ", ".join(checkpoint.config.architectures or ()) or checkpoint.config.model_type
    raise ValueError(
        f"{checkpoint.name} is a {what}, not a trained classifier, and its task is not supported. "
        f"{_IN_PYTHON}"
    )


def _is_meant(
    ledger: Ledger | None, file: str | None, reading: Reading, kind: str, columns: Sequence[Names]
) -> bool:
    if ledger or file is None or has_pins(file):
        return bool(ledger or file) and (ledger or read_history(str(file))).kind == kind
    with suppress(ValueError):  # The other task will say what is wrong with it.
        table = read_table(file, Wanted([], columns), reading)
        return all(table.find(names) is not None for names in columns)
    return False
