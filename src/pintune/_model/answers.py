"""What a model answers today."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from pintune._inputs.arrays import padded
from pintune._inputs.inputs import Inputs
from pintune._model.budget import Budget
from pintune._model.calling import Caller, Forward
from pintune._model.evaluator import Runner
from pintune._model.readout import PLAIN, Readout
from pintune._model.reuse import reuse_of
from pintune._model.state import borrowed
from pintune._progress import Progress


def answers(
    model: nn.Module,
    x: Any,
    forward: Forward | None = None,
    reduce: Callable[[Tensor], Tensor] = lambda outputs: outputs,
    readout: Readout = PLAIN,
) -> Tensor:
    """The outputs for ``x`` on the CPU, each batch passed through ``reduce``.

    Those of a readout by token are laid out as ``x`` is, with anything on its padding.
    """
    inputs = Inputs.of(x)
    if not len(inputs):
        raise ValueError("x has no rows")
    positions, parts = [], []
    reuse = reuse_of(model)
    with borrowed(model, reuse.tuned if reuse else ()), Progress(None) as progress:
        progress.stage("running the model", len(inputs))
        runner = Runner(Caller(model, forward), Budget())
        inputs, origin = runner.aligned(inputs, readout)
        evaluator, mask = runner.evaluator(inputs, readout), inputs.mask
        if reuse:
            runner.add_cache(evaluator, reuse.room)
        for at, outputs in evaluator.sweep(torch.arange(len(inputs))):
            bad = at[~outputs.reshape(len(at), -1).isfinite().all(1)]
            if len(bad):
                raise ValueError(f"the model's output for row {int(bad.min())} is NaN or infinite")
            positions.append(at)
            parts.append(reduce(outputs))
            if readout.per_token and evaluator.traits.trim and mask is not None:
                parts[-1] = padded(parts[-1], mask.shape[1])
            progress.advance(len(at))
    found = torch.cat(parts)[torch.cat(positions).argsort()]
    if readout.per_token and origin is not None:
        found = found[torch.arange(len(found))[:, None], origin.argsort(1)]
    return found
