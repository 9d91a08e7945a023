"""Pins as JSON Lines. The ledger's version covers this format."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from pintune._formats.cells import listed
from pintune._formats.samples import Answer, Pin
from pintune._tasks import task_type


def pin_record(pin: Pin) -> dict[str, Any]:
    sample = pin.sample
    return {
        "inputs": dict(sample.inputs),
        **asdict(pin.answer),
        **({"confidence": pin.confidence} if pin.confidence else {}),
        "recorded": pin.recorded,
        "round": pin.round,
        "source": sample.source,
        "row": sample.row,
        **({} if sample.name is None else {"name": sample.name}),
    }


def dump_pins(pins: Sequence[Pin]) -> bytes:
    records = (pin_record(p) | ({"partition": p.partition} if p.partition else {}) for p in pins)
    lines = (json.dumps(record, ensure_ascii=False) + "\n" for record in records)
    # A file name that is not valid Unicode comes out as a JSON escape.
    return "".join(lines).encode(errors="backslashreplace")


def read_pins(path: Path, kind: str, files: Mapping[str, Path]) -> list[Pin]:
    """``files`` are the folder's, by name. A key that no code here would check is refused."""
    task, pins = task_type(kind), []
    for number, line in enumerate(path.read_bytes().splitlines(), 1):
        record = json.loads(line)
        keys = "inputs", "source", "row", "recorded", "round"
        inputs, source, row, recorded, since = map(record.pop, keys)
        name, confidence = record.pop("name", None), record.pop("confidence", 0.0)
        partition = record.pop("partition", "")
        answer = _answer(record, task.answer_types)
        if answer is None or (task.input_names and set(inputs) not in task.input_names):
            raise ValueError(
                f"{path}, line {number}: this pintune cannot check a {kind} pin with "
                f"{listed([*inputs, *record])}: upgrade pintune"
            )
        home, key = task.sample_type.file_home, task.sample_type.file_key
        file = files[f"{home}/{inputs[key]}"] if key else None
        sample = task.sample_type(inputs, source, row, name, file)
        pins.append(Pin(sample, answer, recorded, since, confidence, partition))
    return pins


def _answer(record: dict[str, Any], types: Sequence[type[Answer]]) -> Answer | None:
    for answer_type in types:
        with suppress(TypeError):  # Its fields are not these keys.
            return answer_type(**{key: _frozen(value) for key, value in record.items()})
    return None


def _frozen(value: object) -> object:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value
