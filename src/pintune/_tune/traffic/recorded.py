"""The log of ``tune``: inputs as its pins have them, or a set of pins that was recorded."""

import random
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pintune._inputs.readers import reader_of
from pintune._model.calling import Caller
from pintune._pins.base import PinSet
from pintune._pins.bound import blaming
from pintune._runtimes.served import Served
from pintune._tune.changes import Change
from pintune._tune.options import Options
from pintune._tune.traffic.division import MOST_GUIDES, Division, sample_size
from pintune._tune.traffic.log import Baseline, Log
from pintune._tune.verification import check


class InputLog(Log):
    """The answers are of the same kind as the first of ``taught``."""

    def __init__(
        self,
        model: nn.Module,
        options: Options,
        baseline: Baseline | None,
        x: Any,
        taught: Sequence[PinSet],
        keep: Sequence[PinSet],
        *,
        guided: bool,
    ) -> None:
        super().__init__(model, options, baseline)
        budget, self._like = options.limits.changed, [*taught, *keep][0]
        with blaming("traffic"):
            if not (total := _length(x)):
                raise ValueError("it has no rows")
            size = sample_size(budget, writes=self._like._writes) + (guides := MOST_GUIDES * guided)
            self.numbers = random.Random(0).sample(range(total), min(size, total))
            self._x = _taken(x, self.numbers)
            self.today = self._recorded()
        learnt, kept = ({key for own in sets for key in _keys(own)} for sets in (taught, keep))
        self.division = Division.of(
            _keys(self.today), budget, taught=learnt, pinned=kept, guides=guides
        )
        self._start()

    def _recorded(self) -> PinSet:
        return self.answers(self.model)

    def _start(self) -> None:
        self.record(self.today)

    def answers(self, model: nn.Module, runtime: Served | None = None) -> Any:
        call = Caller(model, self.options.forward)
        return self._like._record(runtime.caller(call) if runtime else call, self._x)

    def changes(self, before: Any, after: Any) -> list[Change]:
        rows = (row for row in self.division.rows if before._differs(after, row))
        return [Change(row, before._shown(row), after._shown(row)) for row in rows]

    def example(self) -> PinSet:
        return self.today[:4]


class PinLog(InputLog):
    """For any kind of pin. A row counts as changed unless it holds both before and after."""

    def _recorded(self) -> PinSet:
        return self._x

    def _start(self) -> None:
        self.record()

    def answers(self, model: nn.Module, runtime: Served | None = None) -> list[bool]:
        options = Options(forward=self.options.forward, progress=self.options.progress)
        return (check(model, self.today, [runtime], options).slack[0] > 0).tolist()

    def changes(self, before: Any, after: Any) -> list[Change]:
        rows = (row for row in self.division.rows if not (before[row] and after[row]))
        return [Change(row, self.today._shown(row), None) for row in rows]


def _keys(pins: PinSet) -> list[int]:
    return pins._inputs.checksums().tolist()


def _length(x: Any) -> int:
    if isinstance(x, Mapping):
        return _length(next(iter(x.values()), ()))
    if isinstance(x, str) or not hasattr(x, "__len__"):
        raise ValueError(f"it takes inputs as the pins have them; got {type(x).__name__}")
    return len(x[0]) if _is_parts(x) else len(x)


def _is_parts(x: Any) -> bool:
    return isinstance(x, tuple) and bool(x) and isinstance(x[0], Tensor | np.ndarray)


def _taken(x: Any, rows: list[int]) -> Any:
    """Those rows, without reading any other."""
    if isinstance(x, Mapping):
        return {key: _taken(own, rows) for key, own in x.items()}
    if _is_parts(x):
        return tuple(_taken(own, rows) for own in x)
    if isinstance(x, Tensor | np.ndarray | PinSet):
        return x[rows]
    if (reader := reader_of(x)) is not None:
        return reader.read(torch.tensor(rows))[0]
    return x.iloc[rows] if hasattr(x, "iloc") else [x[row] for row in rows]
