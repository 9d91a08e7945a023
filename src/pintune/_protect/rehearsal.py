"""Rehearsal: a gradient that leads a few pins at a time back to where they were.

With residuals ``r`` and ``g = ∇½‖r‖²``, the step ``−(‖r‖²/‖g‖²) g`` is Polyak's: it would cancel
``r`` along ``g``. Rehearsal asks for no more. Nor does it outweigh the training gradient
by more than the residuals warrant, since holding every margin exactly would stall learning. So it
needs no weight that would depend on the scale of a loss, a learning rate or the outputs.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from pintune._protect.anchors import Anchor
from pintune._protect.graphs import graphs
from pintune._protect.monitor import Monitor

WORK = 8e8  # For the forward passes of one step, within these numbers of pins:
FEWEST_PINS, MOST_PINS = 2, 128
# A costly model rehearses more while its pins are breaking: this many per step if half of them are.
ALARMED_PINS = 32
SMALLEST_BATCH = 8  # Fewer pins are saved up, since a backward pass has a cost of its own.


@dataclass
class Pace:
    """Where rehearsal stands."""

    steps: int = 0
    drawn: int = 0  # Pins so far, in a fixed sequence of shuffles.
    due: float = 0.0
    alarm: float = 0.0  # The recent share of drawn pins that were broken.


@dataclass(frozen=True, eq=False)
class RehearsalGradient:
    """The gradient, by parameter. It is ``None`` for one that the pins don't use."""

    grads: Sequence[Tensor | None]
    polyak: float
    length: float
    urgency: float  # The root mean square of the residuals in tolerances, up to the anchors' cap.

    def weight(self, rate: float, training: float) -> float:
        """Beside a gradient of length ``training``, for steps ``rate`` times their gradient."""
        most = self.urgency * training / self.length
        return min(most, self.polyak / rate) if rate else most


class Rehearsal:
    def __init__(self, monitor: Monitor, anchors: Sequence[Anchor], per_step: int | None) -> None:
        self._monitor, self._anchors, self._per_step = monitor, anchors, per_step
        work = float(monitor.work[monitor.held].mean()) if len(monitor.held) else 0.0
        self._usual = min(max(WORK / max(work, 1), FEWEST_PINS), MOST_PINS)
        self._shuffle = -1, monitor.held
        self.pace = Pace()

    def draw(self) -> tuple[Tensor, int]:
        """The pins for this step, if any, and how many of the first came by turn."""
        monitor, pace = self._monitor, self.pace
        pace.steps += 1
        alarmed = ALARMED_PINS * min(1, 2 * pace.alarm)
        pace.due += max(self._usual, alarmed) if self._per_step is None else self._per_step
        count = min(int(pace.due), len(monitor.held))
        if not count or count < min(SMALLEST_BATCH, len(monitor.held)):
            return monitor.held[:0], 0
        pace.due = 0.0
        if count == len(monitor.held):
            return monitor.held, count
        short = monitor.held[monitor.slack[monitor.held] < monitor.goals.floor[monitor.held]]
        urgent = monitor.tightest(short, count // 4)
        turn = self._next(count - len(urgent)).unique()
        return torch.cat([turn, urgent[~torch.isin(urgent, turn)]]), len(turn)

    def pull(
        self, pins: Tensor, by_turn: int, parameters: Sequence[nn.Parameter]
    ) -> RehearsalGradient | None:
        """Run ``pins`` on the borrowed model. ``None`` if there is nothing to gain."""
        bound, held = self._monitor.bound, len(self._monitor.held)
        passes = self.pace.steps * min((self._per_step or self._usual) / held, 1)
        total: list[Tensor | None] = [None] * len(parameters)
        slack, squares, strain = torch.empty(len(pins), dtype=torch.float64), 0.0, 0.0
        for batch in graphs(bound, pins):
            slack[batch.at] = batch.slack
            with torch.enable_grad():
                loss = batch.values.new_zeros(())
                for number, own, rows in bound.numbering.split(pins[batch.at]):
                    anchor = self._anchors[number]
                    errors = anchor.residuals(batch.values[own], rows, passes).square()
                    loss += errors.sum()
                    tolerance = anchor.tolerance(passes)
                    strain += len(rows) * float(errors.detach().mean()) / tolerance**2
                loss = loss / 2
            squares += 2 * float(loss.detach())
            if loss.requires_grad:
                grads = torch.autograd.grad(loss, parameters, allow_unused=True)
                total = [_plus(*pair) for pair in zip(total, grads, strict=True)]
        self._monitor.note(pins, slack)
        self.pace.alarm += (float((slack[:by_turn] <= 0).double().mean()) - self.pace.alarm) / 8
        length = norm(grad for grad in total if grad is not None)
        if not 0 < length < torch.inf:
            return None
        most = max(anchor.most_pull(passes) for anchor in self._anchors)
        return RehearsalGradient(
            total, squares / length**2, length, min(most, (strain / len(pins)) ** 0.5)
        )

    def _next(self, count: int) -> Tensor:
        held, parts = self._monitor.held, []
        while count:
            epoch, start = divmod(self.pace.drawn, len(held))
            if self._shuffle[0] != epoch:
                generator = torch.Generator().manual_seed(epoch)
                self._shuffle = epoch, held[torch.randperm(len(held), generator=generator)]
            parts.append(self._shuffle[1][start : start + count])
            self.pace.drawn += len(parts[-1])
            count -= len(parts[-1])
        return torch.cat(parts)


def norm(tensors: Iterable[Tensor]) -> float:
    """The length of all ``tensors`` as one vector."""
    dense = [tensor.coalesce().values() if tensor.is_sparse else tensor for tensor in tensors]
    wide = [tensor.float() if tensor.dtype == torch.float16 else tensor for tensor in dense]
    return float(torch.nn.utils.get_total_norm([_reduced(tensor) for tensor in wide]))


def _reduced(tensor: Tensor) -> Tensor:
    """On a CPU, a dot product gives the length in half the time of a norm."""
    if tensor.is_cpu and tensor.dtype == torch.float32 and tensor.is_contiguous():
        return tensor.view(-1).dot(tensor.view(-1)).sqrt()
    return tensor


def _plus(one: Tensor | None, other: Tensor | None) -> Tensor | None:
    return other if one is None else one if other is None else one + other
