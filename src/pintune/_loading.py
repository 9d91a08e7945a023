"""Pins from either of the places that store them."""

from pathlib import Path

from pintune._files import FilePath
from pintune._pins import storage
from pintune._pins.base import PinSet


def load_pins(path: FilePath) -> tuple[PinSet, ...]:
    """The sets that ``save_pins`` wrote, or those of a folder that the command line wrote.

    A folder's pins are encoded as its own model takes them.
    """
    if Path(path).is_dir() or Path(path).suffix == ".jsonl":
        from pintune._cli.operations.tensors import pin_sets

        return pin_sets(Path(path))
    return storage.load_pins(path)
