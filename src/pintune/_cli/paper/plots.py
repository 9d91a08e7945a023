"""Pictures of one trial. This module needs the ``plot`` extra."""

from pathlib import Path

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Circle
from torch import Tensor

from pintune._cli.paper.experiment import EXACT, Trial, errors
from pintune.control import ControlledODE, trajectory
from pintune.control._disc import HALF_SIDE, RADIUS

INSIDE, OUTSIDE = "#d95f02", "#1f78b4"
OLD, NEW = "#222222", "#1b9e77"
TITLES = {
    "q-folded": "q-folded",
    "penalty": "penalty",
    "phase3": "three phases",
    "solver": "solver",
}


def save_plots(trial: Trial, folder: Path) -> None:
    for name, draw in (("errors", _errors), ("trajectories", _paths), ("regions", _regions)):
        figure = draw(trial)
        new = len(trial.x) - trial.held
        figure.suptitle(f"{trial.held} old samples and {new} new, seed {trial.seed}")
        figure.savefig(folder / f"{name}-{trial.held}-of-{len(trial.x)}.png", dpi=90)


def _errors(trial: Trial) -> Figure:
    figure = Figure((12, 3.2), layout="constrained")
    *panels, last = figure.subplots(1, 4)
    groups = (["q-folded"], ["penalty"], ["phase1", "phase2", "phase3"])
    for axes, methods in zip(panels, groups, strict=True):
        parts = [h.errors for method in methods if (h := trial.outcomes[method].history)]
        old, new = torch.cat([parts[0], *(p[1:] for p in parts[1:])]).tensor_split([trial.held], 1)
        axes.semilogy(old.mean(1), color=OLD, label="old samples")
        axes.semilogy(new.mean(1), color=NEW, label="new samples")
        axes.set(title=TITLES[methods[-1]], xlabel="iteration", ylim=(1e-4, 10))
        begin = 0
        for number, part in enumerate(parts if len(parts) > 1 else [], start=1):
            axes.axvline(begin, color="0.7", linewidth=0.8)
            axes.annotate(f" {number}", (begin, 4))
            begin += len(part) - 1
    panels[0].set_ylabel("mean error")
    panels[0].legend(loc="lower left")
    # The solver reports by how much its worst pin misses the tolerance.
    worst = [violation + EXACT for violation in trial.outcomes["solver"].violations]
    last.semilogy([errors(trial.start, trial.x, trial.y).max(), *worst], ".-", color="#7570b3")
    last.set(title="solver", xlabel="iteration", ylabel="worst error of any sample")
    return figure


def _paths(trial: Trial) -> Figure:
    figure = Figure((12, 3.2), layout="constrained")
    models = {"before": trial.start}
    models |= {TITLES[m]: trial.outcomes[m].model for m in ("penalty", "phase3", "solver")}
    panels = figure.subplots(1, 4, sharey=True)
    for axes, (title, model) in zip(panels, models.items(), strict=True):
        times = torch.linspace(0, model.horizon, model.steps + 1)
        readouts = model.readout(trajectory(model, trial.x))[..., 0]
        for row, (path, colour) in enumerate(zip(readouts, _colours(trial.y), strict=True)):
            width, alpha = (1.3, 0.9) if row < trial.held else (0.7, 0.35)
            axes.plot(times, path, color=colour, linewidth=width, alpha=alpha)
        axes.scatter([model.horizon] * 2, [1, -1], c=[INSIDE, OUTSIDE], edgecolors="k", zorder=3)
        axes.set(title=title, xlabel="time (old samples bold, new faint)")
    panels[0].set_ylabel("readout of the state")
    return figure


def _regions(trial: Trial) -> Figure:
    figure = Figure((13, 3.3), layout="constrained")
    models = {"before": trial.start} | {t: trial.outcomes[m].model for m, t in TITLES.items()}
    for axes, (title, model) in zip(figure.subplots(1, 5), models.items(), strict=True):
        _region(axes, model, trial)
        axes.set_title(title)
    figure.supxlabel(
        "dots: old samples    crosses: new samples    dashed: the true disc", fontsize="medium"
    )
    return figure


@torch.no_grad()
def _region(axes: Axes, model: ControlledODE, trial: Trial) -> None:
    side = torch.linspace(-HALF_SIDE, HALF_SIDE, 121)
    values = model(torch.cartesian_prod(side, side)).view(len(side), -1).T.clamp(-1, 1)
    axes.contourf(side, side, values, levels=[-2, 0, 2], colors=[OUTSIDE, INSIDE], alpha=0.2)
    axes.add_patch(Circle((0, 0), RADIUS, fill=False, linestyle="--", color="0.3"))
    for rows, marker in ((slice(trial.held), "o"), (slice(trial.held, None), "x")):
        x = trial.x[rows]
        axes.scatter(x[:, 0], x[:, 1], s=18, c=_colours(trial.y[rows]), marker=marker)
    axes.set(aspect="equal", xticks=[], yticks=[])


def _colours(y: Tensor) -> list[str]:
    return [INSIDE if label > 0 else OUTSIDE for label in y.flatten()]
