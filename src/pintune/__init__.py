"""Teach a trained model new samples while the samples you pin keep their answers."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pintune import control
    from pintune import sklearn as sklearn
    from pintune import transformers as transformers
    from pintune._language.completions import Completions
    from pintune._loading import load_pins
    from pintune._pins.base import PinSet
    from pintune._pins.labels import Labels
    from pintune._pins.outputs import Outputs
    from pintune._pins.rankings import Rankings
    from pintune._pins.spans import Spans
    from pintune._pins.storage import save_pins
    from pintune._pins.token_labels import TokenLabels
    from pintune._protect.protection import Guard, protect
    from pintune._protect.selection import select_pins
    from pintune._runtimes.serving import as_served
    from pintune._solver.outcome import Reason, Status
    from pintune._tune.patch import Patch
    from pintune._tune.result import ConflictError, Result, TuningError
    from pintune._tune.tuning import tune
    from pintune._tune.verification import verify

__version__ = "0.1.0"

__all__ = [
    "Completions",
    "ConflictError",
    "Guard",
    "Labels",
    "Outputs",
    "Patch",
    "PinSet",
    "Rankings",
    "Reason",
    "Result",
    "Spans",
    "Status",
    "TokenLabels",
    "TuningError",
    "as_served",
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
    "Completions": "_language.completions",
    "ConflictError": "_tune.result",
    "Guard": "_protect.protection",
    "Labels": "_pins.labels",
    "Outputs": "_pins.outputs",
    "Patch": "_tune.patch",
    "PinSet": "_pins.base",
    "Rankings": "_pins.rankings",
    "Reason": "_solver.outcome",
    "Result": "_tune.result",
    "Spans": "_pins.spans",
    "Status": "_solver.outcome",
    "TokenLabels": "_pins.token_labels",
    "TuningError": "_tune.result",
    "as_served": "_runtimes.serving",
    "load_pins": "_loading",
    "protect": "_protect.protection",
    "save_pins": "_pins.storage",
    "select_pins": "_protect.selection",
    "tune": "_tune.tuning",
    "verify": "_tune.verification",
}
# They need packages that may not be installed, so `import *` leaves them out.
_OPTIONAL = ("sklearn", "transformers")


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        # All at once, so that every kind of pin is registered.
        for own, home in _HOMES.items():
            globals()[own] = getattr(importlib.import_module(f"pintune.{home}"), own)
        return globals()[name]
    if name in __all__ or name in _OPTIONAL:
        return importlib.import_module(f"pintune.{name}")
    raise AttributeError(f"module 'pintune' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
