"""The public names. Importing them all at once registers every kind of pin."""

from pintune import control
from pintune._entry import load_pins, verify
from pintune._language.completions import Completions
from pintune._pins.base import PinSet
from pintune._pins.labels import Labels
from pintune._pins.outputs import Outputs
from pintune._pins.spans import Spans
from pintune._pins.storage import save_pins
from pintune._pins.token_labels import TokenLabels
from pintune._protect.protection import Guard, protect
from pintune._protect.selection import select_pins
from pintune._ranking.rankings import Rankings
from pintune._regions.regions import Regions
from pintune._runtimes.proof import Proof
from pintune._runtimes.serving import as_served
from pintune._solver.outcome import Reason, Status
from pintune._store.history import HistoryNotFoundError
from pintune._tune.patch import Patch
from pintune._tune.result import ConflictError, Result, TuningError
from pintune._tune.tuning import tune
from pintune._tune.verification import Verification
from pintune._workflow.diff import diff
from pintune._workflow.fit import fit
from pintune._workflow.fix import fix
from pintune._workflow.log import log, pins
from pintune._workflow.predict import predict
from pintune._workflow.results import (
    DiffResult,
    FitResult,
    FixResult,
    LogResult,
    PredictResult,
    Refusal,
    UndoResult,
    UnpinResult,
    VerifyResult,
)
from pintune._workflow.revise import undo, unpin

__all__ = [
    "Completions",
    "ConflictError",
    "DiffResult",
    "FitResult",
    "FixResult",
    "Guard",
    "HistoryNotFoundError",
    "Labels",
    "LogResult",
    "Outputs",
    "Patch",
    "PinSet",
    "PredictResult",
    "Proof",
    "Rankings",
    "Reason",
    "Refusal",
    "Regions",
    "Result",
    "Spans",
    "Status",
    "TokenLabels",
    "TuningError",
    "UndoResult",
    "UnpinResult",
    "Verification",
    "VerifyResult",
    "as_served",
    "control",
    "diff",
    "fit",
    "fix",
    "load_pins",
    "log",
    "pins",
    "predict",
    "protect",
    "save_pins",
    "select_pins",
    "tune",
    "undo",
    "unpin",
    "verify",
]
