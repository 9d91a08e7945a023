"""A model, the pins that must hold on it, and the way back if they can't be made to."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from pintune._model import parameters
from pintune._model.budget import Budget
from pintune._model.calling import Caller
from pintune._model.evaluator import Runner
from pintune._model.kernels import quick_products
from pintune._model.reuse import end_reuse
from pintune._model.snapshot import Snapshot
from pintune._model.state import borrowed, finish, tuning_only
from pintune._pins.base import PinRef, Pins, PinSet, as_sets
from pintune._pins.bound import blaming, named
from pintune._pins.clashes import find_clashes
from pintune._pins.confidence import logit
from pintune._pins.verdict import alone
from pintune._progress import Progress
from pintune._runtimes.base import Runtime
from pintune._solver.outcome import Iteration, Reason, Status
from pintune._tune.cautions import cautions
from pintune._tune.distributed import OneProcess, Processes
from pintune._tune.holdout import SURE, Estimate, Holdout, Perplexity, SideEffects, VariationScore
from pintune._tune.options import Options
from pintune._tune.patch import Patch
from pintune._tune.result import Confidence, ConflictError, Result, TuningError

BARELY = 1e-9
Choice = Callable[[nn.Module, set[nn.Parameter]], set[nn.Parameter]]  # Among the trainable ones.
Scores = tuple[Tensor, Tensor]  # Slack, and log-odds.


class Problem:
    """What ``tune``, ``protect`` and ``fix --train`` share. Only the change of weights is theirs.

    On a borrowed model they call ``bind`` and ``look``, change the weights, and call
    ``score_holdout``. They end with ``solved``, or with ``failed`` and ``roll_back``.
    Pins are numbered through ``learn`` and then ``keep``.
    """

    def __init__(
        self,
        model: nn.Module,
        learn: Pins,
        keep: Pins,
        options: Options,
        choose: Choice,
        *,
        trains: bool = False,
    ) -> None:
        """``choose`` picks the parameters that change, if ``options`` names none."""
        self.began = time.perf_counter()
        self.model, self.options, self.budget = model, options, Budget(options.memory)
        self.learn, self.keep = as_sets(learn, "learn"), as_sets(keep, "keep")
        self.learned = sum(map(len, self.learn))
        self.taught = sum(map(len, self.learn[: len(self.learn) - options.reviewed]))
        self.budget.require_room(self.learned + sum(map(len, self.keep)))
        if options.limits.on_holdout and not sum(map(len, as_sets(options.holdout, "holdout"))):
            raise ValueError("max_flips and max_drop are budgets on a held-out set; pass holdout=")
        for pins in self.learn if options.confidence else ():
            if not (pins._probabilistic or pins._sets_of_inputs):
                raise ValueError(f"confidence has no meaning for {type(pins).__name__}")
        with borrowed(model):  # It refuses what isn't a model with weights.
            parameters.require_finite(model)
        self.tuned = parameters.choose(model, options.params, choose)
        end_reuse(model, unless=() if trains else self.tuned.values())
        self.snapshot = Snapshot(model, None if trains else self.tuned)
        self.history: list[Iteration] = []
        self.wanted = self._replaced = torch.arange(0)  # Those that must hold, and that gave way.
        self._skipped: list[PinRef] = []
        self._holdout: Holdout | None = None
        self.variations: VariationScore | None = None
        self.side_effects: SideEffects | None = None
        self.perplexity: Perplexity | None = None
        self.remark: str | None = None
        self.cautions: list[str] = []
        self._served_holdout: dict[str, Holdout] = {}
        self.estimate: Estimate | None = None

    def bind(self, progress: Progress, processes: Processes | None = None) -> None:
        """Check the pins against the model, and against each other."""
        options, processes = self.options, processes or OneProcess()
        holdout = as_sets(options.holdout, "holdout")
        names = [runtime.name for runtime in options.runtimes]
        call = list(self.tuned), options.replace, len(self.learn), len(self.keep), names
        processes.require_same(self.model, self.learn + self.keep + holdout, call)
        runner = Runner(Caller(self.model, options.forward), self.budget)
        sets = named("learn", self.learn) | named("keep", self.keep)
        for number, (name, pins) in enumerate(sets.items()):
            if not options.repairing and len(pins):
                with blaming(name):
                    sets[name] = pins._promised(runner.call, taught=number < len(self.learn))
        self.bound = processes.bind(runner, sets, progress)
        self.bound.served = options.runtimes
        for runtime in options.runtimes:
            runtime.prepare(self.model)
        self.unseen = processes.bind(runner, named("holdout", holdout), progress)
        replaced, clashes = find_clashes(self.bound, self.learned, replace=options.replace)
        self._replaced = torch.tensor(replaced, dtype=torch.long)
        if clashes:
            raise self._conflict(clashes)

    def _conflict(self, clashes: Sequence[Sequence[int]]) -> ConflictError:
        *others, last = (self.bound.describe(torch.tensor([pin])) for pin in clashes[0])
        reason = Reason.CYCLE if others[1:] else Reason.TWO_ANSWERS
        fault = "rank their candidates in a cycle" if others[1:] else "give one input two answers"
        more = f" ({len(clashes) - 1:,} more pairs do too)" if clashes[1:] else ""
        message = f"{', '.join(others)} and {last} {fault}{more}. Remove one of them"
        if clashes[0][0] < self.learned <= clashes[0][-1]:
            message += ", or pass replace=True to let the new answer win"
        message += ". The model is unchanged."
        at_fault = torch.tensor([pin for clash in clashes for pin in clash])
        return ConflictError(message, self.failed(reason, message, at_fault))

    def look(self, slack: Tensor) -> Tensor:
        """Settle which pins count, given their ``slack`` in a forward pass. Returns it, corrected.

        Only a pin's own runtime may leave it out. With nothing to fix, this look is also the last.
        """
        bound, pins = self.bound, torch.arange(len(slack))
        kept, noise = pins >= self.learned, bound.noise(bound.native)
        bound.require_sound(pins, slack)
        fixing = bool((slack[~kept] <= 0).any())
        doubtful = kept & (slack <= noise) if fixing else torch.ones_like(kept)
        inexact = pins[doubtful & ((noise > 0) | (fixing and not bound.evaluators.exact))]
        bound.progress.stage("checking the pins", len(inexact))
        slack[inexact] = bound.slack(inexact, bound.native)
        slack[doubtful] = alone(bound, pins[doubtful], bound.native, slack[doubtful])
        forgiven = bound.numbering.spread(
            [clearance.forgiven for clearance in bound.clearances(None)]
        )
        slack = slack.masked_fill((slack <= 0) & (slack > -forgiven), BARELY)
        staying = ~torch.isin(pins, self._replaced)
        self._skipped = bound.refs(pins[staying & kept & (slack <= 0)], len(self.learn))
        self.wanted = pins[staying & (~kept | (slack > 0))]
        self.cautions = cautions(bound)
        self._served_before = self._unseen_served([own.baseline() for own in self.options.runtimes])
        self.unseen_before = self._unseen_slack()
        self._odds = {"pins": bound.evaluators.odds, "holdout": self.unseen.evaluators.odds}
        confidence = self.options.confidence
        return slack if confidence is None else self._promise(slack, confidence)

    def tuning_only(self, parameters: Sequence[Tensor]) -> AbstractContextManager[None]:
        """Several processes must all widen the same weights, since those are sent as they are."""
        return nullcontext() if self.options.distributed else tuning_only(self.model, parameters)

    def fixes(self, holds: Tensor) -> Tensor:
        """Of the wanted pins that don't hold, all but the reviewed ones."""
        broken = self.wanted[~holds]
        return broken[(broken < self.taught) | (broken >= self.learned)]

    def _promise(self, slack: Tensor, confidence: float) -> Tensor:
        """Of every fix, and of each kept pin that has it now."""
        spare = self._odds["pins"] - logit(confidence)
        promised = (torch.arange(len(slack)) < self.taught) | (spare > 0)
        promised &= self.bound.numbering.spread([p._sets_of_inputs for p in self.bound.sets]) == 0
        self.bound.promise(promised.double() * confidence)
        return slack.minimum(spare).where(promised, slack)

    def score_holdout(self, *, judged: bool = True) -> None:
        """If it is ``judged``, this raises where the held-out set is over its budget."""
        if not len(self.unseen):
            return
        for name, after in self._unseen_served(self.options.runtimes).items():
            self._served_holdout[name] = self._compared(self._served_before[name], after)
        after = self._unseen_slack(), self.unseen.evaluators.odds
        self._holdout = self._compared((self.unseen_before, self._odds["holdout"]), after)
        places = {"": self._holdout} | {f" in {k}": v for k, v in self._served_holdout.items()}
        limits = self.options.limits
        for place, holdout in places.items() if judged else ():
            if excess := holdout.objection(limits):
                advice = "" if holdout.excess(limits) else " To accept a fall, pass max_drop=."
                message = (
                    f"every pin could hold, but{place} {excess}. The model is unchanged.{advice}"
                )
                raise TuningError(message, self.failed(Reason.OVER_BUDGET, message))

    def _compared(self, before: Scores, after: Scores) -> Holdout:
        sure = logit(self.options.confidence or SURE)
        was, now = before[0] > 0, after[0] > 0
        changes = was & ~now, now & ~was, (before[1] >= sure) & (after[1] < sure)
        worse, better, unsure = (self.unseen.refs(change.nonzero()[:, 0]) for change in changes)
        shares = float(was.double().mean()), float(now.double().mean())
        return Holdout(len(was), *shares, worse, better, unsure, was.tolist())

    def _unseen_served(self, runtimes: Sequence[Runtime]) -> dict[str, Scores]:
        """In the runtimes as they were last prepared."""
        unseen, found = self.unseen, {}
        for runtime in runtimes if len(unseen) else ():
            unseen.progress.stage(f"scoring the held-out set in {runtime.name}", len(unseen))
            slack = unseen.slack(torch.arange(len(unseen)), runtime)
            found[runtime.name] = slack, unseen.evaluators.odds
        return found

    def _confidence(self) -> dict[str, Confidence]:
        before, after = self._odds["pins"], torch.full((len(self.bound),), torch.nan).double()
        after[self.wanted] = self.bound.evaluators.odds[self.wanted]
        odds = {
            "learn": (before[: self.learned], after[: self.learned]),
            "keep": (before[self.learned :], after[self.learned :]),
            "holdout": (self._odds["holdout"], self.unseen.evaluators.odds),
        }
        known = {role: pair for role, pair in odds.items() if not pair[1].isnan().all()}
        return {role: Confidence(a.sigmoid(), b.sigmoid()) for role, (a, b) in known.items()}

    def _unseen_slack(self) -> Tensor:
        unseen = self.unseen
        unseen.progress.stage("scoring the held-out set", len(unseen))
        if not self.bound.evaluators.cached or unseen.noise(unseen.native).any():
            return unseen.slack(torch.arange(len(unseen)), unseen.native)
        with quick_products(self.model):
            return unseen.slack(torch.arange(len(unseen)))

    def solved(self, message: str | None = None) -> Result:
        """Call only when every wanted pin has been checked on the model as it is."""
        kept = len(self.wanted) - self.learned
        checked = f"{self.learned:,} learned and {kept:,} kept, all checked on the model"
        return self._result(
            Status.SOLVED,
            message or "; ".join(filter(None, [checked, self.remark])),
            self.bound.subsets(self.wanted),
            patch=Patch._between(self.snapshot.changed(), self.model),
            confidence=self._confidence(),
            estimate=self.estimate,
            variations=self.variations,
            side_effects=self.side_effects,
            served={runtime.name: runtime.model for runtime in self.options.runtimes},
            cautions=self.cautions,
            calls=self.bound.calls,
            remark=self.remark,
            learned=self.learned,
            kept=kept,
            replaced=self.bound.refs(self._replaced, len(self.learn)),
        )

    def failed(self, reason: Reason, message: str, at_fault: Tensor | None = None) -> Result:
        """Call before ``roll_back``, so that the result has the weights that were reached."""
        kept = self.wanted[self.learned :]
        return self._result(
            reason.status,
            message,
            self.bound.subsets(kept) if len(kept) else (),
            reason=reason,
            candidate=self.snapshot.state_dict(),
            conflicts=[] if at_fault is None else list(dict.fromkeys(self.bound.refs(at_fault))),
        )

    def roll_back(self) -> None:
        finish(self.snapshot.restore)

    @contextmanager
    def undone_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.roll_back()
            raise

    def _result(
        self, status: Status, message: str, pins: tuple[PinSet, ...], **more: Any
    ) -> Result:
        seconds, history = time.perf_counter() - self.began, tuple(self.history)
        return Result(
            status,
            message,
            pins,
            history=history,
            holdout=self._holdout,
            served_holdout=self._served_holdout,
            perplexity=self.perplexity,
            skipped=self._skipped,
            proofs=self.bound.proofs if hasattr(self, "bound") else {},
            seconds=seconds,
            **more,
        )
