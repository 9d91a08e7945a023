"""A model as it is served, for the calls that only run it."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from pintune._checks import texts
from pintune._formats.samples import Pin, Sample
from pintune._notes import note
from pintune._runtimes.names import NAMED, reader_of, require_installed
from pintune._store.folder import read_ledger
from pintune._store.history import INSIDE, note_of
from pintune._store.model_note import exports_in
from pintune._tasks.base import Task, through
from pintune._tasks.batches import predictions
from pintune._tune.patch import Patch
from pintune._workflow.checking import Checked, stored_in
from pintune._workflow.model import Model

NO_RUNTIME = "none"
EXAMPLES = 4  # Samples that show an exporter how the model is called.


def runtime_names(given: Any) -> list[str]:
    return [reader_of(item) or item.lower() for item in _items(given)]


def given_files(given: Any) -> dict[str, Path]:
    """By runtime, the file that it is to work on a copy of."""
    found: dict[str, Path] = {}
    for path in map(Path, _items(given)):
        if (name := reader_of(path)) and not NAMED[name].given:
            raise ValueError(f"{path} can't follow a change of weights; pass `serve={name!r}`")
        if name and found.setdefault(name, path) != path:
            raise ValueError(f"`serve=` takes one {path.suffix} file; fix the model once for each")
        if name and not path.is_file():
            raise ValueError(f"{path}: no such file")
    return found


def _items(given: Any) -> list[str]:
    """Names are apart by commas or spaces. A path may have those in it."""
    items = []
    for text in texts(given):
        whole = reader_of(text) and (Path(text).is_file() or "," not in text)
        items += [text] if whole else text.replace(",", " ").split()
    return items


def require_no_files(given: Any) -> None:
    for item in filter(reader_of, _items(given)):
        raise ValueError(f"`serve=` takes a file only in fix. To check {item}, verify that file")


def served(given: Any, remembered: Sequence[str] = ()) -> list[str]:
    """The runtimes that a caller names, after those ``remembered`` unless one is ``none``."""
    named = runtime_names(given)
    names = dict.fromkeys([*(() if NO_RUNTIME in named else remembered), *named])
    return [name for name in names if name != NO_RUNTIME and require_installed(name)]


def one_runtime(given: str | None) -> str | None:
    require_no_files(given)
    if len(names := served(given)) > 1:
        raise ValueError(f"`serve=` takes one runtime here; got {', '.join(names)}")
    return next(iter(names), None)


def require_current(name: str, runtimes: Collection[str], task: Task | None = None) -> None:
    """Refuse a folder whose file for one of ``runtimes`` may be of other weights than its own.

    A folder of format 1 or 2 has no note, and needs its loaded ``task`` to tell.
    """
    folder = Path(name)
    for runtime, file in exports_in(folder).items():
        if runtime in runtimes and not _is_current(folder, runtime, file, task):
            raise ValueError(
                f"{folder / file} is out of date: pintune did not export it from the weights that "
                f"are in {name} now. Delete it, or have fix write it anew with `serve={runtime!r}`"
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
    if runtime.file and not NAMED[name].given:  # One that is on a file already has none to write.
        note(f"{model.name} has no verified {runtime.file}; exporting it for this run")
    given = zip(samples, predictions(model.task, samples[:EXAMPLES]), strict=False)
    Checked(model.task, [Pin(own, said.answer, recorded=True) for own, said in given], [runtime])
    return through(model.task, runtime.model)
