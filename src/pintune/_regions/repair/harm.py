"""How far the answers have moved, on inputs that no region asks to change."""

from collections.abc import Collection

import torch
from torch import Tensor

from pintune._regions.proofs.subject import Subject

BATCH_ROWS, BATCH_ENTRIES = 1024, 2**18
NEAR = 0.004  # A lead below this share of the usual one is a near tie.
GROWN = 10  # A lead that has grown gets room for this many times its growth.
NOTABLE_SHARE, NOTABLE_MOVE = 0.02, 0.25
_ENDS = {1: "highest", -1: "lowest"}
PLAIN = 1.0  # The weight of the outputs' mean squared change, in units of their variance.


class Harm:
    """Roughly the share of the decisions that have changed, and a little for each output's move.

    ``ends`` say what a decision is: 1 for the highest output, and −1 for the lowest.
    The outputs of the ``free`` rows of ``x`` may move, as long as their decisions stay.
    """

    def __init__(
        self,
        subject: Subject,
        x: Tensor,
        free: Tensor,
        ends: Collection[int],
        draw: torch.Generator,
    ) -> None:
        self._subject, self._draw, self._rows = subject, draw, _batch_rows(x)
        before = torch.cat([subject(part) for part in x.split(self._rows)])
        sound = before.isfinite().all(1)
        self._x, self._before = x[sound.cpu()], before[sound]
        variance = float(self._before.var(0, correction=0).sum()) or 1.0
        self._plain = (~free[sound.cpu()]).to(before) * PLAIN / variance
        self._ends: list[tuple[int, Tensor, Tensor]] = []
        closeness = torch.ones(len(self._x))
        for end in sorted(ends):
            scores = end * _scores(self._before)
            best, winner = scores.max(1, keepdim=True)
            lead = (best - scores).topk(2, largest=False).values[:, 1]
            tie = NEAR * float(lead.median()) or 1e-6
            self._ends.append((end, winner, best - scores + tie))
            closeness += (lead.median() / (lead + tie)).cpu()
        self._chances = closeness / closeness.mean()  # A near tie is drawn more often.
        self._cumulative = self._chances.double().cumsum(0)

    def __call__(self) -> Tensor:
        """On a random batch."""
        rows = self._drawn(self._rows)
        return (self._each(rows) / self._chances[rows].to(self._before)).mean()

    def remark(self) -> str | None:
        """If it is worth one."""
        now = torch.cat([self._subject(part) for part in self._x.split(4 * self._rows)])
        changed = torch.zeros_like(self._plain, dtype=torch.bool)
        for end, winner, _ in self._ends:
            changed |= (end * _scores(now)).argmax(1) != winner[:, 0]
        share = float(changed.double().mean())
        moved = float((self._plain * (now - self._before).square().sum(1)).mean() / PLAIN) ** 0.5
        among = "among inputs around the pins"
        if share > NOTABLE_SHARE:
            ends = " or ".join(_ENDS[end] for end, *_ in self._ends)
            return f"{among}, {share:.1%} now have another {ends} output"
        if moved > NOTABLE_MOVE:
            return f"{among}, the outputs moved by {moved:.2g} times their standard deviation"
        return None

    def probe(self) -> Tensor:
        """A random sum of the terms that the harm squares."""
        rows = self._drawn(self._rows // 4)
        outputs = self._subject(self._x[rows])
        change = outputs.detach() - self._before[rows]
        plain = self._plain[rows, None]
        terms = [outputs * (plain / (1 + plain * change.square())).sqrt()]
        for end, winner, leads in self._ends:  # A lead that has grown may go on growing.
            scores, moves = _scores(outputs), end * _scores(change)
            room = leads[rows] + GROWN * (moves.gather(1, winner[rows]) - moves).relu()
            terms.append((scores - scores.gather(1, winner[rows])) / room / 2)
        each = torch.cat(terms, 1)
        signs = torch.randn(each.shape, generator=self._draw)
        return (each * (signs / (self._chances[rows, None] * len(rows)).sqrt()).to(each)).sum()

    def _drawn(self, count: int) -> Tensor:
        places = torch.rand(count, generator=self._draw).double() * self._cumulative[-1]
        return torch.searchsorted(self._cumulative, places).clamp(max=len(self._x) - 1)

    def _each(self, rows: Tensor) -> Tensor:
        change = self._subject(self._x[rows]) - self._before[rows]
        total = (self._plain[rows] * change.square().sum(1)).log1p()
        for end, winner, leads in self._ends:
            moves = end * _scores(change)
            falls = (moves - moves.gather(1, winner[rows])).relu() / leads[rows]
            total = total + falls.amax(1).square().log1p()
        return total


def _batch_rows(x: Tensor) -> int:
    return max(32, min(BATCH_ROWS, BATCH_ENTRIES // x.shape[1]))


def _scores(outputs: Tensor) -> Tensor:
    """A single output decides by its sign."""
    return torch.nn.functional.pad(outputs, (1, 0)) if outputs.shape[1] == 1 else outputs
