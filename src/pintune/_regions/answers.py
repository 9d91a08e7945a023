"""The forms in which a region's answer is given. Each is a tensor with a row for each region."""

import math
from abc import ABC, abstractmethod
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad

from pintune._regions.proofs.conditions import Conditions

MOST_ENTRIES = 2**24  # Of one region's conditions.


class Form(ABC):
    name: ClassVar[str]

    @abstractmethod
    def check(self, y: Tensor, outputs: int) -> None:
        """Raise if ``y`` doesn't suit a model with so many outputs."""

    @abstractmethod
    def conditions(self, y: Tensor, outputs: int) -> Conditions: ...

    def ends(self, y: Tensor) -> set[int]:
        """With 1 if the highest output may be the model's decision, and −1 if the lowest."""
        return {1}


class Label(Form):
    """``(regions,)``. With a single output, 1 stands for a positive one."""

    name = "label"

    def check(self, y: Tensor, outputs: int) -> None:
        if (last := int(y.max())) >= max(2, outputs):
            raise ValueError(
                f"y has the unknown class {last}: the model has 0 to {max(1, outputs - 1)}"
            )
        _require_few(outputs * outputs)

    def conditions(self, y: Tensor, outputs: int) -> Conditions:
        if outputs == 1:
            return Conditions.of(pad(2 * y.view(-1, 1, 1, 1) - 1, (0, 1)))
        others = torch.arange(outputs - 1)
        rivals = others + (others >= y[:, None])
        leads = one_hot(y, outputs + 1)[:, None] - one_hot(rivals, outputs + 1)
        return Conditions.of(leads[:, :, None])


class Allowed(Form):
    """``(regions, classes)``, true for the allowed ones. It may lack the last classes."""

    name = "allowed"

    def check(self, y: Tensor, outputs: int) -> None:
        if y.shape[1] > max(2, outputs):
            raise ValueError(
                f"allowed has {y.shape[1]} classes, but the model has {max(2, outputs)}"
            )
        if (y.sum(1) == max(2, outputs)).any():
            raise ValueError("a region allows every class, and so asks for nothing")
        _require_few(int(y.sum(1).max()) * outputs * outputs)

    def conditions(self, y: Tensor, outputs: int) -> Conditions:
        if outputs == 1:
            return Label().conditions(y.long().argmax(1), 1)
        unit = torch.eye(outputs, outputs + 1)
        rows = pad(y, (0, outputs - y.shape[1]))
        return Conditions.join([Conditions.of((unit[r] - unit[~r, None])[None]) for r in rows])


class Within(Form):
    """``(regions, 2, outputs)``: the lower bounds and the upper ones, which may be infinite."""

    name = "within"

    def check(self, y: Tensor, outputs: int) -> None:
        if y.shape[2] not in (1, outputs):
            raise ValueError(f"within has bounds on {y.shape[2]} outputs; the model has {outputs}")
        _require_few(2 * outputs * outputs)

    def conditions(self, y: Tensor, outputs: int) -> Conditions:
        unit, parts = torch.eye(outputs, dtype=torch.float64), []
        for low, high in y.expand(-1, -1, outputs):
            # An output that equals its bound is within it.
            constants = torch.cat([-low, high]).nextafter(torch.tensor(math.inf).double())
            functions = torch.cat([torch.cat([unit, -unit]), constants[:, None]], 1)
            parts.append(Conditions.of(functions[constants.isfinite()][None, :, None]))
        return Conditions.join(parts)

    def ends(self, y: Tensor) -> set[int]:
        return set()


class Clauses(Form):
    """``(regions, clauses, choices, outputs + 1)``, as ``Conditions.of`` takes them."""

    name = "clauses"

    def check(self, y: Tensor, outputs: int) -> None:
        if y.shape[3] != outputs + 1:
            raise ValueError(f"the property has {y.shape[3] - 1} outputs; the model has {outputs}")

    def conditions(self, y: Tensor, outputs: int) -> Conditions:
        return Conditions.of(y)

    def ends(self, y: Tensor) -> set[int]:
        """A property that compares outputs may not say which end of their order counts."""
        weights = y[..., :-1]
        if (weights.sum(-1) != 0).all():
            return set()
        raised, lowered = (_shared(sign * weights > 0) for sign in (1, -1))
        if y.shape[2] > 1:  # Each clause keeps one output from an end.
            return {-1} if raised.any(-1).all() and not lowered.any() else {1, -1}
        ends = {1: raised.all(1).any(1).all(), -1: lowered.all(1).any(1).all()}
        return {end for end, wins in ends.items() if wins} or {1, -1}


def _shared(marks: Tensor) -> Tensor:
    """``(regions, clauses, outputs)``: those that are marked in every choice."""
    return marks.all(2)


FORMS = {form.name: form for form in (Label(), Allowed(), Within(), Clauses())}


def _require_few(entries: int) -> None:
    if entries > MOST_ENTRIES:
        raise ValueError(
            f"the model has too many outputs for such a region: its conditions would have "
            f"{entries:,} numbers, and may have {MOST_ENTRIES:,}"
        )
