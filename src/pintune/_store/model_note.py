"""``pintune.json``: all that a model's folder says of its pins. It has none of the user's data."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from pintune._formats.versioned import DamagedError, read_document, write_document
from pintune._runtimes.names import NAMED
from pintune._store.folder import file_checksum
from pintune._store.ledger import Ledger

NOTE, FORMAT, VERSION = "pintune.json", "pintune-note", 1
# The ledger's options that running the model needs. The others name the user's columns.
_SETTINGS = {"chat", "tokens", "truncate", "unanswerable"}
_SETTINGS |= {"confidence", "header", "lowest_wins", "serve", "tolerance"}


@dataclass(frozen=True)
class ModelNote:
    pins: int
    history: str
    """The checksum of its ledger."""
    kind: str
    settings: Mapping[str, Any]
    exports: Mapping[str, str]
    """The checksums of the files that runtimes wrote,"""
    weights: Mapping[str, str]
    """and if there are any, of the weights that they were made from."""

    @property
    def ledger(self) -> Ledger:
        """How to run the model where its history isn't at hand."""
        return Ledger(self.kind, self.settings)

    def vouches_for(self, folder: Path, file: str) -> bool:
        """Whether ``file`` was exported from the weights that are in ``folder`` now."""
        same = self.exports.get(file) == file_checksum(folder / file)
        return same and self.weights == _weights(folder)


def write_note(ledger: Ledger, history: str, folder: Path) -> None:
    settings = {k: v for k, v in ledger.options.items() if k in _SETTINGS}
    exports = {file: file_checksum(folder / file) for file in exports_in(folder).values()}
    weights = _weights(folder) if exports else {}
    note = ModelNote(len(ledger.pins), history, ledger.kind, settings, exports, weights)
    write_document(folder / NOTE, FORMAT, VERSION, asdict(note))


def read_note(path: Path) -> ModelNote:
    try:
        return ModelNote(**read_document(path, FORMAT, VERSION))
    except TypeError:
        raise DamagedError(path, f"is not a {FORMAT} file") from None


def exports_in(folder: Path) -> dict[str, str]:
    """By runtime, the file that ``folder`` has for it."""
    return {name: own.file for name, own in NAMED.items() if (folder / own.file).is_file()}


def _weights(folder: Path) -> dict[str, str]:
    files = sorted(folder.rglob("*model*.safetensors"))
    return {path.relative_to(folder).as_posix(): file_checksum(path) for path in files}
