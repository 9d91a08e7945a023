"""After training: check every pin on the real model, and mend those that broke."""

import glob
from collections.abc import Sequence
from dataclasses import replace

from torch import nn

from pintune._pins.base import PinSet
from pintune._tune.job import Job
from pintune._tune.options import Options
from pintune._tune.result import Result


def repair(
    model: nn.Module,
    pins: Sequence[PinSet],
    choices: Sequence[Sequence[str]],
    request: Options,
) -> Result:
    """``tune`` with each choice of parameter names in turn, until one of them is enough."""
    for names in dict.fromkeys(tuple(names) for names in choices if names):
        request = replace(request, params=list(map(glob.escape, names)))
        result = Job(model, list(pins), None, request).run(check=False)
        if result.ok:
            break
    return result
