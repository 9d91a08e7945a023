"""The ``pintune/`` part of an output folder, as docs/folders.md describes it.

``ledger.json`` has a checksum of itself and of every other file, so that a lost or altered pin is
an error and never a smaller promise. Readers ignore keys of it that they do not know; a change that
an older reader must not ignore needs a new ``VERSION``, and every older version stays readable.
"""

import hashlib
import json
import shutil
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any

from pintune._cli.formats.cells import quoted
from pintune._cli.formats.versioned import DamagedError, read_document, write_document
from pintune._cli.store.ledger import Ledger, Round
from pintune._cli.store.pin_lines import dump_pins, read_pins
from pintune._cli.tasks import TASKS

FORMAT, VERSION = "pintune-ledger", 2
# A folder stays at version 1, for older readers, if it is of these kinds and has no confidence, no
# runtime and no conversation.
_PLAIN, _PLAIN_KINDS = 1, ("table", "text", "image", "prompt")
_HOME, _LEDGER, _PINS = "pintune", "ledger.json", "pins.jsonl"
_PIN_LISTS = ("removed", "raised")
_APART = (*_PIN_LISTS, "patch", "measures")
_ROUND_KEYS = [field.name for field in fields(Round) if field.name not in _APART]


def has_ledger(folder: str | Path) -> bool:
    """True for a damaged ledger too, which must not pass for a model without pins."""
    return Path(folder, _HOME).is_dir()


def patch_path(folder: Path, number: int) -> Path:
    """Where round ``number`` keeps its patch. Makes room for it."""
    path = folder / _HOME / _round_file(number, "patch.safetensors")
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def write_ledger(ledger: Ledger, folder: Path) -> None:
    home = folder / _HOME
    contents: dict[str, bytes | Path] = {_PINS: dump_pins(ledger.pins)}
    for number, step in enumerate(ledger.rounds, 1):
        for role in _PIN_LISTS:
            if pins := getattr(step, role):
                contents[_round_file(number, f"{role}.jsonl")] = dump_pins(pins)
        if step.patch:
            contents[_round_file(number, "patch.safetensors")] = step.patch
    stored = [*ledger.pins, *(pin for step in ledger.rounds for pin in step.removed)]
    for pin in stored:
        if pin.sample.file and (key := pin.sample.file_key):
            contents[f"{pin.sample.file_home}/{pin.sample.inputs[key]}"] = pin.sample.file
    for name, content in contents.items():
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, bytes):
            (home / name).write_bytes(content)
        elif content != home / name:
            shutil.copyfile(content, home / name)
    index = {
        "kind": ledger.kind,
        "options": dict(ledger.options),
        "rounds": [round_record(step) for step in ledger.rounds],
        "files": {name: _file_checksum(home / name) for name in contents},
    }
    promises = ledger.confidence or ledger.serve or any(pin.confidence for pin in stored)
    chats = ledger.kind == "prompt" and any("messages" in pin.sample.inputs for pin in stored)
    version = VERSION if promises or chats or ledger.kind not in _PLAIN_KINDS else _PLAIN
    write_document(home / _LEDGER, FORMAT, version, {**index, "checksum": _checksum(index)})


def round_record(step: Round) -> dict[str, Any]:
    return {key: getattr(step, key) for key in _ROUND_KEYS} | step.measure_keys


def read_ledger(folder: str | Path, read: Callable[..., list[Any]] = read_pins) -> Ledger:
    """To ``read`` pins takes their task, and so torch. Their lines are enough to count them."""
    if not has_ledger(folder):
        if not Path(folder).is_dir():
            raise ValueError(f"{folder}: no such folder")
        raise ValueError(f"{folder} has no pins: pintune fit and pintune fix write folders that do")
    home = Path(folder, _HOME)
    index = read_document(home / _LEDGER, FORMAT, VERSION)
    if index.pop("checksum", None) != _checksum(index):
        raise DamagedError(home / _LEDGER, "has been altered")
    try:
        if index["kind"] not in TASKS:
            kind = quoted(index["kind"])
            raise ValueError(f"{folder} has pins of the unknown kind {kind}: upgrade pintune")
        return _assembled(index, _checked_files(home, index["files"]), read)
    except (KeyError, TypeError, AttributeError, json.JSONDecodeError) as error:
        raise DamagedError(home / _LEDGER, f"does not describe this folder ({error})") from None


def _checked_files(home: Path, checksums: dict[str, str]) -> dict[str, Path]:
    for name, checksum in checksums.items():
        if Path(name).anchor or ".." in Path(name).parts:
            raise DamagedError(home / _LEDGER, "names a file outside the folder")
        if not (home / name).is_file():
            raise DamagedError(home / name, "is missing")
        if _file_checksum(home / name) != checksum:
            raise DamagedError(home / name, "has been altered or cut short")
    return {name: home / name for name in checksums}


def _assembled(
    index: dict[str, Any], files: dict[str, Path], read: Callable[..., list[Any]]
) -> Ledger:
    kind, rounds = index["kind"], []
    for number, record in enumerate(index["rounds"], 1):
        removed, raised = (files.get(_round_file(number, f"{key}.jsonl")) for key in _PIN_LISTS)
        rounds.append(
            Round(
                **{key: record[key] for key in _ROUND_KEYS if key in record},
                removed=read(removed, kind, files) if removed else (),
                raised=read(raised, kind, files) if raised else (),
                patch=files.get(_round_file(number, "patch.safetensors")),
                measures={key: value for key, value in record.items() if _is_measure(value)},
            )
        )
    return Ledger(kind, index["options"], read(files[_PINS], kind, files), rounds)


def _is_measure(value: object) -> bool:
    return isinstance(value, dict) and value.keys() == {"before", "after"}


def _round_file(number: int, name: str) -> str:
    return f"rounds/{number:04d}/{name}"


def _checksum(index: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(index, sort_keys=True).encode()).hexdigest()


def _file_checksum(path: Path) -> str:
    if path.suffix == ".jsonl":  # git may change its line ends on checkout
        return hashlib.sha256(path.read_bytes().replace(b"\r\n", b"\n")).hexdigest()
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()
