"""Refuse a sample whose end-point no small change of the control can move to its target."""

import torch
from torch import Tensor

from pintune.control._history import Run
from pintune.control._linearization import output_dimension
from pintune.control._subspaces import onto_kernel, rank_tolerance


def require_controllable(run: Run, row: int, atol: float) -> None:
    if (missing := _missing_directions(run, row, run.flow.operator[row], atol)) is not None:
        raise ValueError(
            f"the system is not controllable along the trajectory of row {row}: {missing}. "
            "If the control is zero, start from a random one; otherwise see diagnose(model, x)"
        )


def require_room(run: Run, row: int, held: Tensor, atol: float) -> None:
    """Require that ``row`` can reach its target while the rows ``held`` stay where they are."""
    operator = run.flow.operator
    free = onto_kernel(operator[held].flatten(0, 1), operator[row].T).T
    if (missing := _missing_directions(run, row, free, atol)) is not None:
        require_controllable(run, row, atol)
        raise ValueError(
            f"row {row} is not controllable while {len(held)} other rows are held: {missing}. "
            f"Give the control more than its {operator.shape[2]} parameters, hold fewer "
            "samples, or see diagnose(model, x)"
        )


def _missing_directions(run: Run, row: int, operator: Tensor, atol: float) -> str | None:
    directions, gains, _ = torch.linalg.svd(operator, full_matrices=False)
    floor = rank_tolerance(operator) * run.flow.operator[row].norm()
    movable = directions[:, gains > floor]
    residual = run.flow.endpoints[row] - run.targets[row]
    needed = output_dimension(run.model)
    if movable.shape[1] >= needed or (residual - movable @ (movable.T @ residual)).norm() <= atol:
        return None
    return (
        f"the control moves its end-point in {movable.shape[1]} of {needed} directions, "
        "and the target lies in another"
    )
