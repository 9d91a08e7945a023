"""``protect`` against tuned replay of the same pins: new classes and new domains, short and long.

Each method's learning rate, and replay's weight, are searched on a seed of their own for every
cell. A cell is the mean of the accuracies on unseen old samples and unseen new ones.
"""

import copy
import itertools
import statistics
import sys
from contextlib import nullcontext

import digits
import lessons
import torch
from common import Table, arguments
from torch.nn.functional import cross_entropy

import pintune as pt

BATCH, REPLAYED = 64, 128  # The second is also what the guard rehearses on these models.
STEPS = (100, 600)
WEIGHTS = (0.5, 1.5, 5)
OPTIMIZERS = {
    "SGD": (lambda p, rate: torch.optim.SGD(p, rate, fused=True), (0.05, 0.15)),
    "Adam": (lambda p, rate: torch.optim.Adam(p, rate, fused=True), (1e-3, 4e-3)),
}
LESSONS = {  # Source, network, whether the classes are new, and the number of pins.
    "MNIST, CNN: classes": (lessons.mnist, lessons.cnn, True, 200),
    "letters: classes": (lessons.letters, lessons.mlp, True, 500),
    "BANKING77: classes": (lessons.banking, lessons.mlp, True, 500),
    "MNIST: domain": (lessons.mnist, lessons.mlp, False, 200),
    "letters: domain": (lessons.letters, lessons.mlp, False, 500),
    "reviews: domain": (lessons.reviews, lessons.mlp, False, 500),
}
SEARCH_SEED = 50


def taught(lesson, name, seed, lengths, rate, weight=None):
    """Accuracy and pins broken after each of ``lengths``. Without a weight, under ``protect``."""
    torch.manual_seed(seed)
    model, found = copy.deepcopy(lesson.model), {}
    optimizer = OPTIMIZERS[name][0](model.parameters(), rate)
    (x, y), (old_x, old_y) = lesson.new, lesson.pins
    batches = torch.randint(len(y), (max(lengths), BATCH))
    with nullcontext() if weight else pt.protect(model, pt.Labels(old_x, old_y)) as guard:
        for step, rows in enumerate(batches, 1):
            optimizer.zero_grad()
            loss = cross_entropy(model(x[rows]), y[rows])
            if weight:
                drawn = torch.randperm(len(old_y))[:REPLAYED]
                loss = loss + weight * cross_entropy(model(old_x[drawn]), old_y[drawn])
            loss.backward()
            optimizer.step()
            if guard:
                guard.step()
            elif step in lengths:
                found[step] = scored(lesson, model)
    return found or {len(batches): scored(lesson, model)}


def scored(lesson, model):
    broken = int((~digits.right(model, *lesson.pins)).sum())
    return statistics.mean(lesson.accuracies(model)), broken


def compared(search, reported, name):
    """For each length: the runs of ``protect``, and those of replay."""
    rates = OPTIMIZERS[name][1]
    grid = itertools.product(rates, WEIGHTS)
    tried = {setting: taught(search, name, SEARCH_SEED, STEPS, *setting) for setting in grid}
    for steps in STEPS:
        theirs = max(tried, key=lambda setting: tried[setting][steps][0])
        ours = max(rates, key=lambda r: taught(search, name, SEARCH_SEED, [steps], r)[steps][0])
        print(f"{name}, {steps} steps: rate {ours}; rate and weight {theirs}", file=sys.stderr)
        yield [
            [taught(own, name, seed, [steps], *setting)[steps] for seed, own in enumerate(reported)]
            for setting in ([ours], theirs)
        ]


def main():
    args = arguments(__doc__).parse_args()
    torch.set_flush_denormal(True)  # Adam's moments of dead units would slow every step.
    columns = [f"{name}, {steps} steps" for name in OPTIMIZERS for steps in STEPS]
    table, gaps = Table("protect / replay", *columns, "pins broken"), []
    for title, (source, *form) in LESSONS.items():
        seeds = SEARCH_SEED, *range(args.seeds)
        search, *reported = (lessons.lesson(source(args.data), *form, seed) for seed in seeds)
        runs = torch.tensor([c for name in OPTIMIZERS for c in compared(search, reported, name)])
        accuracy, broken = runs[..., 0].mean(2), runs[..., 1].mean((0, 2))
        gaps.append(accuracy[:, 0] - accuracy[:, 1])
        cells = [f"{ours:.1f} / {theirs:.1f}" for ours, theirs in accuracy]
        table.row(title, *cells, f"{broken[0]:.0f} / {broken[1]:.1f}")
    table.row("mean difference", *(f"{gap:+.1f}" for gap in torch.stack(gaps).mean(0)), "")


if __name__ == "__main__":
    main()
