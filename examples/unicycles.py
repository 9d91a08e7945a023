"""Park unicycles of different speeds on one spot with one control, adding them one at a time.

python examples/unicycles.py [--out unicycles.png]
"""

import argparse
from pathlib import Path

import torch
from matplotlib import colormaps
from matplotlib.figure import Figure

import pintune as pt
from pintune import control

SPEEDS = [1.0, 0.6, 1.4, 0.8, 1.2]
GOAL = [2.0, 1.0]
ATOL = 1e-6
STEPS = 20


# The state is (speed, heading, east, north), so the readout is the position. The speed scales
# turning as well as driving. If it scaled driving alone, all paths would be enlargements of one.
def drive(state):
    speed, heading = state[:, 0], state[:, 1]
    still = torch.zeros_like(speed)
    return torch.stack([still, still, speed * heading.cos(), speed * heading.sin()], dim=1)


def turn(state):
    speed = state[:, 0]
    still = torch.zeros_like(speed)
    return torch.stack([still, speed, still, still], dim=1)


def unicycle(steps):
    # Zero-padding the speed starts each unicycle at the origin, facing east.
    field = control.ControlAffine([drive, turn])
    model = control.ControlledODE(1, 2, 4, steps, horizon=10.0, field=field, integrator="rk4")
    return model.double()


def finely(model):
    """The same control, integrated with steps a tenth as long."""
    fine = unicycle(10 * STEPS)
    signal = control.get_control(model).view(STEPS, 2)
    control.set_control(fine, signal.repeat_interleave(10, dim=0).flatten())
    return fine


def steer():
    """Return the model, and the paths of all unicycles after each was added."""
    model = unicycle(STEPS)
    # Unicycles that hardly turn can't be told apart, so start by driving in circles.
    control.set_control(model, [0.3, 1.0] * STEPS)
    speeds = torch.tensor(SPEEDS, dtype=torch.float64)[:, None]
    goal = torch.tensor([GOAL], dtype=torch.float64)
    print(control.diagnose(model, speeds))
    pins, paths = (), []
    for count, speed in enumerate(speeds.split(1), start=1):
        result = pt.tune(model, pt.Outputs(speed, goal, atol=ATOL), keep=pins, metric="euclidean")
        pins = result.pins
        paths.append(model.readout(control.trajectory(finely(model), speeds)))
        miss = (model(speeds[:count]) - goal).abs().max()
        print(f"added speed {speed.item()}: {len(result.history)} steps, worst miss {miss:.1e}")
    print(f"with steps a tenth as long: worst miss {(paths[-1][:, -1] - goal).abs().max():.1e}")
    return model, paths


@torch.no_grad()
def report(model, paths, out):
    speeds = torch.linspace(min(SPEEDS), max(SPEEDS), 161, dtype=torch.float64)
    misses = (model(speeds[:, None]) - torch.tensor(GOAL)).norm(dim=1)
    print(f"worst miss at any speed from {min(SPEEDS)} to {max(SPEEDS)}: {misses.max():.3f}")
    figure = Figure((12, 3.5), layout="constrained")
    first, last, signal, between = figure.subplots(1, 4)
    for axes, stage, title in ((first, 0, "speed 1.0 pinned"), (last, -1, "all five pinned")):
        for speed, path in sorted(zip(SPEEDS, paths[stage], strict=True)):
            colour = colormaps["viridis"](speed - min(SPEEDS))
            axes.plot(*path.T, color=colour, label=f"{speed}", marker="o", markevery=[-1])
        axes.plot(0, 0, "ks")
        axes.plot(*GOAL, "r*", markersize=12)
        axes.set(title=title, xlabel="east", ylabel="north")
        axes.set_aspect("equal", adjustable="datalim")
    figure.legend(*first.get_legend_handles_labels(), title="speed", loc="outside left center")
    edges = torch.linspace(0, model.horizon, model.steps + 1)
    columns = control.get_control(model).view(model.steps, 2).T
    for values, name in zip(columns, ("drive", "turn"), strict=True):
        signal.stairs(values, edges, baseline=None, label=name, linewidth=1.5)
    signal.set(title="the one control", xlabel="time")
    signal.legend()
    between.plot(speeds, misses)
    between.set(title="distance from the goal", xlabel="speed")
    figure.savefig(out, dpi=80)
    print(f"wrote {out}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--out", type=Path, default=Path("unicycles.png"))
    args = parser.parse_args()
    report(*steer(), args.out)


if __name__ == "__main__":
    main()
