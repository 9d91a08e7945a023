"""What a model answers today."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from pintune._inputs.inputs import Inputs
from pintune._model.budget import Budget
from pintune._model.calling import Caller, Forward
from pintune._model.evaluator import Runner
from pintune._model.state import borrowed
from pintune._progress import Progress


def answers(
    model: nn.Module,
    x: Any,
    forward: Forward | None = None,
    reduce: Callable[[Tensor], Tensor] = lambda outputs: outputs,
) -> Tensor:
    """The outputs for ``x`` on the CPU, each batch passed through ``reduce``."""
    inputs = Inputs.of(x)
    if not len(inputs):
        raise ValueError("x has no rows")
    positions, parts = [], []
    with borrowed(model), Progress(None) as progress:
        progress.stage("running the model", len(inputs))
        evaluator = Runner(Caller(model, forward), Budget()).evaluator(inputs)
        for at, outputs in evaluator.sweep(torch.arange(len(inputs))):
            bad = at[~outputs.reshape(len(at), -1).isfinite().all(1)]
            if len(bad):
                raise ValueError(f"the model's output for row {int(bad.min())} is NaN or infinite")
            positions.append(at)
            parts.append(reduce(outputs))
            progress.advance(len(at))
    return torch.cat(parts)[torch.cat(positions).argsort()]
