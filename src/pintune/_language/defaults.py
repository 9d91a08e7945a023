"""How much of a language model a job tunes, and how much text it measures.

The harm that edits do to ordinary text adds up over edits and rounds. More blocks and more text
both lessen it, and both cost time that a few edits don't need.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from torch import nn

from pintune._language.completions import Completions
from pintune._model import parameters
from pintune._pins.base import PinSet

FEW_EDITS, MANY_EDITS = 50, 150
LEAST, MOST = (4, 3072, 256), (8, 12288, 2048)  # The effort up to the one, and from the other.


@dataclass(frozen=True)
class Effort:
    blocks: int
    tokens: int  # Of ordinary text, for the layers' inputs.
    gradient_tokens: int  # Of the same and of the edits, for gradients. These cost far more.

    @classmethod
    def of(cls, sets: Iterable[PinSet]) -> "Effort | None":
        """By the stated completions, old and new. ``None`` if ``sets`` aren't about language."""
        own = [pins for pins in sets if isinstance(pins, Completions)]
        if not own:
            return None
        edits = sum(len(pins) for pins in own if not pins.recorded)
        share = min(1, max(0, edits - FEW_EDITS) / (MANY_EDITS - FEW_EDITS))
        return cls(*(round(a + share * (b - a)) for a, b in zip(LEAST, MOST, strict=True)))


def tuned_for(
    model: nn.Module, patterns: str | Iterable[str] | None, sets: Iterable[PinSet]
) -> dict[str, nn.Parameter]:
    """The parameters that ``patterns`` name, or else the default for a job on ``sets``."""
    effort = Effort.of(sets)
    return parameters.choose(model, patterns, language_blocks=effort.blocks if effort else 0)
