"""L-BFGS learns curvature from the step that it remembers, which is false once the guard acts."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.optim import LBFGS


@contextmanager
def told(optimizer: LBFGS | None) -> Iterator[None]:
    """If the block moves the weights, give the last step a length of 0, which is passed over."""
    if optimizer is None:
        yield
        return
    before = _flat(optimizer)
    yield
    if not torch.equal(_flat(optimizer), before):
        for state in optimizer.state.values():
            state["t"] = 0.0


def _flat(optimizer: LBFGS) -> Tensor:
    return torch.cat([p.detach().flatten() for p in optimizer.param_groups[0]["params"]])
