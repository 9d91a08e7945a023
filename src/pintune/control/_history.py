"""What an iterative method did, step by step."""

import time
from dataclasses import dataclass

import torch
from torch import Tensor

from pintune.control._checks import Array
from pintune.control._controls import control_to_change, l2_norm, set_control
from pintune.control._flow import Flow
from pintune.control._samples import training_set
from pintune.control._system import ControlledODE


@dataclass(frozen=True, eq=False, repr=False)
class History:
    """The record of a run. Row 0 is the start, and each later row follows one step.

    Attributes:
        phases: the name of the method that took each step; ``"start"`` for row 0.
        errors: ‖Cφ_T(u, xⁱ) − yⁱ‖ of each sample, ``(rows, samples)``.
        control_norms: the L² norm of the control, ``(rows,)``.
        seconds: the time since the start, ``(rows,)``.
        converged: whether the run ended by its stopping rule, and not by running out of steps
            or by failing to make progress.
    """

    phases: tuple[str, ...]
    errors: Tensor
    control_norms: Tensor
    seconds: Tensor
    converged: bool

    def __repr__(self) -> str:
        return (
            f"History({len(self.phases) - 1} steps in {self.seconds[-1]:.2g} s, "
            f"{'converged' if self.converged else 'not converged'}, "
            f"worst error {self.errors[0].max():.2g} -> {self.errors[-1].max():.2g}, "
            f"control norm {self.control_norms[0]:.3g} -> {self.control_norms[-1]:.3g})"
        )


class Run:
    """A method under way: its current flow and the record so far."""

    def __init__(self, model: ControlledODE, x: Array, y: Array) -> None:
        self.model, self.start = model, control_to_change(model)
        flow, self.targets = training_set(model, x, y)
        self._began = time.perf_counter()
        self._rows: list[tuple[str, Tensor, float, float]] = []
        self.accept("start", flow)

    def accept(self, phase: str, flow: Flow) -> None:
        self.flow = flow
        self.errors = self.errors_of(flow)
        elapsed = time.perf_counter() - self._began
        self._rows.append((phase, self.errors, l2_norm(self.model, flow.u), elapsed))

    def errors_of(self, flow: Flow) -> Tensor:
        return (flow.endpoints - self.targets).norm(dim=1)

    def history(self, converged: bool) -> History:
        phases, errors, norms, seconds = zip(*self._rows, strict=True)
        norm_column, time_column = torch.tensor([norms, seconds], dtype=torch.float64)
        return History(phases, torch.stack(errors).cpu(), norm_column, time_column, converged)

    def commit(self, converged: bool) -> History:
        """Write the control into the model. Nothing before this call has changed it."""
        history = self.history(converged)
        set_control(self.model, self.flow.u)
        return history
