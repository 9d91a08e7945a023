"""Teach a trained model new samples while the samples you pin keep their answers."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pintune import control
    from pintune import sklearn as sklearn
    from pintune import transformers as transformers
    from pintune._api.patch import Patch
    from pintune._api.protection import Guard, protect
    from pintune._api.result import Result
    from pintune._api.selection import select_pins
    from pintune._api.tuning import tune
    from pintune._api.verification import verify
    from pintune._errors import ConflictError, TuningError
    from pintune._pins.completions import Completions
    from pintune._pins.labels import Labels
    from pintune._pins.outputs import Outputs
    from pintune._pins.storage import load_pins, save_pins
    from pintune._solver.outcome import Status

__version__ = "0.1.0"

__all__ = [
    "Completions",
    "ConflictError",
    "Guard",
    "Labels",
    "Outputs",
    "Patch",
    "Result",
    "Status",
    "TuningError",
    "control",
    "load_pins",
    "protect",
    "save_pins",
    "select_pins",
    "tune",
    "verify",
]

# Names load on first use, so that the command line starts without torch.
_HOMES = {
    "Completions": "_pins.completions",
    "ConflictError": "_errors",
    "Guard": "_api.protection",
    "Labels": "_pins.labels",
    "Outputs": "_pins.outputs",
    "Patch": "_api.patch",
    "Result": "_api.result",
    "Status": "_solver.outcome",
    "TuningError": "_errors",
    "load_pins": "_pins.storage",
    "protect": "_api.protection",
    "save_pins": "_pins.storage",
    "select_pins": "_api.selection",
    "tune": "_api.tuning",
    "verify": "_api.verification",
}
# They need packages that may not be installed, so `import *` leaves them out.
_OPTIONAL = ("sklearn", "transformers")


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"pintune.{_HOMES[name]}"), name)
    if name in __all__ or name in _OPTIONAL:
        return importlib.import_module(f"pintune.{name}")
    raise AttributeError(f"module 'pintune' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
