"""The last word: every pin in every runtime, with the weights in the dtype that is saved."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from pintune._model.precision import Storage, is_half, solvers_view
from pintune._model.state import read, write
from pintune._pins.bound import BoundPins
from pintune._pins.verdict import alone, spot_checked, verdict
from pintune._runtimes.base import Runtime
from pintune._solver.allowance import Allowance
from pintune._solver.objective import LeastChange, Objective
from pintune._solver.outcome import Reason, Stuck
from pintune._solver.solve import Solver
from pintune._solver.working import WorkingSet

ROUNDS, RETREATS = 12, 3


def solve_and_confirm(
    solver: Solver,
    objectives: Sequence[Objective],
    model: nn.Module,
    storage: Storage,
    *,
    confirm: bool,
) -> None:
    """Solve, check for real, and solve again with more slack for pins that fell short.

    The solver's view differs from a runtime's by rounding to half precision, by a cached prefix,
    by its kernels, and by the batches that pins run in. Without ``confirm``, the caller sweeps.
    """
    working, parameters, first_twin = solver.working, solver.parameters, solver.bound.first_twin
    bound = solver.bound.original or solver.bound
    pins, point = working.wanted[working.wanted < len(bound)], read(parameters)
    least, rounding = working.goals.least[pins], storage(parameters)
    allowances = [
        Allowance(working, pins + first_twin.get(own, 0), own.leeway) for own in bound.served
    ]
    served: dict[Runtime, Tensor] = {}
    retreats, suspects = 0, ~working.goals.kept[pins]
    for number in range(ROUNDS):
        checked = point, working.slack.clone()
        try:
            with solvers_view(model):
                write(parameters, point)
                try:
                    for objective in objectives:
                        solver = solver.under(objective.metric)
                        objective.minimise(solver)
                finally:
                    point = read(parameters)
        except Stuck as stuck:
            for runtime, start in () if served else first_twin.items():
                twins = (stuck.pins >= start) & (stuck.pins < start + len(bound))
                if twins.double().mean() > 0.5 and stuck.reason is not Reason.ROW_LIMIT:
                    raise _too_coarse(runtime, stuck.pins[twins]) from None
            if not served:
                raise
            # An allowance is a guess, and may lie past the limit of the model's head.
            (point, working.slack), retreats = checked, retreats + 1
            if retreats > RETREATS:
                break
            working.goals.retreat(working.slack)
            continue
        finally:
            write(parameters, rounding(point))
        objectives, seen = [LeastChange(objectives[-1].metric)], working.slack[pins]
        moved = not all(map(torch.equal, parameters, point))
        early = suspects & (number < ROUNDS // 2 and not served)  # Another round can follow.
        real = _native_slack(working, bound, pins, least, confirm, moved, early)
        if (short := real <= least / 4).any():
            suspects |= short
            working.goals.raise_by(pins[short], (seen - real)[short].nan_to_num(posinf=0))
            working.admit(pins[short], len(pins))
            if number < ROUNDS - 1 and not served:
                continue  # The other runtimes cost more, and would have to run again.
        served = {runtime: _served_slack(bound, pins, runtime, model) for runtime in bound.served}
        roomy = (
            (slack > (least / 4).clamp(min=own.leeway / 2)).all() for own, slack in served.items()
        )
        if not short.any() and all(roomy):
            break
        for allowance, slack in zip(allowances, served.values(), strict=True):
            allowance.make(slack)
    for runtime, slack in served.items():
        if (slack <= 0).any():
            raise _too_coarse(runtime, pins[slack.argsort()][: int((slack <= 0).sum())])
    if (real <= 0).any():
        raise Stuck(
            Reason.NOT_CONFIRMED,
            pins[real <= 0],
            f"they hold in the solver's precision, but not once rounded to {parameters[0].dtype}, "
            "decoded or run alone. Widen atol, raise headroom, or tune in float32.",
        )
    working.slack[pins] = real


def _too_coarse(runtime: Runtime, pins: Tensor) -> Stuck:
    return Stuck(
        Reason.NOT_CONFIRMED,
        pins,
        f"no weights were found that hold them in {runtime.name} too, {runtime.advice}",
    )


def _native_slack(
    working: WorkingSet,
    bound: BoundPins,
    pins: Tensor,
    least: Tensor,
    confirm: bool,
    moved: bool,
    suspects: Tensor,
) -> Tensor:
    """The lesser of each pin's slack in a batch and alone. Storing may have ``moved`` them.

    A runtime that is unlike the solver's view may take several rounds. It runs the ``suspects``
    first, and the others only once those hold.
    """
    seen, model = working.slack[pins], bound.evaluators.runner.call.model
    noise = bound.noise(bound.native)
    differs = moved or is_half(model) or bool((noise if confirm else noise.isinf()).any())
    bound.progress.stage("verifying", len(pins))
    slack = seen.clone()
    if swept := differs or (confirm and not bound.evaluators.exact):
        first = suspects & noise[pins].isinf()
        slack[first] = bound.slack(pins[first], bound.native)
        if (slack <= least / 4)[first].any():
            return slack
        slack[~first] = bound.slack(pins[~first], bound.native)
    elif any(evaluator.traits.trim for evaluator in bound.evaluators.each):
        ran_padded = torch.isin(pins, working.pins)
        slack[ran_padded] = bound.slack(pins[ran_padded])
    if is_half(model) and (slack <= 0).any():
        return slack  # These weights have failed already, and thousands of pins would run alone.
    slack = slack.minimum((alone if swept else spot_checked)(bound, pins, bound.native, slack))
    if not differs and ((seen - slack)[slack <= least / 4] > 10 * least.max()).any():
        bound.evaluators.drop_shortcuts()  # They don't tell the whole story of this model.
    return slack


def _served_slack(bound: BoundPins, pins: Tensor, runtime: Runtime, model: nn.Module) -> Tensor:
    runtime.prepare(model)
    bound.progress.stage(f"verifying in {runtime.name}", len(pins))
    with bound.evaluators.keeping_odds():
        return verdict(bound, pins, runtime)
