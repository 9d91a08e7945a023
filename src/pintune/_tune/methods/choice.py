"""Which method a call gets. A kind of pin names its own with ``@method_of.register``."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import singledispatch

from torch import nn

from pintune._checks import require_between
from pintune._pins.base import Pins, PinSet, as_sets
from pintune._tune.methods.base import Method
from pintune._tune.methods.least_harm import LeastHarmMethod
from pintune._tune.problem import Choice

USUAL_REACH = 0.5


@dataclass(frozen=True)
class Request:
    """A call's pins and model, and what its user said about the method."""

    model: nn.Module
    sets: Sequence[PinSet]
    config: Method = field(default_factory=Method)
    reach: float | None = None
    confidence: float | None = None

    @property
    def method(self) -> Method:
        require_between("reach", self.reach, 0, 1)
        found = (method_of(pins, self) for pins in self.sets)
        return next(filter(None, found), None) or self.usual()

    @property
    def has_dial(self) -> bool:
        """Whether a lower reach makes a gentler change of the same sort."""
        stated = self.config.headroom is not None or self.config.shrink
        return not stated and all(pins._probabilistic for pins in self.sets if len(pins))

    def usual(self, gentle: type[Method] = LeastHarmMethod) -> Method:
        """The least harm where every answer has a probability, and else the least change."""
        config, sets = self.config, [pins for pins in self.sets if len(pins)]
        if other := next((pins for pins in sets if not pins._probabilistic), None):
            if config.variations or self.reach:
                raise ValueError(f"reach and vary have no meaning for {type(other).__name__}")
            return config
        unsaid = self.reach is None and config.headroom is None and not config.shrink
        reach, aim = USUAL_REACH if unsaid else self.reach or 0, config.headroom or 0
        wide, varied = (
            any(aim > pins.headroom for pins in sets),
            config.variations and self.reach != 0,
        )
        if not (reach or wide or varied or self.confidence or config.guidance):
            return config
        return config.extended(gentle, reach=reach, aim=aim, headroom=None)

    def without_reference(self, choose: Choice, gentle: type[Method] = LeastHarmMethod) -> Method:
        """The usual method on other parameters, for a kind whose inputs are not tensors."""
        if self.config.reference is not None:
            raise ValueError("reference: this kind of pin takes none; record pins on those inputs")
        return replace(self.usual(gentle), choose=choose)


@singledispatch
def method_of(pins: PinSet, request: Request) -> Method | None:
    return None


def default_method(
    model: nn.Module,
    learn: Pins,
    keep: Pins = None,
    config: Method | None = None,
    reach: float | None = None,
    confidence: float | None = None,
) -> Method:
    sets = as_sets(learn, "learn") + as_sets(keep, "keep")
    return Request(model, sets, config or Method(), reach, confidence).method
