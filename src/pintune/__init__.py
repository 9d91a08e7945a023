"""Teach a trained model new samples while the samples you pin keep their answers."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pintune import control
    from pintune._api.patch import Patch
    from pintune._api.result import Result
    from pintune._api.tuning import tune
    from pintune._api.verification import verify
    from pintune._errors import ConflictError, TuningError
    from pintune._pins.labels import Labels
    from pintune._pins.outputs import Outputs
    from pintune._pins.storage import load_pins, save_pins
    from pintune._solver.outcome import Status

__version__ = "0.1.0"

__all__ = [
    "ConflictError",
    "Labels",
    "Outputs",
    "Patch",
    "Result",
    "Status",
    "TuningError",
    "control",
    "load_pins",
    "save_pins",
    "tune",
    "verify",
]

# Names load on first use, so that the command line starts without torch.
_HOMES = {
    "ConflictError": "_errors",
    "Labels": "_pins.labels",
    "Outputs": "_pins.outputs",
    "Patch": "_api.patch",
    "Result": "_api.result",
    "Status": "_solver.outcome",
    "TuningError": "_errors",
    "load_pins": "_pins.storage",
    "save_pins": "_pins.storage",
    "tune": "_api.tuning",
    "verify": "_api.verification",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"pintune.{_HOMES[name]}"), name)
    if name in __all__:
        return importlib.import_module(f"pintune.{name}")
    raise AttributeError(f"module 'pintune' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
