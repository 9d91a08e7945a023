"""Who does the work of a call: this process alone, or all ranks of ``torch.distributed``.

Every rank sweeps its shard of the pins, and they add up their slacks. From those the leader gathers
the working set and takes the steps. Its weights go to the others before each sweep and at the end.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import astuple
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from pintune._files import digest
from pintune._model.evaluator import Runner
from pintune._model.precision import widened
from pintune._pins.base import PinSet
from pintune._pins.bound import BoundPins
from pintune._pins.evaluation import Evaluation
from pintune._progress import Progress
from pintune._runtimes.base import Runtime
from pintune._solver.outcome import Iteration, Reason, Stuck
from pintune._tune.link import Link

SHARD_RUN = 32  # Pins are dealt out in runs, which lie together in a file.


class Processes(Protocol):
    leads: bool

    def require_same(self, model: nn.Module, sets: Sequence[PinSet], options: object) -> None: ...

    def bind(self, runner: Runner, sets: Mapping[str, PinSet], progress: Progress) -> BoundPins: ...

    def lead(
        self, work: Callable[[], None], parameters: Sequence[Tensor], history: list[Iteration]
    ) -> None:
        """The leader does ``work`` on the pins bound first. All get its weights and its outcome."""

    def from_leader(self, value: Any) -> Any:
        """The leader's ``value``, which must suit JSON."""


@contextmanager
def assembled(distributed: bool | Link) -> Iterator[Processes]:
    """The block ends well only if it has for all. A link that is given is left open."""
    if not distributed:
        yield OneProcess()
        return
    link = distributed if isinstance(distributed, Link) else Link()
    try:
        yield Ranks(link)
        link.add(torch.zeros(1))
    finally:
        if link is not distributed:
            link.close()


class OneProcess:
    leads = True

    def require_same(self, model: nn.Module, sets: Sequence[PinSet], options: object) -> None:
        return

    def bind(self, runner: Runner, sets: Mapping[str, PinSet], progress: Progress) -> BoundPins:
        return BoundPins(runner, sets, progress)

    def lead(
        self, work: Callable[[], None], parameters: Sequence[Tensor], history: list[Iteration]
    ) -> None:
        work()

    def from_leader(self, value: Any) -> Any:
        return value


class Ranks:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._bound: list[ShardedPins] = []
        self.leads = link.leads

    def require_same(self, model: nn.Module, sets: Sequence[PinSet], options: object) -> None:
        if isinstance(model, DistributedDataParallel):
            raise ValueError("pass the model inside DistributedDataParallel: model.module")
        state = {k: v.to_dense() for k, v in model.state_dict().items() if isinstance(v, Tensor)}
        own = {
            "weights": digest(state),
            "pins": repr([(pins, pins._fingerprint()) for pins in sets]),
            "options": repr(options),
        }
        leaders = self._link.spread_json(own)
        differ = self._link.add(torch.tensor([int(own[key] != leaders[key]) for key in own]))
        for key, count in zip(own, differ.tolist(), strict=True):
            if count:
                raise ValueError(
                    f"the processes have different {key}. "
                    "Make the same call in each; pintune shares out the pins itself"
                )

    def bind(self, runner: Runner, sets: Mapping[str, PinSet], progress: Progress) -> BoundPins:
        self._bound.append(ShardedPins(runner, sets, progress, self._link))
        return self._bound[-1]

    def lead(
        self, work: Callable[[], None], parameters: Sequence[Tensor], history: list[Iteration]
    ) -> None:
        bound, outcome = self._bound[0], {}
        if self.leads:
            try:
                with bound.leading(parameters):
                    work()
            except Stuck as stuck:
                outcome = {"reason": stuck.reason, "pins": stuck.pins.tolist(), "why": str(stuck)}
            self._link.spread_json({"do": "end"})
        else:
            bound.follow(parameters)
        self._link.spread_weights(parameters)
        outcome, steps = self._link.spread_json([outcome, list(map(astuple, history))])
        history[:] = [Iteration(*step) for step in steps]
        if outcome:
            pins = torch.tensor(outcome["pins"], dtype=torch.long)
            raise Stuck(Reason(outcome["reason"]), pins, outcome["why"])

    def from_leader(self, value: Any) -> Any:
        return self._link.spread_json(value)


class ShardedPins(BoundPins):
    """All ranks call ``slack`` together, except while the leader solves and gives the orders."""

    def __init__(
        self, runner: Runner, sets: Mapping[str, PinSet], progress: Progress, link: Link
    ) -> None:
        super().__init__(runner, sets, progress)
        self._link, self._call = link, runner.call
        self._tuned: Sequence[Tensor] | None = None

    @property
    def _views(self) -> list[Runtime | None]:
        return [None, self.native, *self.served]

    def slack(self, pins: Tensor, runtime: Runtime | None = None, alone: bool = False) -> Tensor:
        if (alone and self._tuned is not None) or not len(pins):
            return super().slack(pins, runtime, alone)
        if self._tuned is not None:
            order = {"do": "sweep", "count": len(pins), "in": self._views.index(runtime)}
            self._link.spread_json(
                order | {"wide": self._call.widened, "cached": self.evaluators.cached}
            )
            self._link.spread(pins.contiguous())
            self._link.spread_weights(self._tuned)
        own = pins // SHARD_RUN % self._link.size == self._link.rank
        found = torch.zeros(2, len(pins), dtype=torch.float64)
        found[0, own] = super().slack(pins[own], runtime, alone)
        found[1, own] = self.evaluators.odds[pins[own]]
        self.progress.advance(int((~own).sum()))
        slack, odds = self._link.add(found)
        self.evaluators.note_odds(pins, odds)
        return slack

    def read(self, pins: Tensor, known: Evaluation | None = None) -> Evaluation:
        if self._tuned is not None:
            self._link.spread_json({"do": "wait"})  # Keeps the others from timing out.
        return super().read(pins, known)

    @contextmanager
    def leading(self, parameters: Sequence[Tensor]) -> Iterator[None]:
        self._tuned = parameters
        try:
            yield
        finally:
            self._tuned = None

    def follow(self, parameters: Sequence[Tensor]) -> None:
        while (order := self._link.spread_json())["do"] != "end":
            if order["do"] == "sweep":
                pins = self._link.spread(torch.empty(order["count"], dtype=torch.long))
                if not order["cached"]:
                    self.evaluators.drop_shortcuts()
                with widened(self._call.model) if order["wide"] else nullcontext():
                    self._link.spread_weights(parameters)
                    if runtime := self._views[order["in"]]:
                        runtime.prepare(self._call.model)
                    self.slack(pins, runtime)
