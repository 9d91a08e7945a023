"""A model as it is served, for the commands that only run it."""

from collections.abc import Collection, Sequence
from pathlib import Path

from pintune._cli.console import note
from pintune._cli.formats.pins import Pin, Sample
from pintune._cli.operations.checking import Checked, stored_in
from pintune._cli.operations.model import Model
from pintune._cli.operations.running import predictions
from pintune._cli.store.folder import read_ledger
from pintune._cli.store.history import INSIDE, note_of
from pintune._cli.store.model_note import exports_in
from pintune._cli.tasks.base import Task
from pintune._tune.patch import Patch

EXAMPLES = 4  # Samples that show an exporter how the model is called.


def require_current(name: str, runtimes: Collection[str], task: Task | None = None) -> None:
    """Refuse a folder whose file for one of ``runtimes`` may be of other weights than its own.

    A folder of format 1 or 2 has no note, and needs its loaded ``task`` to tell.
    """
    folder = Path(name)
    for runtime, file in exports_in(folder).items():
        if runtime in runtimes and not _is_current(folder, runtime, file, task):
            raise ValueError(
                f"{folder / file} is out of date: pintune did not export it from the weights that "
                f"are in {name} now. Delete it, or write it anew with pintune fix --serve {runtime}"
            )


def _is_current(folder: Path, runtime: str, file: str, task: Task | None) -> bool:
    if own := note_of(folder):
        return own.vouches_for(folder, file)
    if task is None or not (folder / INSIDE).is_dir():
        return True
    ledger = read_ledger(folder / INSIDE)
    last = [step.patch for step in ledger.rounds if step.patch][-1:]
    return runtime in ledger.serve and all(Patch.load(p)._has_made(task.module) for p in last)


def as_served(model: Model, name: str | None, samples: Sequence[Sample]) -> Task:
    """Its task in the runtime ``name``: on the folder's own file, or else converted now."""
    if name is None or not samples:
        return model.task
    model.require_runtimes([name])
    require_current(model.name, [name], model.task)
    runtime = stored_in(Path(model.name), name, model.ledger.serve)
    if runtime.file:  # One that is on a file already has none to write.
        note(f"{model.name} has no verified {runtime.file}; exporting it for this run")
    given = zip(samples, predictions(model.task, samples[:EXAMPLES]), strict=False)
    Checked(model.task, [Pin(own, said.answer, recorded=True) for own, said in given], [runtime])
    return model.task.through(runtime.model)
