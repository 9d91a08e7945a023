"""What a region asks of the outputs: in each of some clauses, one linear function is positive."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad


@dataclass(frozen=True)
class Conditions:
    """One for each of some regions or boxes. Short clauses, and short lists of them, repeat."""

    functions: Tensor  # (regions, count, outputs + 1): weights, and then a constant.
    clauses: Tensor  # (regions, clauses, choices): the numbers of functions.

    @classmethod
    def of(cls, functions: Tensor) -> "Conditions":
        """From ``(regions, clauses, choices, outputs + 1)``."""
        count, clauses, choices, _ = functions.shape
        numbers = torch.arange(clauses * choices).view(clauses, choices)
        return cls(functions.flatten(1, 2).double(), numbers.expand(count, -1, -1))

    @classmethod
    def join(cls, parts: Sequence["Conditions"]) -> "Conditions":
        most = max(own.functions.shape[1] for own in parts)
        clauses, choices = (torch.arange(max(p.clauses.shape[i] for p in parts)) for i in (1, 2))
        functions = [pad(own.functions, (0, 0, 0, most - own.functions.shape[1])) for own in parts]
        numbers = [
            own.clauses[:, clauses % own.clauses.shape[1]][..., choices % own.clauses.shape[2]]
            for own in parts
        ]
        return cls(torch.cat(functions), torch.cat(numbers))

    def __getitem__(self, rows: Tensor) -> "Conditions":
        return Conditions(self.functions[rows], self.clauses[rows])

    def by_clause(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """The highest of each clause's ``values``, and the number of its function."""
        numbers = self.clauses.to(values.device)
        best, choice = values.gather(1, numbers.flatten(1)).view(numbers.shape).max(2)
        return best, numbers.gather(2, choice[..., None])[..., 0]

    def deciding(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """The same for the lowest clause. That value is positive where the condition holds."""
        best, numbers = self.by_clause(values)
        least, clause = best.min(1)
        return least, numbers.gather(1, clause[:, None])[:, 0]

    def values(self, outputs: Tensor) -> Tensor:
        functions = self.functions.to(outputs)
        return (functions[..., :-1] @ outputs.reshape(len(outputs), -1, 1))[..., 0] + functions[
            ..., -1
        ]

    def margins(self, outputs: Tensor) -> Tensor:
        return self.deciding(self.values(outputs))[0]
