"""Branch and bound: halve the boxes that aren't proved, until all are or one input fails."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pintune._regions.proofs.attack import margins_at, worst_input
from pintune._regions.proofs.boxes import examined
from pintune._regions.proofs.conditions import Conditions
from pintune._regions.proofs.network import Network
from pintune._regions.proofs.partition import DEEPEST, Partition
from pintune._regions.proofs.subject import Subject, batch_size
from pintune._runtimes.proof import Proof

BATCHES = 8  # That are examined between two choices of the most suspect boxes.


@dataclass(frozen=True)
class Claim:
    """Of one region, with ``low`` and ``high`` of shape ``(1, inputs)``."""

    low: Tensor
    high: Tensor
    conditions: Conditions
    budget: int  # The most boxes.
    partition: str  # To start from.


def prove(subject: Subject, network: Network, claim: Claim) -> Proof:
    partition = Partition.restored(claim.low, claim.high, [claim.partition], claim.budget)
    size = BATCHES * batch_size(network, int((claim.high > claim.low).sum()))
    waiting, suspicion = torch.arange(len(partition)), torch.zeros(len(partition)).double()
    least, attacked = torch.inf, False
    while len(waiting):
        order = suspicion.argsort(descending=True) if len(waiting) > size else slice(None)
        waiting, suspicion = waiting[order], suspicion[order][size:]
        boxes, waiting = waiting[:size], waiting[size:]
        low, high = partition.low[boxes], partition.high[boxes]
        conditions = claim.conditions[partition.region[boxes]]
        found = examined(network, low, high, conditions)
        unproved = ~(found.margins > 0)
        least = min([least, *found.margins[~unproved].tolist()])
        if not unproved.any():
            continue
        points = torch.cat([found.corners[unproved], (low + high)[unproved] / 2])
        margins = margins_at(subject, points, conditions[unproved.nonzero()[:, 0].repeat(2)])
        suspects = [points[margins.argmin()]] if margins.min() <= 0 else []
        if not attacked:
            attacked = True
            suspects.insert(0, worst_input(subject, claim.low[0], claim.high[0], claim.conditions))
        for point in suspects:
            if failure := _failure(subject, claim, point):
                return replace(failure, boxes=len(partition))
        boxes, cuts = boxes[unproved], found.cuts[unproved]
        stuck = ~found.worth[unproved] | (partition.depth[boxes] >= DEEPEST)
        if stuck.any() or len(partition) + len(boxes) > claim.budget:
            return Proof("unknown", len(partition), partition=partition.stored(0))
        waiting = torch.cat([waiting, partition.split(boxes, cuts)])
        suspicion = torch.cat([suspicion, -margins.view(2, -1).amin(0).repeat(2)])
    return Proof("proved", len(partition), least, partition=partition.stored(0))


def _failure(subject: Subject, claim: Claim, point: Tensor) -> Proof | None:
    """Only the model as it is served can show one."""
    low, high = claim.low[0], claim.high[0]
    x = point.clamp(low, high).to(subject.example.dtype)
    # In the model's own dtype, and inside the region wherever that dtype has such a number.
    x = x.where(x >= low, x.nextafter(x + torch.inf)).where(x <= high, x.nextafter(x - torch.inf))
    x = subject.batch(x.double().clamp(low, high)[None])
    outputs = subject.serve(x.clone()).cpu()
    margin = float(claim.conditions.margins(outputs.double()).nan_to_num(-torch.inf))
    return None if margin > 0 else Proof("counterexample", 0, margin, x[0].cpu(), outputs[0])
