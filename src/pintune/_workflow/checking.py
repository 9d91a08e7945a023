"""Which pins hold in which runtimes, and what the model says where one doesn't."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from pintune._formats.cells import printable
from pintune._formats.samples import Pin, Prediction
from pintune._report.figures import chance, level
from pintune._runtimes.base import FORWARD
from pintune._runtimes.names import runtime_named
from pintune._runtimes.served import Served
from pintune._tasks.base import Task, through
from pintune._tune.options import Options
from pintune._tune.verification import check
from pintune._workflow.running import attempts, chunks

Place = Served | None
"""``None`` is the checkpoint itself, in PyTorch."""


@dataclass(frozen=True)
class Broken:
    pin: Pin
    said: Prediction
    margin: float = -math.inf
    runtime: str | None = None

    def words(self, task: Task) -> str:
        pin, said = self.pin, self.said
        who = f"{self.pin}, but {f'in {self.runtime} ' if self.runtime else ''}the model"
        if pin.confidence and (answer := task.translate(pin.answer)) and answer.is_met_by(said):
            if said.probability is None:
                return f"{who} samples that less often than the {level(pin.confidence)} promised"
            now = chance(said.probability, pin.confidence)
            return f"{who} gives that {now}, and {level(pin.confidence)} was promised"
        return f"{who} says {printable(said.text)}"


class Checked:
    """``margins`` say how far inside its bounds each pin is, in the place where that is least.

    A promised confidence is such a bound. A pin whose answer the model cannot give, such as a
    class that it lacks, has minus infinity.
    """

    def __init__(
        self,
        task: Task,
        pins: Sequence[Pin],
        places: Sequence[Place] = (None,),
        *,
        exported: bool = False,
    ) -> None:
        self._task, self._pins, self._places = task, pins, places
        self.margins, self._first = [-math.inf] * len(pins), [0] * len(pins)
        own = [(i, task.translate(pin.answer)) for i, pin in enumerate(pins)]
        rows = [i for i, answer in own if answer is not None]
        possible = [replace(pins[i], answer=a) for i, a in own if a is not None]
        cautions: list[str] = []
        calls: list[str] = []
        for part, group in chunks(task, possible):
            found = check(task.module, group.pin_set, places, Options())
            cautions += found.cautions
            calls += found.calls
            for i, value in zip(part, found.slack[0].tolist(), strict=True):
                self.margins[rows[i]] = value * task.scale
            for number, refs in reversed(list(enumerate(found.broken_in.values()))):
                for ref in refs:
                    self._first[rows[part[ref.row]]] = number
        self.cautions = list(
            dict.fromkeys([*task.cautions(possible, exported=exported), *cautions])
        )
        self.calls = [task.call(possible) if c == FORWARD else c for c in dict.fromkeys(calls)]

    def broken(self) -> list[Broken]:
        """Each in the first place where it is."""
        found = {}
        for number, place in enumerate(self._places):
            rows = [i for i, m in enumerate(self.margins) if m <= 0 and self._first[i] == number]
            task = through(self._task, place.model) if place and place.model else self._task
            for i, said in zip(rows, attempts(task, [self._pins[i] for i in rows]), strict=True):
                name = place.name if place else None
                found[i] = Broken(self._pins[i], said, self.margins[i], name)
        return [found[i] for i in sorted(found)]


def stored_in(folder: Path, name: str, stored: Sequence[str]) -> Served:
    """The runtime ``name``, on its file in ``folder`` if it has a file and is among ``stored``."""
    runtime = runtime_named(name)
    return (
        runtime.on_file(name, folder / runtime.file) if runtime.file and name in stored else runtime
    )
