"""Say in words what the ranks show about steering a set of samples."""

import textwrap
from dataclasses import dataclass

import torch

from pintune.control._brackets import bracket_depth
from pintune.control._checks import Array, matrix
from pintune.control._distribution import MAX_COORDINATES, Ensemble
from pintune.control._linearization import controllable, output_dimension
from pintune.control._samples import flow_of
from pintune.control._subspaces import rank
from pintune.control._system import ControlledODE


@dataclass(frozen=True)
class Diagnosis:
    """The ranks of a system at q samples. ``print`` it to read what they mean.

    Attributes:
        samples: q.
        state_directions: the dimension of the q-folded state space.
        output_directions: the dimension of the space of all q end-points.
        ranks: those of the q-folded D^0, D^1, …. Empty if the ensemble is past the size limit.
        readout_rank: that of the last of these distributions, seen through the readout.
        reversible: whether each field's negative was found in the family, so that it has no drift.
        fixed_endpoints: whether the readout is the whole state.
        controllable: how many samples have the linearized controllability property, each alone.
        operator_rank: that of the end-point operators of all samples, stacked.
        parameters: the size of the control.
    """

    samples: int
    state_directions: int
    output_directions: int
    ranks: tuple[int, ...]
    readout_rank: int | None
    reversible: bool
    fixed_endpoints: bool
    controllable: int
    operator_rank: int
    parameters: int

    @property
    def bracket_generating(self) -> bool | None:
        """Whether the q-folded brackets span every direction. None if that was not tested."""
        return self.ranks[-1] >= self.state_directions if self.ranks else None

    @property
    def free_directions(self) -> int:
        """The dimension of K(u, X): the changes of the control that move no end-point."""
        return self.parameters - self.operator_rank

    def __str__(self) -> str:
        paragraphs = [
            self._brackets(),
            self._linearization(),
            f"Room: {self.free_directions} of the control's {self.parameters} directions are "
            "free. They move none of these end-points, to first order.",
            "These are numerical ranks at these points: evidence, and no proof for other points.",
        ]
        return "\n".join(textwrap.fill(text, 96, subsequent_indent="  ") for text in paragraphs)

    def _brackets(self) -> str:
        if not self.ranks:
            return (
                f"Brackets: not tested, as the {self.samples} samples together have more than "
                f"{MAX_COORDINATES} coordinates. Pass fewer to test them."
            )
        found = (
            f"Brackets: the {self.samples}-folded state has {self.state_directions} directions. "
            f"Depths 0 to {len(self.ranks) - 1} span {', '.join(map(str, self.ranks))} of them, so "
        )
        if not self.bracket_generating:
            return (
                f"{found}the system is not shown to be bracket-generating here, though deeper "
                f"brackets may add more. Through the readout they span {self.readout_rank} of "
                f"{self.output_directions} directions: {self._outputs()}"
            )
        found += "the system is bracket-generating here. "
        if not self.reversible:
            return (
                f"{found}But not every field was found to have its negative, as with a drift. So "
                "the samples are only accessible: they reach an open set of states, which need "
                "not hold your targets."
            )
        if self.fixed_endpoints:
            return (
                f"{found}It has no drift, so the samples can be steered to nearby states. The "
                "existence statement for any targets needs state_dim > n_out, which is not so: "
                "targets must be distinct, and on a line they must keep their order."
            )
        return (
            f"{found}It has no drift and state_dim > n_out. If the rank is full at all other "
            "distinct points too, the samples are steerable to any targets, given enough time "
            "and steps."
        )

    def _outputs(self) -> str:
        if self.readout_rank == self.output_directions:
            return (
                "the outputs can be moved independently, but the existence statement, which needs "
                "the whole state, does not apply."
            )
        if self.operator_rank >= self.output_directions:
            return "this test shows less than the next one, which looks along whole trajectories."
        return "some combinations of targets may be out of reach."

    def _linearization(self) -> str:
        verdict = (
            "a small change of the control can move each end-point while holding the others."
            if self.operator_rank >= self.output_directions
            else "some end-points cannot move, or not without moving others. Tuning may stall: "
            "try more steps, a larger state or another starting control."
        )
        return (
            f"At the present control: the whole linearised state is controllable for "
            f"{self.controllable} of {self.samples} samples, each taken alone. Together their "
            f"end-point operator has rank {self.operator_rank} of {self.output_directions}, so "
            f"{verdict}"
        )


@torch.no_grad()
def diagnose(
    model: ControlledODE, x: Array, depth: int = 2, *, rtol: float | None = None
) -> Diagnosis:
    """Measure whether one control can steer the distinct samples ``x``, and what room remains.

    ``depth`` and ``rtol`` are those of ``distribution``. Use float64: in float32 the ranks of all
    but small ensembles come out too low.
    """
    bracket_depth(depth)
    flow = flow_of(model, x)
    ensemble = Ensemble(model, matrix("x", x, model.n_in, flow.u), rtol)
    small = ensemble.states.numel() <= MAX_COORDINATES
    bases = list(ensemble.distributions(depth)) if small else []
    readout_rank = None
    if bases:
        # The basis is orthonormal, so the threshold is absolute. It is wide because a direction
        # with a small singular value is known to few digits.
        seen = model.readout(bases[-1]).flatten(1)
        readout_rank = int(torch.linalg.matrix_rank(seen, atol=ensemble.rtol**0.5, rtol=0))
    samples = len(flow.endpoints)
    return Diagnosis(
        samples=samples,
        state_directions=ensemble.dimension,
        output_directions=samples * output_dimension(model),
        ranks=tuple(map(len, bases)),
        readout_rank=readout_rank,
        reversible=ensemble.is_reversible(),
        fixed_endpoints=model.fixed_endpoints,
        controllable=int(controllable(flow, rtol).sum()),
        operator_rank=int(rank(flow.operator.flatten(0, 1), rtol)),
        parameters=len(flow.u),
    )
