"""1,000 fixes to the MNIST MLP under its training set: at once, and in 100 rounds of 10."""

import copy
from statistics import median

import digits
import torch
from common import Table, arguments, timed

import pintune as pt

ROUNDS, EACH = 100, 10


def main():
    args = arguments(__doc__, seeds=0).parse_args()
    x, y, x_test, y_test = digits.load(args.data)
    base = digits.trained(x, y, 0)
    held, before = digits.right(base, x, y), digits.right(base, x_test, y_test)
    keep = pt.Labels(x[held], y[held])
    sweep = median(timed(digits.right, base, x, y)[1] for _ in range(7))
    table = Table("fixes", "time of a call", "in sweeps", "pins broken", "negative flips")

    def report(name, model, seconds, fixes):
        broken = sum(
            int((~digits.right(model, *pins)).sum()) for pins in [(keep.x, keep.y), *fixes]
        )
        flips = int((before & ~digits.right(model, x_test, y_test)).sum())
        table.row(name, f"{seconds:.2f} s", f"{seconds / sweep:.1f}", broken, flips)

    model, fixes = copy.deepcopy(base), digits.misread(base, x, y, ROUNDS * EACH)
    report(
        "1,000 at once", model, timed(pt.tune, model, pt.Labels(*fixes), keep, reach=0)[1], [fixes]
    )

    model, pins, seconds, fixes = base, keep, [], []
    unused = torch.randperm(len(x)).tensor_split(ROUNDS)
    for number, rows in enumerate(unused, 1):
        fixes.append(digits.misread(model, x[rows], y[rows], EACH))
        result, took = timed(pt.tune, model, pt.Labels(*fixes[-1]), pins, reach=0)
        pins = result.pins
        seconds.append(took)
        if number in (10, 50, 100):
            report(f"rounds {number - 9} to {number}", model, median(seconds[-10:]), fixes)


if __name__ == "__main__":
    main()
