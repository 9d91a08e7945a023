"""How often the true share of changed answers is above the bound, with the search over reach on.

All traffic is a fixed set of rows, so that the true share is known. Each log is drawn from it with
replacement, and so has repeats.
"""

import copy
from collections import Counter
from statistics import mean

import fixing
import letters
import torch
from common import Table, arguments

import pintune as pt

FIXES, PINS, LOG, TRAINING = 10, 200, 1500, 5000
BUDGETS = (0.02, 0.03, 0.04, 0.05)


def trial(first, x, y, budget):
    """The reach, the bound and the true share; or nothing if the fix was refused."""
    order, right = torch.randperm(len(y)), fixing.right(first, x, y)
    fixes, pins = order[~right[order]][:FIXES], order[right[order]][:PINS]
    others = x[order[~torch.isin(order, torch.cat([fixes, pins]))]]
    model, log = copy.deepcopy(first), others[torch.randint(len(others), (LOG,))]
    learn, keep = (pt.Labels(x[rows], y[rows]) for rows in (fixes, pins))
    try:
        found = pt.tune(model, learn, keep, traffic=log, max_changed=budget).traffic
    except pt.TuningError:
        return None
    before, after = (fixing.logits(own, others).argmax(1) for own in (first, model))
    return found.reach, found.bound, float((before != after).double().mean())


def main():
    args = arguments(__doc__, seeds=200).parse_args()
    torch.manual_seed(0)
    x, y = letters.read(args.data)
    model, trials = letters.trained(x[:TRAINING], y[:TRAINING]), {own: [] for own in BUDGETS}
    for seed in range(args.seeds):
        torch.manual_seed(seed)
        budget = BUDGETS[seed % len(BUDGETS)]
        trials[budget].append(trial(model, x[TRAINING:], y[TRAINING:], budget))
    counts = "calls", "refused", "true share above the bound"
    table = Table("budget", *counts, "mean true share", "mean bound", "reach: calls")
    for budget, calls in trials.items():
        reaches, bounds, shares = [*zip(*filter(None, calls), strict=True)] or ((), (), ())
        table.row(
            f"{budget:.0%}",
            len(calls),
            calls.count(None),
            sum(map(float.__gt__, shares, bounds)),
            *(f"{mean(own):.2%}" if own else "" for own in (shares, bounds)),
            ", ".join(f"{reach:g}: {count}" for reach, count in sorted(Counter(reaches).items())),
        )


if __name__ == "__main__":
    main()
