"""Pins as JSON Lines. The ledger's version covers this format."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from pintune._cli.formats.pins import Answer, Completion, Label, Pin, Sample, Tags, Value


def pin_record(pin: Pin) -> dict[str, Any]:
    sample = pin.sample
    return {
        "inputs": dict(sample.inputs),
        **asdict(pin.answer),
        "recorded": pin.recorded,
        "round": pin.round,
        "source": sample.source,
        "row": sample.row,
        **({} if sample.name is None else {"name": sample.name}),
    }


def dump_pins(pins: Sequence[Pin]) -> bytes:
    lines = (json.dumps(pin_record(pin), ensure_ascii=False) + "\n" for pin in pins)
    # A file name that is not valid Unicode comes out as a JSON escape.
    return "".join(lines).encode(errors="backslashreplace")


def parse_pins(content: bytes, images: dict[str, Path] | None) -> list[Pin]:
    """``images`` has the stored image files by name, if the pins are on images."""
    pins = []
    for line in content.splitlines():
        record = json.loads(line)
        inputs = record["inputs"]
        picture = None if images is None else images[inputs["image"]]
        sample = Sample(inputs, record["source"], record["row"], record.get("name"), picture)
        pins.append(Pin(sample, _answer(record), record["recorded"], record["round"]))
    return pins


def _answer(record: dict[str, Any]) -> Answer:
    if "completion" in record:
        tokens = record["tokens"] and tuple(record["tokens"])
        return Completion(record["completion"], record["end"], record["subject"], tokens)
    if "value" in record:
        return Value(record["value"], record["tolerance"])
    if "labels" in record:
        return Tags(tuple(record["labels"]))
    return Label(record["label"], record["index"])
