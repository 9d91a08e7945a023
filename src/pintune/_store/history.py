"""Where a model's history is: the folder with its pins, its rounds and all else of the user's.

It lies beside the model, so that the model's own folder can be shared. Formats 1 and 2 had it
inside, in ``pintune/``.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from pintune._formats.cells import counted
from pintune._huggingface.checkpoint import Checkpoint, optional_file
from pintune._store.folder import LEDGER, PINS, REPORT, checksum_of, read_ledger
from pintune._store.ledger import Ledger
from pintune._store.model_note import NOTE, ModelNote, read_note
from pintune._store.pin_lines import read_pins
from pintune._tasks import NETWORK, NETWORK_KIND

SUFFIX, INSIDE, NO_HISTORY = ".pintune", "pintune", "none"
_ADVICE = f"Name its history with `history=`, or pass `history={NO_HISTORY!r}` to do without"


class HistoryNotFoundError(ValueError):
    """The model has pins, and they are not where they were looked for."""


def beside(folder: str | Path) -> Path:
    nameless = Path(folder).name in ("", "..")
    return Path(f"{Path(folder).resolve() if nameless else Path(folder)}{SUFFIX}")


def report_of(folder: Path) -> Path:
    return beside(folder) / REPORT


def folder_of(name: str) -> str:
    """A network's file stands for the folder that pintune wrote it into, and so has its pins."""
    path = Path(name)
    noted = path.name == NETWORK and (path.parent / NOTE).is_file()
    return (
        str(path.parent) if noted and read_note(path.parent / NOTE).kind == NETWORK_KIND else name
    )


def has_pins(name: object) -> bool:
    """Whether it is a history, or a model that has one, be that lost or damaged."""
    if not isinstance(name, str | Path):
        return False
    path = Path(name)
    marks = (path / NOTE).is_file() or (path / INSIDE).is_dir() or beside(path).is_dir()
    return path.is_dir() and (marks or _is_history(path))


def model_of(name: str) -> str:
    """The model's folder, given that or its history."""
    if not _is_history(path := Path(name)):
        return name
    model = path.resolve().parent if path.name == INSIDE else path.with_suffix("")
    if model == path or not model.is_dir():
        raise ValueError(
            f"{name} is a history, and this needs its model too. Name the model's folder, and "
            f"add `history={name!r}`"
        )
    return str(model)


def note_of(name: str | Path) -> ModelNote | None:
    """``name`` may be on the Hub, where a model has its note too."""
    with Checkpoint(str(name)).loading():
        path = optional_file(str(name), NOTE)
    return read_note(path) if path else None


def find_history(name: str, given: str | None = None) -> Path | None:
    """``None`` only for a model that has no pins, or if ``given`` says that it is to have none."""
    if given is not None and given.lower() == NO_HISTORY:
        return None
    if given is None and _is_history(Path(name)):
        return Path(name)
    note = note_of(name)
    if given is not None:
        if not _is_history(Path(given)):
            raise ValueError(f"`history={given!r}` is no folder with a {LEDGER} and a {PINS}")
        return _matching(name, note, [Path(given)]) if note else Path(given)
    if note:  # A link to a model may have no link to its history.
        return _matching(name, note, [beside(name), beside(Path(name).resolve())])
    if Path(name, INSIDE).is_dir():
        return Path(name, INSIDE)
    if Path(name).is_dir() and beside(name).is_dir():
        raise HistoryNotFoundError(
            f"{beside(name)} lies beside {name}, which has no {NOTE} to say that it is its own. "
            f"{_ADVICE}"
        )
    if optional_file(name, f"{INSIDE}/{LEDGER}"):
        raise HistoryNotFoundError(f"{name} has pins on the Hub; download the folder. {_ADVICE}")
    return None


def read_history(
    name: str, given: str | None = None, read: Callable[..., list[Any]] = read_pins
) -> Ledger:
    """Of a model that must have one."""
    if given is None and not Path(name).is_dir():
        raise ValueError(f"{name}: no such folder")
    if (home := find_history(name, given)) is None:
        raise ValueError(f"{name} has no pins: pintune fit and pintune fix write folders that do")
    return read_ledger(home, read)


def own_ledger(name: str, given: str | None, *, needed: bool) -> Ledger | None:
    """A model that is only run can do with its note, unless the pins are ``needed``."""
    try:
        if home := find_history(name, given):
            return read_ledger(home)
    except HistoryNotFoundError:
        if needed or given:
            raise
    note = note_of(name)
    return note.ledger if note else None


def _matching(name: str, note: ModelNote, places: list[Path]) -> Path:
    present = [place for place in places if place.is_dir()]
    for place in present:
        if checksum_of(place) == note.history:
            return place
    problem = f"{present[0]} is the history of another model or round" if present else ""
    problem = problem or f"there is no folder {places[0]}"
    raise HistoryNotFoundError(f"{name} has {counted(note.pins, 'pin')}, but {problem}. {_ADVICE}")


def _is_history(path: Path) -> bool:
    filled = (path / LEDGER).is_file() and (path / PINS).is_file()
    return filled or (path.suffix == SUFFIX and path.is_dir())
