"""The inputs whose answers a repair spares."""

import torch
from torch import Tensor

from pintune._regions.proofs.attack import margins_at
from pintune._regions.proofs.subject import Subject
from pintune._regions.repair.cover import Cover

FEWEST_ROWS, MOST_ROWS, MOST_ENTRIES = 1024, 100_000, 2**24
ENOUGH = 1000  # So many known inputs show what the model is used for.
FEW_INPUTS = 32  # With more, random inputs are like none that a model is given.
INSIDE = 0.05  # The share that is drawn from the new regions.


def most_rows(size: int) -> int:
    return max(FEWEST_ROWS, min(MOST_ROWS, MOST_ENTRIES // size))


def spared(subject: Subject, cover: Cover, new: Tensor, known: Tensor) -> tuple[Tensor, Tensor]:
    """Flat inputs, and which of them lie in a ``new`` region. None is a counterexample."""
    draw, (low, high) = torch.Generator().manual_seed(0), (own.float() for own in cover.regions)
    x, regions = _guessed(known, torch.cat([known, low, high]), draw), new.nonzero()[:, 0]
    if len(regions):
        among = regions[torch.arange(int(INSIDE * len(x))) % len(regions)]
        x = torch.cat(
            [x, low[among].lerp(high[among], torch.rand(low[among].shape, generator=draw))]
        )
    free, wrong = torch.zeros(2, len(x), dtype=torch.bool)
    for region in regions:
        inside = ((x >= low[region]) & (x <= high[region])).all(1).nonzero()[:, 0]
        for rows in inside.split(FEWEST_ROWS) if len(inside) else ():
            conditions = cover.demands[region.expand(len(rows))]
            free[rows], wrong[rows] = (
                True,
                wrong[rows] | (margins_at(subject, x[rows], conditions) <= 0),
            )
    kept = ~wrong | wrong.all()
    return x[kept], free[kept]


def _guessed(known: Tensor, seen: Tensor, draw: torch.Generator) -> Tensor:
    """The ``known`` inputs, mixes of all that were ``seen``, and random ones if those are few.

    Nobody says what the inputs range over, so that is guessed in two ways: each input over three
    times the range that it was seen in, and all over one range, as normalised inputs are.
    """
    size = seen.shape[1]
    spare = most_rows(size) - len(known)
    count = 0 if len(known) >= ENOUGH else spare * 7 // 8 if size <= FEW_INPUTS else spare // 8
    pairs = seen[torch.randint(len(seen), (2, min(spare - count, 16 * len(seen))), generator=draw)]
    mixed = pairs[0].lerp(pairs[1], torch.rand(pairs.shape[1], 1, generator=draw) / 2)
    least, most = seen.amin(0), seen.amax(0)
    random = torch.rand(count, size, generator=draw)
    near, far = random[: count // 4], random[count // 4 :]
    near = least + (most - least) * (3 * near - 1)
    return torch.cat([known, mixed, near, least.min() + (most.max() - least.min()) * far])
