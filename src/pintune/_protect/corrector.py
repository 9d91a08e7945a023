"""The work around each training step: rehearse before it, project after it."""

import math
import weakref
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import LBFGS, SGD, Optimizer

from pintune._model.precision import is_half
from pintune._model.state import borrowed, read
from pintune._protect.anchors import Anchor
from pintune._protect.lbfgs import told
from pintune._protect.monitor import Diverged, Monitor
from pintune._protect.projection import Projection, ProjectionState
from pintune._protect.rates import Rates
from pintune._protect.rehearsal import Pace, Rehearsal, RehearsalGradient, norm
from pintune._protect.team import Team
from pintune._tune.problem import Problem

# Projecting a step that isn't along the gradient, such as Adam's, may lead uphill. If rehearsal is
# at work, pins with one bound are then projected only once in this many steps.
PATIENCE = 25

Named = dict[str, nn.Parameter]


class Corrector:
    """Changes only the parameters that the user named, or else only those that training changes.

    Of the latter, projection prefers the usual ones.
    """

    def __init__(
        self,
        problem: Problem,
        monitor: Monitor,
        anchors: Sequence[Anchor],
        team: Team,
        rehearse: int | None,
    ) -> None:
        self._team, self._budget = team, problem.budget
        self._snapshot, self._model, self.monitor = problem.snapshot, problem.model, monitor
        self._named = None if problem.options.params is None else problem.tuned
        self._usual = problem.tuned
        self._parameters: Named = dict(self._model.named_parameters())
        self._names = {parameter: name for name, parameter in self._parameters.items()}
        self._rehearsal = Rehearsal(monitor, anchors, rehearse)
        # A correction would mostly be lost in rounding to half precision.
        self._projects = not is_half(self._model)
        # Forcing every label in mid-training holds back what overlaps them. The end mends them.
        self._replays = rehearse != 0 and all(own.replays for own in anchors)
        self._projection = Projection(monitor, problem.budget)
        self._rates = Rates()
        self._moving: set[str] = set()
        self._heard = False  # Whether an optimizer takes the steps.
        self._last: dict[str, Tensor] = {}  # If not: the weights after the last step.
        self._served: tuple[Callable[[], Tensor | None], int] = lambda: None, 0
        self._may_wait, self._patient = rehearse != 0 and not monitor.banded.any(), False
        self._lbfgs: LBFGS | None = None
        self.steps = 0
        self.last_finite: dict[str, Tensor] | None = None  # From before a gradient that wasn't.

    def before_step(self, optimizer: Optimizer) -> None:
        """Add rehearsal to the gradients, so that the optimizer treats both alike."""
        if isinstance(optimizer, LBFGS):  # It needs the gradient of the very loss that it is given.
            if any(p in self._names for p in optimizer.param_groups[0]["params"]):
                self._lbfgs = optimizer
            return
        self._rates.after()
        trained = {
            self._names[p]: p
            for group in optimizer.param_groups
            for p in group["params"]
            if p in self._names and p.grad is not None
        }
        if not trained:
            return
        first = _grads(trained)[0]
        if self._served[0]() is first and self._served[1] == first._version:
            return  # One optimizer wraps another.
        if not self._heard:
            self._snapshot.require_same_layout()
        self._heard, self._last = True, {}
        self._patient = self._may_wait and not isinstance(optimizer, SGD)
        self._moving.update(trained)
        own = {k: p for k, p in trained.items() if self._named is None or k in self._named}
        length = norm(_grads(trained))
        if not length < math.inf:
            # A gradient scaler will skip this step. Otherwise it is the last chance for a copy.
            self.last_finite = self.last_finite or self._snapshot.state_dict()
        elif own:
            length = length if len(own) == len(trained) else norm(_grads(own))
            if self._team.lead("optimizer.step()", partial(self._rehearse_into, own, length)):
                self._team.spread(_grads(own))
        self._served = weakref.ref(first), first._version

    def after_step(self) -> None:
        self._rates.after()
        self.steps += 1
        if not self._heard:
            self._snapshot.require_same_layout()
        self.require_finite(self._moving if self._heard else set(self._parameters))
        self.last_finite = None
        with told(self._lbfgs):
            moved = self._team.lead("guard.step()", self._correct)
            self._team.spread([self._parameters[name] for name in moved])
        if not self._heard:
            self.remember_weights()

    def require_finite(self, names: set[str]) -> None:
        values = {k: p.detach() for k, p in self._parameters.items() if k in names}
        if not norm(v for v in values.values() if v.is_floating_point()) < math.inf:
            for name, value in values.items():
                if not value.isfinite().all():
                    raise Diverged(f"the parameter {name} holds NaN or infinity")

    def remember_weights(self) -> None:
        names = sorted(self._moving) if not self._heard else []
        self._last = dict(zip(names, read([self._parameters[k] for k in names]), strict=True))

    def state(self) -> dict[str, Any]:
        """All but ``monitor.slack`` that the next step depends on, fit for JSON."""
        self._rates.after()
        return {
            "steps": self.steps,
            "heard": self._heard,
            "moving": sorted(self._moving),
            "rates": self._rates.means,
            "pace": asdict(self._rehearsal.pace),
            "account": asdict(self._projection.state),
        }

    def resume(self, state: dict[str, Any]) -> None:
        self.steps, self._heard = state["steps"], state["heard"]
        self._moving, self._rates.means = set(state["moving"]), state["rates"]
        self._rehearsal.pace = Pace(**state["pace"])
        self._projection.state = ProjectionState(**state["account"])
        self.remember_weights()

    def _correct(self) -> list[str]:
        """Returns the names of the parameters that it may have moved."""
        moved = [] if self._heard else self._rehearse_directly()
        waits = (self._heard and self._replays) or (self._patient and self.steps % PATIENCE)
        if not self._projects or waits or not (tuned := self._tuned()):
            return moved
        if len(pins := self._projection.due()):
            project = partial(self._projection.project, pins, list(tuned.values()))
            with borrowed(self._model, list(tuned.values())):
                self._budget.fitting(project)
            moved += [name for name in tuned if name not in moved]
        return moved

    def _tuned(self) -> Named:
        if self._named is not None:
            return self._named
        usual = {k: p for k, p in self._usual.items() if k in self._moving}
        return usual or {k: p for k, p in self._parameters.items() if k in self._moving}

    def _pull(self, parameters: Named) -> RehearsalGradient | None:
        pins, by_turn = self._rehearsal.draw()
        if not len(pins):
            return None
        tuned = list(parameters.values())
        with borrowed(self._model, tuned):
            return self._budget.fitting(partial(self._rehearsal.pull, pins, by_turn, tuned))

    @torch.no_grad()
    def _rehearse_into(self, own: Named, length: float) -> bool:
        """Returns whether the gradients may have changed."""
        name, grads, pull = next(iter(own)), _grads(own), None
        binding, rate = self._projection.state.binding, self._rates.of(name)
        if rate is not None and len(binding) < len(self.monitor.held) and (pull := self._pull(own)):
            weight = pull.weight(rate, length)
            for grad, extra in zip(grads, pull.grads, strict=True):
                if extra is not None and (extra.is_sparse or not grad.is_sparse):
                    grad.add_(extra, alpha=weight)
        tuned = self._tuned() if binding else {}
        if tuned and tuned.keys() <= own.keys() and not any(grad.is_sparse for grad in grads):
            deflect = partial(self._projection.deflect, list(tuned.values()), _grads(tuned))
            with borrowed(self._model, list(tuned.values())):
                self._budget.fitting(deflect)
        self._rates.before(name, list(own.values()), grads)
        return bool(pull or tuned)

    @torch.no_grad()
    def _rehearse_directly(self) -> list[str]:
        """For steps taken by hand or by a line search, rehearsal is a step of its own."""
        steps = {
            name: p - self._last.get(name, self._snapshot.values[name]).to(p.device)
            for name, p in self._parameters.items()
            if p.requires_grad or name in self._moving
        }
        self._moving.update(name for name, step in steps.items() if step.any())
        own = self._named or {k: p for k, p in self._parameters.items() if k in self._moving}
        if (length := norm(steps.values())) and (pull := self._pull(own)):
            for parameter, grad in zip(own.values(), pull.grads, strict=True):
                if grad is not None:
                    parameter.data.add_(grad, alpha=-pull.weight(1.0, length))
            torch.clear_autocast_cache()
            return list(own)
        return []


def _grads(parameters: Named) -> list[Tensor]:
    return [p.grad for p in parameters.values() if p.grad is not None]
