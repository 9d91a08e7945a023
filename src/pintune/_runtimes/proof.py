"""The verdict on a pin that stands for many inputs."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, eq=False)
class Proof:
    """What was found for one region. Only a proved one holds.

    Attributes:
        status: ``"proved"``, ``"counterexample"`` or ``"unknown"``.
        boxes: Into how many the region was split.
        margin: If it is proved, every input has at least this margin. For a counterexample, it
            is the margin there.
        counterexample: An input in the region on which the model was run, and failed.
        outputs: The model's for that input.
    """

    status: Literal["proved", "counterexample", "unknown"]
    boxes: int
    margin: float | None = None
    counterexample: Tensor | None = None
    outputs: Tensor | None = None
    partition: str = field(default="", repr=False)

    def __str__(self) -> str:
        boxes = f"{self.boxes:,} box{'es' * (self.boxes != 1)}"
        return {
            "proved": f"proved, in {boxes}",
            "counterexample": "broken by a counterexample",
            "unknown": f"unknown: {boxes} gave neither a proof nor a counterexample",
        }[self.status]
