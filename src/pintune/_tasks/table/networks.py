"""The two networks that ``fit`` trains. Their fields are stored in a model's folder."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from pintune._model.head import resized_rows
from pintune.control import ControlledODE

Weights = dict[str, Tensor]


@dataclass(frozen=True)
class Ode:
    """x' = W tanh(Ux + b), on a state of inputs, ``spare`` free coordinates, and outputs."""

    steps: int = 6
    width: int = 96
    spare: int = 32
    name: ClassVar[str] = "ode"
    learning_rate: ClassVar[float] = 0.02

    def build(self, n_in: int, n_out: int) -> nn.Module:
        return ControlledODE(
            n_in,
            n_out,
            state_dim=n_in + self.spare + n_out,
            steps=self.steps,
            horizon=1.0,
            field="two-layer",
            integrator="euler",
            width=self.width,
        )

    def resized(self, weights: Weights, old: int, new: int) -> Weights:
        """A new output is a coordinate that moves as the mean of the others, and moves none."""
        changed = dict(weights)
        for name, value in weights.items():
            if name.endswith(".W"):
                changed[name] = torch.cat([value[:-old], resized_rows(value[-old:], new)])
            elif name.endswith(".U"):
                changed[name] = nn.functional.pad(value, (0, new - old))
        return changed


@dataclass(frozen=True)
class Mlp:
    width: int = 192
    name: ClassVar[str] = "mlp"
    learning_rate: ClassVar[float] = 0.01

    def build(self, n_in: int, n_out: int) -> nn.Module:
        return nn.Sequential(
            nn.Linear(n_in, self.width),
            nn.GELU(),
            nn.Linear(self.width, self.width),
            nn.GELU(),
            nn.Linear(self.width, n_out),
        )

    def resized(self, weights: Weights, old: int, new: int) -> Weights:
        return weights | {name: resized_rows(weights[name], new) for name in ("4.weight", "4.bias")}


NETWORKS: dict[str, type[Ode] | type[Mlp]] = {Ode.name: Ode, Mlp.name: Mlp}
