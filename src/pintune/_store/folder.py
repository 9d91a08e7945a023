"""The files of a history, as docs/folders.md describes them.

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

from pintune._formats.cells import quoted
from pintune._formats.versioned import DamagedError, read_document, write_document
from pintune._runtimes.names import NAMED
from pintune._store.ledger import Ledger, Round
from pintune._store.pin_lines import dump_pins, read_pins
from pintune._tasks import TASKS

FORMAT, VERSION = "pintune-ledger", 5
LEDGER, PINS, REPORT = "ledger.json", "pins.jsonl", "report.html"
GUIDES = "guides.json"
_PIN_LISTS = ("removed", "raised")
_APART = (*_PIN_LISTS, "patch", "exports", "measures", "guides")
_ROUND_KEYS = [field.name for field in fields(Round) if field.name not in _APART]


def patch_path(home: Path, number: int) -> Path:
    """Where round ``number`` keeps its patch. Makes room for it."""
    path = home / _round_file(number, "patch.safetensors")
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def memo_path(home: Path, number: int, runtime: str) -> Path:
    return patch_path(home, number).with_name(f"earlier.{runtime}")


def write_ledger(ledger: Ledger, home: Path) -> str:
    """Returns its checksum, which covers every file."""
    contents: dict[str, bytes | Path] = {PINS: dump_pins(ledger.pins)}
    for number, step in enumerate(ledger.rounds, 1):
        for role in _PIN_LISTS:
            if pins := getattr(step, role):
                contents[_round_file(number, f"{role}.jsonl")] = dump_pins(pins)
        if step.guides:
            contents[_round_file(number, GUIDES)] = json.dumps([*step.guides]).encode()
        if step.patch:
            contents[_round_file(number, "patch.safetensors")] = step.patch
        for runtime, memo in step.exports.items():
            contents[_round_file(number, f"earlier.{runtime}")] = memo
    for pin in ledger.every_pin:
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
        "files": {name: file_checksum(home / name) for name in contents},
    }
    write_document(home / LEDGER, FORMAT, VERSION, {**index, "checksum": _checksum(index)})
    return _checksum(index)


def checksum_of(home: Path) -> str | None:
    """As it is stated. ``read_ledger`` checks it."""
    return read_document(home / LEDGER, FORMAT, VERSION).get("checksum")


def round_record(step: Round) -> dict[str, Any]:
    return {key: getattr(step, key) for key in _ROUND_KEYS} | dict(step.measures)


def read_ledger(home: Path, read: Callable[..., list[Any]] = read_pins) -> Ledger:
    """To ``read`` pins takes their task, and so torch. Their lines are enough to count them."""
    index = read_document(home / LEDGER, FORMAT, VERSION)
    if index.pop("checksum", None) != _checksum(index):
        raise DamagedError(home / LEDGER, "has been altered")
    try:
        if index["kind"] not in TASKS:
            kind = quoted(index["kind"])
            raise ValueError(f"{home} has pins of the unknown kind {kind}: upgrade pintune")
        return _assembled(index, _checked_files(home, index["files"]), read)
    except (KeyError, TypeError, AttributeError, json.JSONDecodeError) as error:
        raise DamagedError(home / LEDGER, f"does not describe this folder ({error})") from None


def _checked_files(home: Path, checksums: dict[str, str]) -> dict[str, Path]:
    for name, checksum in checksums.items():
        if Path(name).anchor or ".." in Path(name).parts:
            raise DamagedError(home / LEDGER, "names a file outside the folder")
        if not (home / name).is_file():
            raise DamagedError(home / name, "is missing")
        if file_checksum(home / name) != checksum:
            raise DamagedError(home / name, "has been altered or cut short")
    return {name: home / name for name in checksums}


def _assembled(
    index: dict[str, Any], files: dict[str, Path], read: Callable[..., list[Any]]
) -> Ledger:
    kind, rounds = index["kind"], []
    for number, record in enumerate(index["rounds"], 1):
        removed, raised = (files.get(_round_file(number, f"{key}.jsonl")) for key in _PIN_LISTS)
        guides = files.get(_round_file(number, GUIDES))
        memos = {name: files.get(_round_file(number, f"earlier.{name}")) for name in NAMED}
        rounds.append(
            Round(
                **{key: record[key] for key in _ROUND_KEYS if key in record},
                removed=read(removed, kind, files) if removed else (),
                raised=read(raised, kind, files) if raised else (),
                patch=files.get(_round_file(number, "patch.safetensors")),
                exports={name: memo for name, memo in memos.items() if memo},
                guides=json.loads(guides.read_bytes()) if guides else (),
                measures={key: value for key, value in record.items() if _is_measure(value)},
            )
        )
    return Ledger(kind, index["options"], read(files[PINS], kind, files), rounds)


def _is_measure(value: object) -> bool:
    return isinstance(value, dict) and value.keys() == {"before", "after"}


def _round_file(number: int, name: str) -> str:
    return f"rounds/{number:04d}/{name}"


def _checksum(index: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(index, sort_keys=True).encode()).hexdigest()


def file_checksum(path: Path) -> str:
    if path.suffix == ".jsonl":  # git may change its line ends on checkout
        return hashlib.sha256(path.read_bytes().replace(b"\r\n", b"\n")).hexdigest()
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()
