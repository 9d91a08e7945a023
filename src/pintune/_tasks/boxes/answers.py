"""Answers that only a region may have."""

from collections.abc import Sequence
from dataclasses import dataclass

from pintune._formats.samples import Answer


@dataclass(frozen=True)
class OneOf(Answer):
    allowed: tuple[str, ...]
    exact = False

    @property
    def group(self) -> object:
        return OneOf

    def contradicts(self, other: Answer) -> bool:
        return False  # The library looks for clashes between regions.

    def __str__(self) -> str:
        return " or ".join(self.allowed)


@dataclass(frozen=True)
class Property(Answer):
    """In each clause one function must be positive: its weights of the outputs, and a constant."""

    clauses: tuple[tuple[tuple[float, ...], ...], ...]
    exact = False

    @property
    def group(self) -> object:
        return len(self.clauses), len(self.clauses[0]), len(self.clauses[0][0])

    def contradicts(self, other: Answer) -> bool:
        return False

    def __str__(self) -> str:
        each = [" or ".join(dict.fromkeys(map(_inequality, own))) for own in self.clauses]
        each = [*dict.fromkeys(each)]
        return " and ".join(f"({own})" if each[1:] and " or " in own else own for own in each)


def _inequality(function: Sequence[float]) -> str:
    *weights, constant = function

    def side(sign: int) -> str:
        terms = [(sign * weight, f"Y_{i}") for i, weight in enumerate(weights) if sign * weight > 0]
        words = [name if weight == 1 else f"{weight:g} {name}" for weight, name in terms]
        return " + ".join(words + [f"{sign * constant:g}"] * (sign * constant > 1e-300)) or "0"

    return f"{side(1)} > {side(-1)}"
