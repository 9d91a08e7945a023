"""Pins in a file."""

import torch
from torch import Tensor

from pintune import _files
from pintune._inputs.inputs import Inputs, Streamed
from pintune._pins.base import KINDS, Pins, PinSet, as_sets, with_confidence

VERSION = 4
MOST_STREAMED_BYTES = 2**30  # A file is put together in memory.


def save_pins(pins: Pins, path: _files.FilePath) -> None:
    """Write a set, or a list of sets, to one safetensors file. It contains the inputs."""
    sets, tensors = [], dict[str, Tensor]()
    for i, item in enumerate(as_sets(pins, "pins")):
        inputs = item._inputs
        if item.kind is None:
            raise ValueError(f"{type(item).__name__} can't be saved: give the class a `kind`")
        if isinstance(inputs, Streamed) and inputs.nbytes > MOST_STREAMED_BYTES:
            raise ValueError(
                f"set {i} is streamed, and its inputs have {inputs.nbytes:,} bytes: more than the "
                f"{MOST_STREAMED_BYTES:,} that can be saved. Keep its source, and pin that again"
            )
        extras = item._extras()
        arrays = {name: own.clone() for name, own in extras.items() if isinstance(own, Tensor)}
        lists = {name: own for name, own in extras.items() if name not in arrays}
        tensors |= {f"{i}.{name}": own for name, own in arrays.items()}
        sets.append(
            {
                "kind": item.kind,
                "settings": item.settings() | lists | {"recorded": item.recorded},
                "structure": inputs.structure,
                "keys": inputs.keys,
                "leaves": len(inputs.leaves),
                "tensors": [*arrays],
            }
        )
        tensors[f"{i}.y"] = item.y.clone()
        tensors |= {f"{i}.x.{j}": leaf for j, leaf in enumerate(inputs.take(slice(None)))}
        if item.confidence.any():
            tensors[f"{i}.confidence"] = item.confidence.clone()
    _files.save(path, "pins", VERSION, sets, tensors)


def load_pins(path: _files.FilePath) -> tuple[PinSet, ...]:
    """The sets that ``save_pins`` wrote."""
    sets = []
    with _files.opened(path, "pins", VERSION) as (body, tensors):
        for i, entry in enumerate(body):
            leaves = tuple(tensors[f"{i}.x.{j}"] for j in range(entry["leaves"]))
            index = torch.arange(len(leaves[0]))
            inputs = Inputs(leaves, entry["structure"], tuple(entry["keys"]), index)
            if entry["kind"] not in KINDS:
                raise ValueError(
                    f"it has pins of the kind {entry['kind']!r}; "
                    "import the class that defines it first, or upgrade pintune"
                )
            recorded = entry["settings"].pop("recorded")
            arrays = {name: tensors[f"{i}.{name}"] for name in entry.get("tensors", ())}
            settings = entry["settings"] | arrays
            sets.append(KINDS[entry["kind"]]._restore(inputs, tensors[f"{i}.y"], **settings))
            sets[-1].recorded = recorded
            if (confidence := tensors.get(f"{i}.confidence")) is not None:
                if not sets[-1]._checks_confidence:
                    raise ValueError(f"set {i} promises a confidence that its kind can't check")
                sets[-1] = with_confidence(sets[-1], confidence)
    return tuple(sets)
