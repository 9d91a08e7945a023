"""The figures of the experiment, as records and as text."""

from collections.abc import Sequence
from statistics import mean, stdev
from typing import Any

import torch

from pintune._cli.paper.experiment import METHODS, Trial, errors
from pintune.control import control_norm

Record = dict[str, Any]

COLUMNS = (
    ("old error", "old_error", ".1e"),
    ("new error", "new_error", ".1e"),
    ("test error", "test_error", ".3f"),
    ("test accuracy", "test_accuracy", ".1%"),
    ("control norm", "control_norm", ".1f"),
    ("seconds", "seconds", ".2f"),
)


@torch.no_grad()
def records(trials: Sequence[Trial]) -> list[Record]:
    """Measure each method's final model afresh."""
    rows = []
    for trial in trials:
        for method, outcome in trial.outcomes.items():
            model = outcome.model
            old, new = errors(model, trial.x, trial.y).tensor_split([trial.held])
            rows.append(
                {
                    "split": trial.split,
                    "seed": trial.seed,
                    "method": method,
                    "old_error": float(old.mean()),
                    "new_error": float(new.mean()),
                    "test_error": float(errors(model, trial.x_test, trial.y_test).mean()),
                    "test_accuracy": float(
                        (model(trial.x_test) * trial.y_test > 0).double().mean()
                    ),
                    "control_norm": control_norm(model),
                    "seconds": outcome.seconds,
                    "converged": outcome.converged,
                    "penalty_weight": outcome.weight,
                }
            )
    return rows


def table(rows: Sequence[Record]) -> str:
    splits = dict.fromkeys(row["split"] for row in rows)
    blocks = [_block(split, [row for row in rows if row["split"] == split]) for split in splits]
    legend = (
        "Errors are mean distances from the ±1 labels. A phase's time includes those before it."
    )
    return "\n\n".join([*blocks, legend])


def _spread(values: Sequence[float], form: str) -> str:
    return f"{mean(values):{form}}" + (f" ± {stdev(values):{form}}" if values[1:] else "")


def _block(split: str, rows: Sequence[Record]) -> str:
    held, total = map(int, split.split("/"))
    seeds = len({row["seed"] for row in rows})
    runs = {method: [row for row in rows if row["method"] == method] for method in METHODS}
    lines = [
        f"{held} old samples and {total - held} new, "
        + ("one seed" if seeds == 1 else f"mean of {seeds} seeds ± their deviation"),
    ]
    grid = [["method", *(title for title, _, _ in COLUMNS), ""]]
    for method, own in runs.items():
        cells = [_spread([row[key] for row in own], form) for _, key, form in COLUMNS]
        short = sum(not row["converged"] for row in own)
        # Phase 2 is given a number of steps, and is not meant to converge.
        grid.append(
            [method, *cells, f"({short} not converged)" * bool(short and method != "phase2")]
        )
    widths = [max(map(len, column)) for column in zip(*grid, strict=True)]
    lines += ["  ".join(map(str.ljust, row, widths)).rstrip() for row in grid]
    ratios = [
        ours["old_error"] / theirs["old_error"]
        for ours, theirs in zip(runs["phase3"], runs["penalty"], strict=True)
    ]
    lines.append(
        f"Old error after phase 3, over the penalty method's: {mean(ratios):.3f} on average, "
        f"{max(ratios):.3f} at worst."
    )
    return "\n".join(lines)
