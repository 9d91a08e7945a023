"""Ten fixes to an MNIST MLP of a million parameters, with every logit of its pins held to 0.01."""

import copy

import digits
import torch
from common import Table, arguments, isolated, timed

import pintune as pt

WIDTH, FIXES, ATOL, SIZES = 680, 10, 1e-2, (500, 5000)


@torch.no_grad()
def repair(model, fixes, x):
    model = copy.deepcopy(model)  # It arrives in memory that it shares with the parent process.
    keep = pt.Outputs.record(model, x, atol=ATOL)
    result, seconds = timed(pt.tune, model, pt.Labels(*fixes), keep)
    assert digits.right(model, *fixes).all()
    worst = float((model(x) - keep.y).abs().max())
    return seconds, len(result.history), max(step.binding for step in result.history), worst


def main():
    args = arguments(__doc__, seeds=0).parse_args()
    x, y, _, _ = digits.load(args.data)
    model = digits.trained(x, y, 0, WIDTH)
    fixes = digits.misread(model, x, y, FIXES)
    table = Table("pins", "time", "steps", "binding rows", "worst error", "peak memory")
    for size in SIZES:
        (seconds, steps, binding, worst), peak = isolated(repair, model, fixes, x[:size].clone())
        cells = f"{seconds:.0f} s", steps, f"{binding:,}", f"{worst:.4f}", f"{peak:.1f} GB"
        table.row(f"{size:,}", *cells)


if __name__ == "__main__":
    main()
