"""Teach an MNIST MLP 100 rotated digits that it misreads, with its training set pinned."""

import copy
from functools import partial
from statistics import mean

import digits
import replay
import torch
from common import Table, arguments, timed

import pintune as pt

FIXES, SWEEP_BATCH = 100, 2048
RATES = (3e-4, 1e-3, 3e-3)


def by_adam(model, x, y, **settings):
    def logits(rows):
        return model(x[rows])

    fixes, old = torch.arange(FIXES), torch.arange(FIXES, len(x))
    if "sweep_batch" in settings:  # Like pintune, it has to find out which pins hold.
        old = old[digits.right(model, x[FIXES:], y[FIXES:])]
    assert replay.train(model.parameters(), logits, y, fixes, old, **settings)


def by_pintune(model, x, y, **options):
    pt.tune(model, pt.Labels(x[:FIXES], y[:FIXES]), pt.Labels(x[FIXES:], y[FIXES:]), **options)


METHODS = {
    "fine-tuning": partial(by_adam, rate=1e-3, mixed=0),
    "replay": partial(by_adam, rate=1e-3, mixed=256),
    **{
        f"replay until clean, rate {rate:g}": partial(
            by_adam, rate=rate, mixed=256, sweep_batch=SWEEP_BATCH
        )
        for rate in RATES
    },
    "pintune": by_pintune,
    "pintune, headroom 3": partial(by_pintune, headroom=3.0),
    "pintune, Euclidean": partial(by_pintune, metric="euclidean"),
}


def main():
    args = arguments(__doc__).parse_args()
    x, y, x_test, y_test = digits.load(args.data)
    x_rotated, runs = digits.rotated(x_test), {name: [] for name in ("before", *METHODS)}
    for seed in range(args.seeds):
        base = digits.trained(x, y, seed)
        both = list(map(torch.cat, zip(digits.misread(base, x, y, FIXES), (x, y), strict=True)))
        held, before = digits.right(base, x, y), digits.right(base, x_test, y_test)
        was = digits.right(base, x_rotated, y_test).float().mean().item()
        runs["before"].append((0, 0, 0, was))
        for name, method in METHODS.items():
            model = copy.deepcopy(base)
            _, seconds = timed(method, model, *both)
            assert digits.right(model, both[0][:FIXES], both[1][:FIXES]).all()
            broken = int((held & ~digits.right(model, x, y)).sum())
            flips = int((before & ~digits.right(model, x_test, y_test)).sum())
            similar = digits.right(model, x_rotated, y_test).float().mean().item()
            runs[name].append((seconds, broken, flips, similar))
    ours = mean(run[0] for run in runs["pintune"])
    table = Table(
        "method", "time", "ratio", "pins broken", "negative flips", "other rotated digits"
    )
    for name, results in runs.items():
        seconds, broken, flips, similar = zip(*results, strict=True)
        counts = (", ".join(map(str, column)) for column in (broken, flips))
        time = mean(seconds)
        table.row(name, f"{time:.2f} s", f"{time / ours:.1f}", *counts, f"{mean(similar):.1%}")


if __name__ == "__main__":
    main()
