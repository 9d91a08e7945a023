"""What every function of the workflow has around it while it runs."""

import difflib
import logging
import os
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pintune._errors import Caution
from pintune._formats.sources import sources
from pintune._formats.table import ReadOptions, Source
from pintune._notes import listening
from pintune._store.history import folder_of

Folder = str | os.PathLike[str]
Data = Any
"""A path, a DataFrame, a ``datasets.Dataset`` or a list of dicts."""

FILE_OPTIONS = ("encoding", "decimal", "verbatim", "no_header", "ignore")
_COLUMNS = ("text_column", "pair_column", "image_column", "label_column")
READ_OPTIONS: tuple[str, ...] = (
    *FILE_OPTIONS,
    *_COLUMNS,
    "truncate",
    "chat",
    "tokens",
    "unanswerable",
    "language",
)
READ_OPTIONS += ("max_boxes", "lowest_wins")


@dataclass(frozen=True)
class Call:
    scratch: Path
    device: Any = "cpu"
    options: ReadOptions = field(default_factory=ReadOptions)
    notes: list[str] = field(default_factory=list)

    def sources(self, data: Data, name: str) -> list[Source]:
        return sources(data, name, self.scratch)

    def source(self, data: Data, name: str) -> Source:
        if len(found := self.sources(data, name)) != 1:
            raise ValueError(f"{name} takes one file or table; got {len(found)}")
        return found[0]


@contextmanager
def calling(
    device: Any = "cpu",
    options: Mapping[str, Any] | None = None,
    known: tuple[str, ...] = READ_OPTIONS,
    **own: Any,
) -> Iterator[Call]:
    """``options`` are a caller's further keywords, which must be ``known``."""
    for name in (options or {}).keys() - set(known):
        near = "".join(f"; did you mean {n}?" for n in difflib.get_close_matches(name, known, 1))
        raise TypeError(f"unexpected keyword argument {name!r}{near}")
    read = ReadOptions.of({**(options or {}), **own})
    with tempfile.TemporaryDirectory(prefix="pintune-") as scratch, _quiet():
        call = Call(Path(scratch), device, read)
        with listening(call.notes.append):
            yield call


def named(folder: Folder, role: str = "model") -> str:
    if not isinstance(folder, str | os.PathLike):
        advice = ". Save it with save_pretrained first, or pass a module to pintune.tune"
        raise ValueError(
            f"{role} must be a folder or a name; got {type(folder).__name__}"
            + advice * hasattr(folder, "state_dict")
        )
    return folder_of(os.fspath(folder))


def history_at(history: Folder | None) -> str | None:
    return None if history is None else named(history, "history")


@contextmanager
def _quiet() -> Iterator[None]:
    """Other libraries log advice that a user can't act on. Our cautions come as notes."""
    before = logging.root.manager.disable
    logging.disable(max(before, logging.WARNING))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Caution)
            yield
    finally:
        logging.disable(before)
