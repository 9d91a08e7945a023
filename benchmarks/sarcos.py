"""A controlled ODE learns the 7 torques of a robot arm for 200 rows, 20 in each of ten rounds."""

import torch
from common import Table, arguments
from scipy.io import loadmat

import pintune as pt
from pintune.control import ControlledODE

ROUNDS, EACH, ATOL = 10, 20, 1e-6


def main():
    args = arguments(__doc__, seeds=0).parse_args()
    torch.manual_seed(0)
    rows = torch.tensor(loadmat(args.data / "control" / "sarcos_inv_test.mat")["sarcos_inv_test"])
    rows = ((rows - rows.mean(0)) / rows.std(0))[torch.randperm(len(rows))]
    x, y = rows[:, :21], rows[:, 21:]
    model, pins = ControlledODE(21, 7, state_dim=28, steps=10).double(), ()
    table = Table("rows learnt", "steps", "time", "worst error on them", "RMS error on the rest")
    for end in range(EACH, ROUNDS * EACH + 1, EACH):
        result = pt.tune(model, pt.Outputs(x[end - EACH : end], y[end - EACH : end], ATOL), pins)
        pins = result.pins
        with torch.no_grad():
            error = model(x) - y
        rest = error[ROUNDS * EACH :].square().mean().sqrt()
        worst = error[:end].abs().max()
        table.row(
            end, len(result.history), f"{result.seconds:.1f} s", f"{worst:.0e}", f"{rest:.2f}"
        )
    assert worst <= ATOL


if __name__ == "__main__":
    main()
