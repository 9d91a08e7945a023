"""Which pins hold in which runtimes, and what the model says where one doesn't."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from pintune._formats.cells import printable
from pintune._formats.samples import Answer, Pin, Prediction
from pintune._report.figures import chance, level
from pintune._runtimes.base import FORWARD
from pintune._runtimes.names import runtime_named
from pintune._runtimes.proof import Proof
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
    proof: Proof | None = None

    def words(self, task: Task) -> str:
        pin, said = self.pin, self.said
        if self.proof and self.proof.counterexample is None:
            return f"{pin}, and that is {self.proof}"
        if self.proof:
            (point,) = replace(pin.sample, inputs=task.counterexample(pin, self.proof)[0]).texts
            return (
                f"{pin}, but for {printable(point, 300)} the model says {printable(said.text, 300)}"
            )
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
        self._proofs: dict[int, Proof] = {}
        cautions: list[str] = []
        calls: list[str] = []
        for part, group in chunks(task, possible):
            found = check(task.module, group.pin_set, places, Options())
            cautions += found.cautions
            calls += found.calls
            self._proofs |= {rows[part[ref.row]]: own for ref, own in found.proofs.items()}
            for i, value in zip(part, found.slack[0].tolist(), strict=True):
                self.margins[rows[i]] = value * task.scale
            for number, refs in reversed(list(enumerate(found.broken_in.values()))):
                for ref in refs:
                    self._first[rows[part[ref.row]]] = number
        self.cautions = list(
            dict.fromkeys([*task.cautions(possible, exported=exported), *cautions])
        )
        self.calls = [task.call(possible) if c == FORWARD else c for c in dict.fromkeys(calls)]

    @property
    def proofs(self) -> list[tuple[Pin, Proof]]:
        return [(self._pins[i], self._proofs[i]) for i in sorted(self._proofs)]

    def broken(self) -> list[Broken]:
        """Each in the first place where it is."""
        failed = (i for i, margin in enumerate(self.margins) if margin <= 0)
        found = {i: self._region(i) for i in failed if self._task.is_region(self._pins[i])}
        for number, place in enumerate(self._places):
            rows = [i for i, m in enumerate(self.margins) if m <= 0 and self._first[i] == number]
            rows = [i for i in rows if i not in found]
            task = through(self._task, place.model) if place and place.model else self._task
            for i, said in zip(rows, attempts(task, [self._pins[i] for i in rows]), strict=True):
                name = place.name if place else None
                found[i] = Broken(self._pins[i], said, self.margins[i], name)
        return [found[i] for i in sorted(found)]

    def _region(self, row: int) -> Broken:
        pin, proof = self._pins[row], self._proofs.get(row)
        if proof is None or proof.counterexample is None:
            return Broken(
                pin, Prediction(Answer(), "unknown" if proof else "no such answer"), proof=proof
            )
        return Broken(pin, self._task.counterexample(pin, proof)[1], self.margins[row], proof=proof)


def stored_in(folder: Path, name: str, stored: Sequence[str]) -> Served:
    """The runtime ``name``, on its file in ``folder`` if it has a file and is among ``stored``."""
    runtime = runtime_named(name)
    return (
        runtime.on_file(name, folder / runtime.file) if runtime.file and name in stored else runtime
    )
