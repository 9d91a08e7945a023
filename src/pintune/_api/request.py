"""The options of ``tune``."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from pintune._model.budget import DEFAULT_BYTES
from pintune._model.calling import Forward
from pintune._pins.base import Pins

METRICS = ("whitened", "euclidean")


@dataclass(frozen=True)
class Request:
    params: str | Iterable[str] | None = None
    metric: str = "whitened"
    holdout: Pins = None
    reference: Any = None
    replace: bool = False
    forward: Forward | None = None
    progress: bool | None = None
    headroom: float | None = None
    shrink: bool = False
    memory: int = DEFAULT_BYTES
    distributed: bool = False
    confirm: bool = True  # If not, the caller runs every pin on the whole model.

    def __post_init__(self) -> None:
        if self.metric not in METRICS:
            raise ValueError(f"metric must be one of {METRICS}, not {self.metric!r}")
        if self.headroom is not None and not 0 <= self.headroom < math.inf:
            raise ValueError(f"headroom must be zero or a positive number, not {self.headroom}")
