"""Steer every start in a box into a target box, and prove it, while other starts keep their ends.

python examples/proved_landing.py [--out landing.png]
"""

import argparse
from pathlib import Path

import torch
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

import pintune as pt
from pintune import control

STARTS = [-1.2, -1.2], [-0.6, -0.6]
TARGET = [-0.2, -1.6], [0.1, -1.3]
PINNED = torch.tensor([[1.0, 1.0], [1.0, -1.0], [-1.0, 1.0]])


def paths(model, starts):
    with torch.no_grad():
        return control.trajectory(model, starts).transpose(0, 1)


def draw(axes, model, title):
    low, high = map(torch.tensor, STARTS)
    steps = torch.linspace(0, 1, 7)
    starts = low + (high - low) * torch.cartesian_prod(steps, steps)
    for points, colour in (starts, "tab:blue"), (PINNED, "tab:gray"):
        states = paths(model, points)
        axes.plot(states[..., 0], states[..., 1], color=colour, linewidth=0.5, alpha=0.6)
        axes.scatter(*states[-1].T, color=colour, s=8, zorder=3)
    for (least, most), colour in (STARTS, "tab:blue"), (TARGET, "tab:green"):
        width, height = most[0] - least[0], most[1] - least[1]
        axes.add_patch(Rectangle(least, width, height, fill=False, color=colour, linewidth=2))
    axes.set(title=title, aspect="equal", xlabel="x₁", ylabel="x₂")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("landing.png"))
    out = parser.parse_args().out
    torch.manual_seed(0)
    model = control.ControlledODE(2, 2, state_dim=2, steps=10, width=16)
    figure = Figure(figsize=(9, 4.6), layout="constrained")
    before, after = figure.subplots(1, 2, sharex=True, sharey=True)
    draw(before, model, "Before")

    landing = pt.Regions([STARTS[0]], [STARTS[1]], within=TARGET)
    kept = pt.Outputs.record(model, PINNED, atol=0.01)
    print("before:", pt.verify(model, landing).proofs[0, 0])
    result = pt.tune(model, landing, kept)
    print("after:", pt.verify(model, landing).proofs[0, 0])
    print(result.message)

    draw(after, model, "After")
    figure.savefig(out, dpi=110)


if __name__ == "__main__":
    main()
