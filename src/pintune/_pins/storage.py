"""Pins in a file."""

import torch

from pintune import _files
from pintune._inputs.inputs import Inputs, Streamed
from pintune._language.completions import Completions
from pintune._pins.base import Pins, PinSet, as_sets
from pintune._pins.labels import Labels
from pintune._pins.outputs import Outputs

VERSION = 1
MOST_STREAMED_BYTES = 2**30  # A file is put together in memory.
KINDS: dict[str, type[PinSet]] = {"labels": Labels, "outputs": Outputs, "completions": Completions}


def save_pins(pins: Pins, path: _files.FilePath) -> None:
    """Write a set, or a list of sets, to one safetensors file. It contains the inputs."""
    sets, tensors = [], {}
    for i, item in enumerate(as_sets(pins, "pins")):
        inputs = item._inputs
        if isinstance(inputs, Streamed) and inputs.nbytes > MOST_STREAMED_BYTES:
            raise ValueError(
                f"set {i} is streamed, and its inputs have {inputs.nbytes:,} bytes: more than the "
                f"{MOST_STREAMED_BYTES:,} that can be saved. Keep its source, and pin that again"
            )
        sets.append(
            {
                "kind": next(name for name, kind in KINDS.items() if isinstance(item, kind)),
                "settings": item._settings(),
                "structure": inputs.structure,
                "keys": inputs.keys,
                "leaves": len(inputs.leaves),
            }
        )
        tensors[f"{i}.y"] = item.y.clone()
        tensors |= {f"{i}.x.{j}": leaf for j, leaf in enumerate(inputs.take(slice(None)))}
    _files.save(path, "pins", VERSION, sets, tensors)


def load_pins(path: _files.FilePath) -> tuple[PinSet, ...]:
    """The sets that ``save_pins`` wrote."""
    sets = []
    with _files.opened(path, "pins", VERSION) as (body, tensors):
        for i, entry in enumerate(body):
            leaves = tuple(tensors[f"{i}.x.{j}"] for j in range(entry["leaves"]))
            index = torch.arange(len(leaves[0]))
            inputs = Inputs(leaves, entry["structure"], tuple(entry["keys"]), index)
            sets.append(
                KINDS[entry["kind"]]._restore(inputs, tensors[f"{i}.y"], **entry["settings"])
            )
    return tuple(sets)
