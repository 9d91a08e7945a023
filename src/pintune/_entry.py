"""The two functions that take either a module and its pins, or a folder."""

import os
from pathlib import Path
from typing import Any, overload

from torch import nn

from pintune._files import FilePath
from pintune._model.calling import Forward
from pintune._pins import storage
from pintune._pins.base import Pins, PinSet
from pintune._runtimes.serving import Serve
from pintune._tune import verification
from pintune._tune.verification import Verification
from pintune._workflow import verify as folders
from pintune._workflow.results import VerifyResult
from pintune._workflow.saved_pins import pin_sets


@overload
def verify(
    model: nn.Module,
    pins: Pins | FilePath,
    *,
    forward: Forward | None = None,
    progress: bool | None = None,
    distributed: bool = False,
    serve: Serve = None,
) -> Verification: ...
@overload
def verify(model: FilePath | None = None, pins: Any = None, **options: Any) -> VerifyResult: ...
def verify(
    model: Any = None,
    pins: Any = None,
    *,
    forward: Any = None,
    progress: Any = None,
    distributed: Any = False,
    serve: Any = None,
    **options: Any,
) -> Any:
    """Run a model on pins, and list those that don't hold. The result is true if all do.

    ``model`` is a folder, a name on the Hub or an ONNX file, and the result is a ``VerifyResult``.
    Or it is an ``nn.Module``, and the result is a ``Verification``.
    """
    if model is None or isinstance(model, str | os.PathLike):
        if forward or distributed:
            raise ValueError("forward and distributed are for a module, and not for a folder")
        return folders.verify(model, pins, serve=serve, **options)
    sets = load_pins(pins) if isinstance(pins, str | os.PathLike) else pins
    own = {"forward": forward, "progress": progress, "distributed": distributed, "serve": serve}
    return verification.verify(model, sets, **own, **options)


def load_pins(path: FilePath) -> tuple[PinSet, ...]:
    """The sets that ``save_pins`` wrote, or those of a folder that ``fix`` or ``fit`` wrote.

    A folder's pins are encoded as its own model takes them.
    """
    if Path(path).is_dir() or Path(path).suffix == ".jsonl":
        return pin_sets(Path(path))
    return storage.load_pins(path)
