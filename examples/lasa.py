"""Learn handwriting motions one after another, with no motion forgotten.

    python examples/lasa.py DATA [--out lasa.png]

DATA holds control/lasa_handwriting.npz; docs/control-examples.md says where that comes from.
"""

import argparse
import copy
import time
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure

import pintune as pt

SHAPES = ["Angle", "CShape", "GShape", "Sshape", "WShape", "Zshape"]
WAYPOINTS = 20
ATOL = 0.05  # in the data's units, in which a motion is about 50 wide
SCALE = 25.0


def load(folder):
    """Return the first demonstration of each shape, (shapes, times, 2)."""
    path = folder / "control" / "lasa_handwriting.npz"
    if not path.is_file():
        raise SystemExit(f"{path} is missing; docs/control-examples.md says how to make it")
    with np.load(path) as data:
        names = data["names"].tolist()
        return torch.tensor(data["pos"][[names.index(shape) for shape in SHAPES], 0]).double()


def inputs(shape, times):
    """A one-hot code of the shape, and the time."""
    code = torch.eye(len(SHAPES), dtype=torch.float64)[shape].expand(times, -1)
    return torch.cat([2 * code, torch.linspace(-2, 2, times, dtype=torch.float64)[:, None]], dim=1)


def fine_tune(model, x, y):
    """The usual way: minimise the error on the new motion alone."""
    pt.control.q_folded(model, x, y, atol=ATOL / SCALE, max_steps=1000)


def learn_in_turn(motions):
    torch.manual_seed(0)
    pinned = pt.control.ControlledODE(len(SHAPES) + 1, 2, state_dim=12, steps=8, width=24).double()
    plain = copy.deepcopy(pinned)
    rows = torch.linspace(0, motions.shape[1] - 1, WAYPOINTS).round().long()
    pins = ()
    for shape, motion in enumerate(motions):
        x, y = inputs(shape, len(motion))[rows], motion[rows] / SCALE
        began = time.perf_counter()
        # The paper's metric takes shorter steps than the default, which keeps the curves smooth.
        waypoints = pt.Outputs(x, y, atol=ATOL / SCALE)
        pins = pt.tune(pinned, learn=waypoints, keep=pins, metric="euclidean").pins
        print(f"learnt {SHAPES[shape]} in {time.perf_counter() - began:.1f} s")
        fine_tune(plain, x, y)
    return {"pinned": pinned, "fine-tuned": plain}, rows


@torch.no_grad()
def report(models, motions, rows, out):
    figure = Figure((12, 4.4), layout="constrained")
    grid = figure.subplots(2, len(SHAPES))
    between = np.setdiff1d(np.arange(motions.shape[1]), rows.numpy())
    for panels, (name, model) in zip(grid, models.items(), strict=True):
        drawn = SCALE * torch.stack([model(inputs(s, len(m))) for s, m in enumerate(motions)])
        errors = (drawn - motions).abs().amax(2)
        print(
            f"{name}: worst error at a waypoint {errors[:, rows].max():.3f}; between waypoints "
            f"mean {errors[:, between].mean():.3f}, worst {errors[:, between].max():.3f}"
        )
        for axes, title, motion, path in zip(panels, SHAPES, motions, drawn, strict=True):
            axes.plot(*motion.T, color="0.8", linewidth=5)
            axes.plot(*motion[rows].T, "k.", markersize=4)
            axes.plot(*path.T, color="#1b9e77" if name == "pinned" else "#d95f02")
            axes.set(title=title, xticks=[], yticks=[])
            axes.set_aspect("equal", adjustable="datalim")
        panels[0].set_ylabel(name, fontsize="large")
    figure.suptitle("After learning all six, left to right (grey: demonstration, dots: waypoints)")
    figure.savefig(out, dpi=80)
    print(f"wrote {out}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", type=Path, help="the folder of public data sets")
    parser.add_argument("--out", type=Path, default=Path("lasa.png"))
    args = parser.parse_args()
    motions = load(args.data)
    models, rows = learn_in_turn(motions)
    report(models, motions, rows, args.out)


if __name__ == "__main__":
    main()
