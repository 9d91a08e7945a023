"""A controlled ODE holds 16 points of the disc task and learns 48 more, beside retraining."""

import copy
from statistics import median

import torch
from common import Table, arguments, timed

import pintune as pt
from pintune.control import ControlledODE, disc

HELD, ADDED, ATOL, PEER_ERROR = 16, 48, 1e-9, 1e-4


def worst(model, x, y):
    with torch.no_grad():
        return float((model(x) - y).abs().max())


def retrain(model, x, y):
    """L-BFGS on all points, until the mean error is 1e-4 or 200 iterations gain under 1%."""
    optimizer = torch.optim.LBFGS(
        model.parameters(),
        max_iter=20,
        history_size=100,
        tolerance_grad=0,
        tolerance_change=0,
        line_search_fn="strong_wolfe",
    )

    def loss():
        optimizer.zero_grad()
        value = (model(x) - y).square().sum()
        value.backward()
        return value

    losses = []
    while (model(x) - y).abs().mean() > PEER_ERROR:
        losses.append(optimizer.step(loss).item())
        if len(losses) > 10 and losses[-1] > 0.99 * losses[-11]:
            return


def main():
    args = arguments(__doc__, data=False, seeds=5).parse_args()
    peers = "L-BFGS anew", "ratio", "old error", "L-BFGS warm", "ratio", "old error"
    table = Table("seed", "pintune", "old error", *peers)
    ratios = []
    for seed in range(args.seeds):
        torch.manual_seed(seed)
        x, y = disc(HELD + ADDED, seed=seed)
        fresh = ControlledODE(2, 1, state_dim=8, steps=10).double()
        model, pins = copy.deepcopy(fresh), pt.Outputs(x, y, atol=ATOL)
        pt.tune(model, pins[:HELD])
        warm = copy.deepcopy(model)
        models = [copy.deepcopy(warm), copy.deepcopy(warm), model]
        ours = median(timed(pt.tune, each, pins[HELD:], pins[:HELD])[1] for each in models)
        assert worst(model, x, y) <= ATOL
        cells = [seed, f"{ours:.2f} s", f"{worst(model, x[:HELD], y[:HELD]):.0e}"]
        ratios.append([])
        for peer in (fresh, warm):
            _, seconds = timed(retrain, peer, x, y)
            ratios[-1].append(seconds / ours)
            error = worst(peer, x[:HELD], y[:HELD])
            cells += [f"{seconds:.1f} s", f"{seconds / ours:.0f}", f"{error:.0e}"]
        table.row(*cells)
    anew, warm = map(median, zip(*ratios, strict=True))
    print(f"\nmedian ratio: {anew:.1f} anew, {warm:.1f} warm")


if __name__ == "__main__":
    main()
