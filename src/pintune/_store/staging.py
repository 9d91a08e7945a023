"""Write a model and its history, so that no model appears in part or without its history."""

import gc
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from pintune._errors import explained
from pintune._store.folder import checksum_of
from pintune._store.history import SUFFIX, beside
from pintune._store.interrupts import carry_through
from pintune._store.model_note import NOTE, read_note


@dataclass(frozen=True)
class Draft:
    """Two empty folders. The history is published only if it gets any files."""

    out: Path
    model: Path
    history: Path
    inputs: Sequence[str]
    """The files and folders that the call was given."""


@contextmanager
def staged(out: Path, given: Sequence[object] = ()) -> Iterator[Draft]:
    """A draft that becomes ``out`` and its history if the block ends well, and else vanishes.

    It lies beside ``out``, so that a rename publishes each folder. A killed process leaves it
    behind, and the next run for the same ``out`` clears it away: the lock tells it from one in use.
    """
    inputs = [name for name in given if isinstance(name, str)]
    with writing(out):
        target = out.resolve()
    _check_free(out, target, inputs)
    workshop = target.with_name(f".{target.name}.partial")
    draft, lock = (
        Draft(out, workshop / "model", workshop / "history", inputs),
        FileLock(workshop / "lock"),
    )
    with writing(out):
        workshop.mkdir(parents=True, exist_ok=True)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise ValueError(f"another pintune command is writing {out}") from None
    try:
        with writing(out):
            _clear(draft, target)
        _check_history_free(out, beside(target))
        with writing(out):
            draft.model.mkdir()
            draft.history.mkdir()
        yield draft
        with writing(out):
            _publish(draft, target)
    finally:
        with suppress(OSError):
            _clear(draft, target)
        lock.release()
        with suppress(OSError):
            (workshop / "lock").unlink(missing_ok=True)
            workshop.rmdir()


def _publish(draft: Draft, target: Path) -> None:
    moves = {draft.history: beside(target)} if any(draft.history.iterdir()) else {}
    moves[draft.model] = target
    for folder in moves:
        for path in [*folder.rglob("*"), folder]:
            if path.is_file():  # safetensors writes files that only their owner can read
                path.chmod(folder.stat().st_mode & 0o666)
            _flush(path)
    if os.name == "nt":  # Windows won't rename a folder while its weights are mapped.
        gc.collect()
    carry_through()
    for folder, place in moves.items():
        if place.is_dir():
            place.rmdir()  # which refuses, if it has gained files meanwhile
        folder.rename(place)
        with suppress(OSError):  # So that a power cut keeps the order too.
            _flush(target.parent)


def _clear(draft: Draft, target: Path) -> None:
    """Remove a draft, with its history if that was published and the model was not."""
    if not draft.history.exists():
        with suppress(ValueError):
            if read_note(draft.model / NOTE).history == checksum_of(beside(target)):
                beside(target).rename(draft.history)
    for folder in (draft.model, draft.history):
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def writing(out: Path) -> Iterator[None]:
    """Report any failure inside, a full disk above all, as a failure to write ``out``."""
    with explained(f"cannot write {out}, and nothing was changed", OSError):
        yield


def _check_free(out: Path, target: Path, inputs: Sequence[str]) -> None:
    if target.suffix == SUFFIX:
        raise ValueError(f"`out={str(out)!r}`: names that end in {SUFFIX} are for histories")
    for name in [*inputs, *(str(beside(own)) for own in inputs)]:
        if Path(name).exists() and target.is_relative_to(Path(name).resolve()):
            raise ValueError(
                f"`out={str(out)!r}` would change the input {name}; choose a new folder"
            )
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise ValueError(f"`out={str(out)!r}` already exists; choose a new folder")
    if target == Path.cwd() or os.path.ismount(target):
        raise ValueError(
            f"`out={str(out)!r}` is in use and cannot be replaced; choose a folder inside it"
        )


def _check_history_free(out: Path, history: Path) -> None:
    """One without a model may be all that is left of the pins of a model that was moved."""
    if history.exists() and (not history.is_dir() or any(history.iterdir())):
        raise ValueError(
            f"`out={str(out)!r}`: {beside(out)} already exists, and may be the history of a model "
            "that was there. Move or delete it, or choose a new folder"
        )


def _flush(path: Path) -> None:
    if os.name == "nt" and path.is_dir():  # Windows cannot open a folder
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
