"""The working set: the few pins that are run at every step, out of the many that must hold."""

import math

import torch
from torch import Tensor

from pintune._model.rows import Rows
from pintune._pins.bound import BoundPins
from pintune._pins.evaluation import Evaluation
from pintune._solver.goals import Goals
from pintune._solver.outcome import Reason, Stuck

RIVALS = 3  # Rows that a label pin starts with.
REACH = 1.0  # Rows this many headrooms beyond their aim are linearised too.
NEAR = 0.5
MOST_MISSES = 20
SMALLEST_TIER = 200
QUOTA = 256  # Pins admitted at once, unless more than that are working already.
# The other pins are searched tightest first, in these shares, up to the first that has any broken.
TIERS = (1 / 64, 1 / 16, 1 / 4, 1)
# With this share of the working pins still broken, up to this many times as many are searched.
NEARLY, FEW_MORE = 0.1, 5
# Pins are dense if one search finds this many short. Then every step is likely to break some more.
DENSE = 2048
DENSE_REACH = 0.4
DENSE_STEPS = 3  # If pushing them takes more, they lie on both sides of a boundary, and can't move.
STRAYS = 64  # So few short ones are mended without their neighbours.


class WorkingSet:
    """Pins join and never leave, so the solver can't cycle. Their rows come and go."""

    def __init__(self, bound: BoundPins, wanted: Tensor, slack: Tensor, goals: Goals, most: int):
        self.bound = bound
        self.wanted = wanted
        self.slack = slack.clone()  # As last measured.
        self.goals = goals
        self.most_rows = most
        self.pins = wanted[:0]
        self.dense = False
        self._modest_aim: Tensor | None = None  # From before dense pins were pushed.
        self._steps = 0  # Since the last search.
        self._inside = torch.zeros(len(bound), dtype=torch.bool)
        # How often a row that was left out broke each pin. Every time, twice as many are taken.
        self._misses = torch.zeros(len(bound), dtype=torch.long)
        widths = bound.numbering.spread([math.prod(traits.shape) for traits in bound.traits])
        self._cost = widths.where(goals.banded, RIVALS)

    def start(self) -> None:
        """Admit the broken pins, and those that mending them is sure to break."""
        short = self.wanted[self.short(self.wanted)]
        broken = short[self.slack[short] <= 0]
        # A pin with one bound needs at least one row. One with two needs a row for each output.
        needed = int(self._cost[broken].where(self.goals.banded[broken], 1).sum())
        if needed > self.most_rows:
            reason = (
                f"they need {needed:,} rows at once, more than the {self.most_rows:,} that fit in "
                "memory. Raise `memory=`, or learn them in several rounds."
            )
            raise Stuck(Reason.ROW_LIMIT, broken, reason)
        if len(short):
            self.admit(short, self.most_rows)
            move = (self.goals.aim[short] - self.slack[short]).max()
            self.admit(self.wanted[self.goals.limit[self.wanted] < move / 10], self.most_rows)

    def restart(self) -> None:
        """After something other than a step has changed the weights."""
        self.slack[self.pins] = self.bound.slack(self.pins)
        self.pins, self._inside = self.wanted[:0], torch.zeros_like(self._inside)
        self.start()

    def short(self, pins: Tensor) -> Tensor:
        return self.slack[pins] < self.goals.floor[pins]

    def admit(self, pins: Tensor, quota: int) -> None:
        """Take the worst of ``pins``, as many as ``quota`` and the limit on rows allow."""
        pins = pins[~self._inside[pins]]
        pins = pins[(self.slack[pins] - self.goals.aim[pins]).argsort(stable=True)][:quota]
        room = max(self.most_rows - float(self._cost[self.pins].sum()), self.most_rows / 8)
        pins = pins[: max(1, int((self._cost[pins].cumsum(0) <= room).sum()))]
        self._inside[pins] = True
        self.pins = self._inside.nonzero()[:, 0]

    def watch_closely(self, pins: Tensor) -> None:
        """Linearise every row of ``pins`` from now on."""
        self._misses[pins] = MOST_MISSES

    def read(self, known: Evaluation | None = None) -> Evaluation:
        evaluation = self.bound.read(self.pins, known)
        self.slack[self.pins] = evaluation.slack
        return evaluation

    def rows(self, evaluation: Evaluation) -> Rows:
        effort = 2 ** self._misses[self.pins].clamp(max=MOST_MISSES)
        reach = self.goals.usual[self.pins] * (DENSE_REACH if self.dense else REACH) * effort
        reach = reach.where(~self.goals.banded[self.pins], math.inf)
        rows = evaluation.rows(self.goals.aim[self.pins] + reach, RIVALS * effort)
        if len(rows) > self.most_rows:
            spare = rows.slack(evaluation.values(rows)) - self.goals.aim[self.pins[rows.sample]]
            rows = rows[spare.argsort()[: self.most_rows]]
        return rows

    def update(self, evaluation: Evaluation, rows: Rows) -> None:
        """Take in the reading after a step on ``rows``."""
        self.slack[self.pins] = evaluation.slack
        seen = torch.full_like(evaluation.slack, math.inf)
        seen.scatter_reduce_(0, rows.sample, rows.slack(evaluation.values(rows)), "amin")
        missed = self.short(self.pins) & (evaluation.slack < seen - 1e-9)
        self._misses[self.pins] += missed
        self.goals.overshoot(self.pins[missed])
        self._steps += 1
        if self._steps > DENSE_STEPS:
            self.back_off()

    def back_off(self) -> bool:
        """Stop pushing dense pins, for good. False if none were being pushed."""
        if not self.dense or self._modest_aim is None:
            return False
        self.goals.lower(self._modest_aim)
        self.dense = False
        return True

    def worth_a_look(self) -> bool:
        """Whether to search now, so that the last few edits and the pins they broke share steps."""
        nearly = (self.slack[self.pins] <= 0).double().mean() <= NEARLY
        return self.goals.crowded and bool(nearly) and len(self.wanted) <= FEW_MORE * len(self.pins)

    def search(self) -> bool:
        """Run the other pins until some fall short, and admit those. False if none does."""
        others = self.wanted[~self._inside[self.wanted]]
        room, total, self._steps = (self.slack / self.goals.usual)[others], len(others), 0
        for share in TIERS:
            done = total - len(others)
            count = min(total, max(SMALLEST_TIER, math.ceil(total * share))) - done
            rest = torch.ones_like(others, dtype=torch.bool)
            rest[room.topk(count, largest=False, sorted=False).indices] = False
            tier, others, room = others[~rest], others[rest], room[rest]
            self.bound.progress.stage("looking for broken pins", total, done)
            self.slack[tier] = self.bound.slack(tier)
            if len(short := tier[self.short(tier)]):
                if self._modest_aim is None and (~self.goals.banded[short]).sum() > DENSE:
                    self.dense, self._modest_aim = True, self.goals.aim.clone()
                (self._clear if self.dense else self._watch)(short, tier)
                return True
        return False

    def _watch(self, short: Tensor, tier: Tensor) -> None:
        """Admit ``short`` pins, and some of their ``tier`` that may be next."""
        near = tier[self.slack[tier] < (self.goals.aim + NEAR * self.goals.usual)[tier]]
        self.admit(short, max(QUOTA, len(self.pins)))
        self.admit(near, QUOTA)
        if self.goals.crowded:
            self.goals.overshoot(near[self._inside[near]])

    def _clear(self, short: Tensor, tier: Tensor) -> None:
        """Push the tightest pins well inside their bounds, once. Their neighbours move with them.

        If each only got back the little that it had, thousands would bind in every later step.
        """
        goals, quota = self.goals, max(DENSE, len(self.pins))
        goals.rest(self.pins)
        self.admit(short, quota)
        if STRAYS < len(short) < quota:
            self.admit(tier[self.slack[tier] < goals.usual[tier]], quota - len(short))
        goals.overshoot(tier[self._inside[tier]])
