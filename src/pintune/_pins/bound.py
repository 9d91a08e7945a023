"""Sets of pins bound to a model, numbered straight through."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor

from pintune._errors import RowError
from pintune._inputs.numbering import Numbering
from pintune._model.evaluator import Evaluator, Evaluators, Runner
from pintune._model.probe import Traits
from pintune._pins.base import Clearance, PinRef, PinSet, with_confidence
from pintune._pins.evaluation import Batch, Evaluation, sweep
from pintune._pins.joining import joined, moved
from pintune._progress import Progress
from pintune._runtimes.base import Runtime
from pintune._runtimes.proof import Proof

# Each backward pass writes a gradient the size of the model, so it is worth more padding.
ENOUGH_FOR_GRADIENTS = 640  # Tokens.
MOST_NAMED = 6  # Pins in one message.


def named(role: str, sets: list[PinSet]) -> dict[str, PinSet]:
    """Sets by the names that messages give them."""
    return {role if len(sets) == 1 else f"{role}[{i}]": pins for i, pins in enumerate(sets)}


@contextmanager
def blaming(name: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from error


class Native(Runtime):
    """Each set in the runtime of its kind, which is prepared anew for every sweep."""

    def __init__(self, runtimes: Mapping[Evaluator, Runtime]) -> None:
        self._runtimes = runtimes
        self.batches = any(runtime.batches for runtime in runtimes.values())

    def slack(
        self, evaluator: Evaluator, rows: Tensor, most: int | None
    ) -> Iterator[tuple[Tensor, Tensor]]:
        self._runtimes[evaluator].prepare(evaluator.call.model)
        return self._runtimes[evaluator].slack(evaluator, rows, most)

    def noise(self, evaluator: Evaluator) -> float:
        return self._runtimes[evaluator].noise(evaluator)

    def calls(self, evaluator: Evaluator) -> list[str]:
        return self._runtimes[evaluator].calls(evaluator)

    def proofs(self, evaluator: Evaluator) -> Mapping[int, Proof]:
        return self._runtimes[evaluator].proofs(evaluator)


class BoundPins:
    """Measures pins on the model as it is now. Empty sets are passed over."""

    def __init__(self, runner: Runner, sets: Mapping[str, PinSet], progress: Progress) -> None:
        self.progress = progress
        self.names = list(sets)
        self.positions = [i for i, pins in enumerate(sets.values()) if len(pins)]
        self.sizes = [len(pins) for pins in sets.values()]
        self.sets: list[PinSet] = []
        self.traits: list[Traits] = []
        aligned: list[PinSet] = []
        for name, pins in sets.items():
            if len(pins):
                with blaming(name):
                    pins = pins._for(runner.call.model)
                    inputs, origin = runner.aligned(pins._inputs, pins)
                    self.traits.append(runner.traits(inputs, pins))
                    self.sets.append(pins._bind(self.traits[-1]))
                    aligned.append(moved(self.sets[-1], inputs, origin))
        self.numbering = Numbering([len(pins) for pins in self.sets])
        runtimes = {
            Evaluator(runner, pins._inputs, pins, traits): pins._runtime(runner.call)
            for pins, traits in joined(aligned, self.traits)
        }
        self.evaluators, self.native = Evaluators(runner, list(runtimes)), Native(runtimes)
        self.served: Sequence[Runtime] = ()  # Where else the pins must hold.
        self.twins: dict[Runtime, Evaluators] = {}  # Of those runtimes that have any.
        # With twins: the pins without them, and where those of each runtime start.
        self.original: BoundPins | None = None
        self.first_twin: Mapping[Runtime, int] = {}

    def __len__(self) -> int:
        return self.numbering.total

    def refs(self, pins: Tensor, first_set: int = 0) -> list[PinRef]:
        """Sets count from ``first_set``."""
        which, rows = self.numbering.locate(pins)
        pairs = zip(which.tolist(), rows.tolist(), strict=True)
        return [PinRef(self.positions[number] - first_set, row) for number, row in pairs]

    @property
    def calls(self) -> list[str]:
        each = self.evaluators.each
        return list(dict.fromkeys(call for own in each for call in self.native.calls(own)))

    @property
    def proofs(self) -> dict[PinRef, Proof]:
        """As they were last found in the pins' own runtimes."""
        found, start = dict[PinRef, Proof](), 0
        for evaluator in self.evaluators.each:
            own = self.native.proofs(evaluator)
            refs = self.refs(start + torch.tensor([*own], dtype=torch.long))
            found |= dict(zip(refs, own.values(), strict=True))
            start += len(evaluator.inputs)
        return found

    def obstacles(self, pins: Tensor) -> list[str]:
        numbers = self.numbering.locate(pins)[0].unique().tolist()
        clearances = self.clearances(None)
        return list(dict.fromkeys(clearances[n].obstacle for n in numbers))

    def subsets(self, pins: Tensor) -> tuple[PinSet, ...]:
        """What each set has of ``pins``. Sets that have none are left out."""
        return tuple(self.sets[number][rows] for number, _, rows in self.numbering.split(pins))

    def describe(self, pins: Tensor) -> str:
        words = [f"{self.names[ref.set]} row {ref.row}" for ref in self.refs(pins[:MOST_NAMED])]
        more = len(pins) - len(words)
        return ", ".join(words) + (f" and {more} more" if more else "")

    def clearances(self, headroom: float | None) -> Sequence[Clearance]:
        return [
            p._clearance(traits, headroom) for p, traits in zip(self.sets, self.traits, strict=True)
        ]

    def promise(self, confidence: Tensor) -> None:
        """Hold each pin to its ``confidence`` from now on."""
        parts = confidence.split(self.numbering.sizes)
        self.sets = [
            with_confidence(p, c) if c.any() else p for p, c in zip(self.sets, parts, strict=True)
        ]
        for evaluator, at, _ in self.evaluators.split(torch.arange(len(self))):
            if confidence[at].any():
                evaluator.readout = with_confidence(cast(PinSet, evaluator.readout), confidence[at])

    def noise(self, runtime: Runtime) -> Tensor:
        return self.evaluators.numbering.spread(
            [runtime.noise(evaluator) for evaluator in self.evaluators.each]
        )

    def slack(self, pins: Tensor, runtime: Runtime | None = None, alone: bool = False) -> Tensor:
        """Each pin's slack: positive if it holds, and −∞ if its outputs aren't finite.

        Without a runtime, this is the solver's view: a forward pass that may use caches.
        """
        slack = torch.full((len(pins),), -math.inf, dtype=torch.float64)
        for evaluator, positions, rows in self.evaluators.split(pins):
            parts = (
                runtime.slack(evaluator, rows, 1 if alone else None)
                if runtime
                else evaluator.slack(rows)
            )
            with self._naming(pins[positions], rows):
                for at, found in parts:
                    slack[positions[at]] = found.where(~found.isnan(), -math.inf)
                    self.progress.advance(len(at))
        return slack

    def require_sound(self, pins: Tensor, slack: Tensor) -> Tensor:
        if len(bad := pins[slack == -math.inf]):
            raise ValueError(f"the model's output is NaN or infinite for {self.describe(bad)}")
        return slack

    def read(self, pins: Tensor, known: Evaluation | None = None) -> Evaluation:
        """Run a few pins, and keep their values.

        ``known`` has some of them at these same weights. The pins must then be ascending.
        """
        if known is None:
            return Evaluation(pins, list(self.sweep(pins)))
        old = torch.searchsorted(pins, known.pins)
        new = (~torch.isin(pins, known.pins)).nonzero()[:, 0]
        parts = [replace(part, at=old[part.at]) for part in known.batches]
        return Evaluation(pins, parts + [replace(p, at=new[p.at]) for p in self.sweep(pins[new])])

    def sweep(self, pins: Tensor, padded: bool = True) -> Iterator[Batch]:
        for _, positions, rows in self.evaluators.split(pins):
            with self._naming(pins[positions], rows):
                for batch in sweep(self.evaluators, pins[positions], padded):
                    yield replace(batch, at=positions[batch.at])

    @torch.enable_grad()
    def differentiable(self, pins: Tensor) -> Iterator[Batch]:
        """Like ``sweep``, but the values keep their graph."""
        for evaluator, positions, rows in self.evaluators.split(pins):
            for at in evaluator.batches(rows, evaluator.tokens, enough=ENOUGH_FOR_GRADIENTS):
                score = evaluator.score(evaluator.run(rows[at]), rows[at])
                yield Batch(evaluator.readout, positions[at], rows[at], *score)

    @contextmanager
    def _naming(self, pins: Tensor, rows: Tensor) -> Iterator[None]:
        try:
            yield
        except RowError as error:
            raise ValueError(f"{self.describe(pins[rows == error.row])}: {error.cause}") from error
