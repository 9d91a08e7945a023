"""Pins on every input in a box."""

import copy
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pintune import _files
from pintune._inputs.arrays import as_samples
from pintune._inputs.inputs import Inputs
from pintune._model.calling import Caller
from pintune._model.evaluator import Evaluator
from pintune._model.precision import HALVES
from pintune._model.probe import Traits
from pintune._pins.base import Clearance, PinSet
from pintune._pins.labels import Labels
from pintune._regions import arguments
from pintune._regions.answers import FORMS, Clauses
from pintune._regions.proofs.conditions import Conditions
from pintune._regions.proofs.network import Network
from pintune._regions.proofs.proving import Claim
from pintune._regions.proofs.subject import Subject, require_room, usual_budget
from pintune._regions.prover import FAILED, UNKNOWN, Prover
from pintune._regions.vnnlib import read_property
from pintune._runtimes.base import Runtime


class Regions(PinSet):
    """Pins that hold when it is proved that every input from ``low`` to ``high`` gets an answer.

    Give exactly one of ``y``, ``allowed`` and ``within``.

    Args:
        low: The lower corners of the boxes, ``(regions, ...)``, each shaped like one input.
        high: Their upper corners.
        y: A class for each region, or one for all. Its logit must be the largest.
        allowed: For each region, a list of the classes that it may get. Or a boolean matrix.
        within: A pair of lower and upper bounds on the outputs. Each is a number, or has one for
            each output, or a row of those for each region. A bound may be infinite.
        max_boxes: The budget of a proof: into how many boxes it may split a region. By default
            there are fewer for a larger network, and at most a million.
    """

    kind = "regions"
    _sets_of_inputs = True

    def __init__(
        self,
        low: Any,
        high: Any,
        y: Any = None,
        *,
        allowed: Any = None,
        within: Any = None,
        max_boxes: int | None = None,
    ) -> None:
        low, high = arguments.boxes(low, high)
        form, y = arguments.answers(len(low), y, allowed, within)
        self._set(low, high, y, form, max_boxes)

    def _set(
        self,
        low: Tensor,
        high: Tensor,
        y: Tensor,
        form: str,
        max_boxes: int | None = None,
        partitions: Sequence[str] = (),
    ) -> None:
        # The solver and the probes see the centres. Only the runtime sees more.
        self._inputs, self.y, self.recorded = Inputs.of((low + high) / 2), y, False
        self.low, self.high, self._form = low, high, FORMS[form]
        self.max_boxes = arguments.budget(max_boxes)
        # Subsets share the list, so that a proof helps whichever of them is checked next.
        self._partitions, self._slots = [*partitions] or [""] * len(y), torch.arange(len(y))

    @classmethod
    def around(cls, x: Any, y: Any, radius: Any, *, clip: Any = None, **options: Any) -> "Regions":
        """The inputs that differ from a row of ``x`` by at most ``radius`` in each entry.

        ``radius`` is a number, or is shaped like one input or like ``x``. ``clip`` is a pair of
        limits, such as ``(0, 1)`` for pixels. With ``y=None``, give ``allowed`` or ``within``.
        """
        return cls(*arguments.ball(as_samples(x, "x"), radius, clip), y, **options)

    @classmethod
    def from_vnnlib(
        cls,
        path: _files.FilePath,
        *,
        shape: Sequence[int] | None = None,
        max_boxes: int | None = None,
    ) -> "Regions":
        """The regions of a VNN-LIB file, in which the outputs that it states must never occur.

        ``shape`` is that of one input, if the model takes no flat vectors.
        """
        low, high, y = read_property(path)
        if shape is not None and math.prod(shape) != low.shape[1]:
            raise ValueError(f"{path} has {low.shape[1]:,} inputs, which don't fill {tuple(shape)}")
        low, high = (own.view(len(own), *(shape or [-1])) for own in (low, high))
        return cls._of_clauses(low, high, y, max_boxes)

    @classmethod
    def _of_clauses(cls, low: Tensor, high: Tensor, y: Tensor, most: int | None) -> "Regions":
        return cls._restore(None, y, low=low, high=high, form=Clauses.name, max_boxes=most)

    @classmethod
    def _restore(cls, inputs: Inputs | None, y: Tensor, **settings: Any) -> "Regions":
        regions, boxes = object.__new__(cls), (settings.pop("low"), settings.pop("high"))
        regions._set(*arguments.boxes(*boxes), y, **settings)
        return regions

    def settings(self) -> dict[str, Any]:
        return {"form": self._form.name, "max_boxes": self.max_boxes}

    def _extras(self) -> dict[str, Any]:
        partitions = [self._partitions[slot] for slot in self._slots.tolist()]
        return {"low": self.low, "high": self.high, "partitions": partitions}

    @property
    def _fields(self) -> tuple[str, ...]:
        return (*super()._fields, "low", "high", "_slots")

    def _conditions(self, rows: Tensor, outputs: int) -> Conditions:
        return self._form.conditions(self.y[rows], outputs)

    def margins(self, outputs: Tensor, y: Tensor) -> Tensor:
        """``(samples, clauses)``, of one input of each region."""
        conditions = self._form.conditions(y, outputs[0].numel())
        return conditions.by_clause(conditions.values(outputs.reshape(len(y), -1)))[0]

    def _bind(self, traits: Traits) -> "Regions":
        if traits.dtype in HALVES:
            raise ValueError(f"a region is proved in float32 or float64, and not in {traits.dtype}")
        self._form.check(self.y, math.prod(traits.shape))
        return copy.copy(self)

    def _clearance(self, traits: Traits, headroom: float | None) -> Clearance:
        """A proof has allowed for all noise. A kept region that is unknown is mended."""
        least = -2 * FAILED
        return Clearance(2 * least, 2 * least, least, forgiven=-2 * UNKNOWN)

    def _runtime(self, call: Caller) -> Runtime:
        return Prover()

    def _require_servable(self, runtime: str) -> None:
        raise ValueError(
            f"a region is proved on the model's own layers, and not in {runtime}; pass "
            "`serve='none'`, or leave it out"
        )

    def _agrees(self, row: int, other: PinSet, other_row: int, *, strict: bool) -> bool:
        return True  # Its own search for clashes looks at more than equal centres.

    def _record(self, call: Caller, x: Any) -> PinSet:
        if self._form.ends(self.y) == {1}:
            return Labels.record(call.model, x, forward=call.forward)
        return super()._record(call, x)

    def _subject(self, evaluator: Evaluator) -> Subject:
        call = evaluator.call
        example = call.placed(self._inputs.take(slice(1))[0], evaluator.traits.cast)

        def run(batch: Tensor) -> Tensor:
            return call.run(self, len(batch), batch)

        return Subject(call.model, run, example, partial(self._served, call))

    def _served(self, call: Caller, x: Tensor) -> Tensor:
        return call.run(self, 1, x)

    def _samples(self, row: int) -> Tensor:
        low, high = self.low[row].flatten(), self.high[row].flatten()
        shares = torch.rand(3, len(low), generator=torch.Generator().manual_seed(row)).double()
        return low + (high - low) * torch.cat([shares[:2].round(), shares[2:]])

    def _claim(self, row: int, network: Network) -> Claim:
        low, high = self.low[row].reshape(1, -1), self.high[row].reshape(1, -1)
        require_room(network, free := int((high > low).sum()))
        if network.sizes[-1] == 1 and self._form.name in ("label", "allowed") and network.squashed:
            raise ValueError(
                "a single output decides by its sign, and this one is a sigmoid's; pass "
                "within=(0.5, inf) for class 1, or within=(-inf, 0.5) for class 0"
            )
        conditions = self._conditions(torch.tensor([row]), network.sizes[-1])
        budget = self.max_boxes or usual_budget(network, free)
        return Claim(low, high, conditions, budget, self._partitions[self._slots[row]])

    def _resume(self, partitions: Sequence[str]) -> None:
        self._partitions, self._slots = [*partitions], torch.arange(len(self))

    def _remember(self, row: int, partition: str) -> None:
        self._partitions[self._slots[row]] = partition
