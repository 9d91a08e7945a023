"""A model's name stands for a folder or, failing that, for a repository on the Hub."""

import re
from collections.abc import Sequence
from pathlib import Path

from transformers.utils import cached_file

_HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?")


def check_name(name: str, configs: Sequence[str]) -> None:
    """Refuse what cannot be a model, without asking the Hub. A folder has one of ``configs``."""
    path = Path(name)
    if path.is_file():
        raise ValueError(f"{name} is a file; a model is a folder, or a name on the Hub")
    if path.is_dir():
        if not any((path / file).is_file() for file in configs):
            raise ValueError(f"{name} is not a model: it has no {configs[0]}")
    elif not _HUB_NAME.fullmatch(name):
        raise ValueError(f"{name}: no such folder")


def optional_file(name: str, file: str) -> Path | None:
    found = cached_file(
        name,
        file,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
    )
    return Path(found) if found else None
