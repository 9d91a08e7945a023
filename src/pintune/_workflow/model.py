"""A model as the workflow sees it: with its task, its ledger, and the way to read files for it."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from pintune._errors import explained
from pintune._formats.cells import listed, quoted
from pintune._formats.draw import Draw
from pintune._formats.export import unguarded
from pintune._formats.files import read_table
from pintune._formats.layouts import require_whole_input, to_be_learnt
from pintune._formats.samples import Answer, Pin, Sample
from pintune._formats.table import Names, ReadOptions, Source, Table, Wanted
from pintune._huggingface.checkpoint import Checkpoint
from pintune._huggingface.lora import Lora
from pintune._notes import note
from pintune._runtimes.names import NAMED, runtime_named
from pintune._runtimes.served import Served
from pintune._store.history import has_pins, own_ledger, read_history
from pintune._store.ledger import Ledger, Round
from pintune._tasks import TASKS, task_type
from pintune._tasks.base import Task
from pintune._tune.patch import Patch
from pintune._workflow.call import Call
from pintune._workflow.describing import how_read

_IN_PYTHON = (
    "On folders, pintune takes classifiers of texts, words and images, extractive question "
    "answering, "
    "rankers, language models, encoder-decoders and Whisper. Any other module can be tuned: "
    "pintune.tune(model, learn, keep, forward=lambda model, batch: ...), with Labels, TokenLabels, "
    "Outputs or your own PinSet"
)


class Model:
    def __init__(self, name: str, kind: str, task: Task, call: Call) -> None:
        self.name, self.task, self.call, self.ledger = name, task, call, Ledger(kind)
        task.read_with(call.options)
        self.inherited_confidence: float | None = None
        """That of a folder whose pins it learns, for later rounds to default to."""
        self.serve: Sequence[str] = ()
        """The runtimes in which the next round's pins must hold too."""
        self.on_disk = False
        """Whether ``name`` is where its files are. One that ``fit`` trains has none yet."""
        self.files: Mapping[str, Path] = {}
        """By runtime, the file that the user gave for it."""
        self.adapted = False
        """Whether the next round is one of ``lora=True``."""
        self.lora: Lora | None = None
        """While the task has the merged model, whose change is to become an adapter."""
        self._runtimes: dict[str, Served] = {}

    @classmethod
    def open(
        cls,
        name: str,
        call: Call,
        ledger: Ledger | None = None,
        data: Source | None = None,
        history: str | None = None,
    ) -> "Model":
        """``ledger`` takes the place of the model's own, which is in ``history`` if that is given.

        It decides between two tasks that take the model, or else the call's main ``data`` does.
        """
        ledger = ledger or own_ledger(name, history, needed=False)
        with explained(f"`device={str(call.device)!r}` is not available"):
            torch.zeros(1, device=call.device).cpu()
        checkpoint = Checkpoint(name)
        kind = _kind(checkpoint, partial(_is_meant, ledger, data, call.options))
        model = cls(name, kind, task_type(kind).load(checkpoint), call)
        model.on_disk = True
        model.task.module.to(call.device).eval()
        if ledger is not None:
            model.read_as(ledger)
            model.ledger = ledger
        return model

    def runtimes(self, names: Sequence[str]) -> list[Served]:
        """The same ones each time, so that the file that the solver checked is the one written."""
        for name in {*names} - self._runtimes.keys():
            given = self.files.get(name)
            source = given or Path(self.name, NAMED[name].file)
            self.use(
                name, runtime_named(name).starting_from(source, self._changed() if given else ())
            )
        return [self._runtimes[name] for name in names]

    def use(self, name: str, runtime: Served) -> None:
        self._runtimes[name] = runtime

    def _changed(self) -> set[str]:
        """The weights that its rounds have changed."""
        patches = (Patch.load(step.patch) for step in self.ledger.rounds if step.patch)
        adapted = self.lora.changed if self.lora else ()
        return {*adapted, *(name for patch in patches for name in patch.names)}

    def require_runtimes(self, names: Sequence[str]) -> None:
        writes = self.task.generates
        own = [name for name, named in NAMED.items() if (named.writers if writes else named.others)]
        own = own if self.task.runtimes is None else [*self.task.runtimes]
        if unfit := [name for name in names if name not in own]:
            raise ValueError(
                f"`serve={unfit[0]!r}` is not for this kind of model, which has "
                f"{listed(own) or 'no other runtime'}"
            )

    def require_kind(self, ledger: Ledger) -> None:
        if ledger.kind != (kind := self.ledger.kind):
            raise ValueError(f"{self.name} takes {kind} inputs, but the pins are on {ledger.kind}s")
        self.task.require_as_meant(ledger.options, ledger.pins)

    def read_as(self, ledger: Ledger) -> None:
        """Let what ``ledger`` remembers fill the gaps in the caller's options."""
        self.require_kind(ledger)
        self.task.read_with(self.task.options.filled(ledger.options))

    def ledger_after(
        self,
        step: Round,
        learn: Sequence[Pin],
        keep: Sequence[Pin] = (),
        gone: Sequence[Pin] = (),
        **more: object,
    ) -> Ledger:
        """One round on, with today's way of reading files and ``more`` options."""
        options = self.task.remembered(learn) | more
        if confidence := step.confidence or self.inherited_confidence:
            options["confidence"] = confidence
        if self.serve:
            options["serve"] = list(self.serve)
        return self.ledger.after(step, [*learn, *keep], gone, options)

    def table(
        self,
        source: Source,
        *,
        labelled: bool = False,
        main: bool = True,
        answers: bool = True,
        draw: Draw | None = None,
    ) -> Table:
        """A call's ``main`` data must have the columns that keywords name, so that a slip in one
        is noticed. Other data may use the usual names instead. Without ``answers``, the call
        wants the input of every row, whatever the file says of its answer. With a ``draw``, it
        wants only some rows.
        """
        task, given = self.task, self.call.options
        required, optional = task.columns()
        (required if labelled else optional).append(task.label_names)
        if main:
            named = {given.text_column, given.pair_column, given.image_column, given.label_column}
            required = [names[:1] if names[0] in named else names for names in required]
        wanted = Wanted(required, optional, advice=task.advice)
        early = None if task.joins_rows else draw
        table = task.own_table(source, labelled) if isinstance(source, str) else None
        table = table or read_table(source, wanted, task.options, whole=not answers, draw=early)
        table = unguarded(table.ignoring(given.ignore or ()))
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
        table = task.arranged(table, answers=answers)
        return replace(table, rows=draw.of(table.rows)) if draw and draw.total is None else table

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
                place = sample if sample.row is None else table.where(sample.row)
                nothing = self.task.answer_types[0].nothing
                hint = nothing and f"; if there is none, write {nothing}"
                raise ValueError(f"{place}: no answer in column {column}{hint}")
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
    ledger: Ledger | None,
    file: Source | None,
    options: ReadOptions,
    kind: str,
    columns: Sequence[Names],
) -> bool:
    if ledger or file is None or has_pins(file):
        return bool(ledger or file) and (ledger or read_history(str(file))).kind == kind
    with suppress(ValueError):  # The other task will say what is wrong with it.
        table = read_table(file, Wanted([], columns), options)
        return all(table.find(names) is not None for names in columns)
    return False
