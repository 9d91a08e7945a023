"""Write a checkpoint as a copy of its files, with the tensors that have changed put in."""

import json
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pintune._files import raw_bytes
from pintune._huggingface.checkpoint import optional_file

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
PIECE = 2**24  # Bytes that are compared at once.
_DTYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


@dataclass(frozen=True)
class Place:
    file: str
    start: int
    form: tuple[torch.dtype | None, tuple[int, ...]]


def copy_with_changes(model: Any, source: str, folder: Path) -> bool:
    """False, with nothing written, unless the files of ``source`` hold each tensor as it is."""
    files = _files(source)
    places = {k: v for name in files if name != INDEX for k, v in _places(name, files[name])}
    state, prefix = model.state_dict(keep_vars=True), f"{model.base_model_prefix}."
    keys = {name: name if name in places else name.removeprefix(prefix) for name in state}
    stored = [(places[keys[name]], own) for name, own in state.items() if keys[name] in places]
    fitting = all(place.form == (own.dtype, own.shape) for place, own in stored)
    if not fitting or {*state.values()} - {own for _, own in stored}:  # A tied one is there once.
        return False
    for name, path in files.items():
        shutil.copyfile(path, folder / name)
    for place, tensor in stored:
        _put(folder / place.file, place.start, tensor)
    return True


def _files(source: str) -> dict[str, Path]:
    if single := optional_file(source, WEIGHTS):
        return {WEIGHTS: single}
    if not (index := optional_file(source, INDEX)):
        return {}
    names = sorted({*json.loads(index.read_bytes())["weight_map"].values()})
    found = {name: optional_file(source, name) for name in names if Path(name).name == name}
    shards = {name: path for name, path in found.items() if path}
    return {INDEX: index, **shards} if len(shards) == len(names) else {}


def _places(name: str, path: Path) -> Iterator[tuple[str, Place]]:
    """The library doesn't tell where a tensor lies. The file starts with the size of a header."""
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        start = file.tell()
    for key, own in header.items():
        if key != "__metadata__":
            form = _DTYPES.get(own["dtype"]), tuple(own["shape"])
            yield key, Place(name, start + own["data_offsets"][0], form)


def _put(path: Path, start: int, tensor: Tensor) -> None:
    with path.open("r+b") as file:
        for number, piece in enumerate(raw_bytes(tensor).split(PIECE)):
            file.seek(start + number * PIECE)
            if file.read(len(piece)) != (data := piece.numpy().tobytes()):
                file.seek(start + number * PIECE)
                file.write(data)
