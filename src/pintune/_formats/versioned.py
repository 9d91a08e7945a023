"""JSON documents that say which format and version they are."""

import json
from pathlib import Path
from typing import Any


class DamagedError(ValueError):
    def __init__(self, path: Path, problem: str) -> None:
        super().__init__(
            f"{path} is damaged: it {problem}. Restore the folder from a copy, or go on from an "
            "earlier round's folder"
        )


def write_document(path: Path, name: str, version: int, content: dict[str, Any]) -> None:
    document = {"format": name, "version": version, **content}
    path.write_text(json.dumps(document, indent=2) + "\n", encoding="utf-8")


def read_document(path: Path, name: str, newest: int) -> dict[str, Any]:
    """The content, without the format and the version."""
    try:
        document = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise DamagedError(path, "is missing") from None
    except (ValueError, RecursionError):
        raise DamagedError(path, "is not valid JSON") from None
    known = isinstance(document, dict) and document.pop("format", None) == name
    if not known or not isinstance(version := document.pop("version", None), int):
        raise DamagedError(path, f"is not a {name} file")
    if version > newest:
        raise ValueError(
            f"{path} has format version {version}, and this pintune reads up to version {newest}: "
            "upgrade pintune"
        )
    return document
