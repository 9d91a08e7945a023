"""Write a folder so that it appears whole or not at all."""

import gc
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from pintune._cli.formats.foreign import explained
from pintune._cli.interrupts import carry_through


@contextmanager
def staged(out: Path, inputs: Sequence[str] = ()) -> Iterator[Path]:
    """An empty folder that becomes ``out`` if the block ends well, and vanishes otherwise.

    It lies beside ``out``, so that one rename publishes it. A killed process leaves it behind,
    and the next run for the same ``out`` clears it away: the lock tells it from one in use.
    """
    with writing(out):
        target = out.resolve()
    _check_free(out, target, inputs)
    workshop = target.with_name(f".{target.name}.partial")
    draft, lock = workshop / "folder", FileLock(workshop / "lock")
    with writing(out):
        workshop.mkdir(parents=True, exist_ok=True)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise ValueError(f"another pintune command is writing {out}") from None
    try:
        with writing(out):
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir()
        yield draft
        with writing(out):
            for path in [*draft.rglob("*"), draft]:
                if path.is_file():  # safetensors writes files that only their owner can read
                    path.chmod(draft.stat().st_mode & 0o666)
                _flush(path)
            if os.name == "nt":  # Windows won't rename a folder while its weights are mapped.
                gc.collect()
            carry_through()
            if target.is_dir():
                target.rmdir()  # which refuses, if it has gained files meanwhile
            draft.rename(target)
        with suppress(OSError):
            _flush(target.parent)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
        lock.release()
        with suppress(OSError):
            (workshop / "lock").unlink(missing_ok=True)
            workshop.rmdir()


@contextmanager
def writing(out: Path) -> Iterator[None]:
    """Report any failure inside, a full disk above all, as a failure to write ``out``."""
    with explained(f"cannot write {out}, and nothing was changed", OSError):
        yield


def _check_free(out: Path, target: Path, inputs: Sequence[str]) -> None:
    for name in inputs:
        if Path(name).exists() and target.is_relative_to(Path(name).resolve()):
            raise ValueError(f"--out {out} would change the input {name}; choose a new folder")
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise ValueError(f"--out {out} already exists; choose a new folder")
    if target == Path.cwd() or os.path.ismount(target):
        raise ValueError(f"--out {out} is in use and cannot be replaced; choose a folder inside it")


def _flush(path: Path) -> None:
    if os.name == "nt" and path.is_dir():  # Windows cannot open a folder
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
