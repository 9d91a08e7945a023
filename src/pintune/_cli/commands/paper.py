"""Run the paper's experiment: the three phases against their baselines and pintune's solver."""

import argparse
import json
import tempfile
from pathlib import Path

from pintune._cli import flags
from pintune._cli.console import note, say, say_json

MAX_SEEDS = 100


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="write the table, the runs and the plots here"
    )
    parser.add_argument("--seeds", type=int, default=5, metavar="N", help="default: 5")
    flags.add_json(parser, runs=[])


def run(args: argparse.Namespace) -> int:
    if not 1 <= args.seeds <= MAX_SEEDS:
        raise ValueError(f"--seeds must be from 1 to {MAX_SEEDS}, not {args.seeds}")
    if args.out is not None:
        # Both can fail, and should do so before the experiment and not after it.
        from pintune._cli.paper.plots import save_plots

        _prepare(args.out)

    from pintune._cli.paper import experiment
    from pintune._cli.paper.table import records, table

    trials = experiment.run_experiment(experiment.SPLITS, args.seeds)
    runs = records(trials)
    report = {"ok": True, "status": "finished", "runs": runs}
    if args.json:
        say_json(report)
    else:
        say(table(runs))
    if args.out is not None:
        (args.out / "runs.json").write_text(json.dumps(report, indent=1), encoding="utf-8")
        (args.out / "table.txt").write_text(table(runs) + "\n", encoding="utf-8")
        for trial in trials[:: args.seeds]:
            save_plots(trial, args.out)
        note(f"wrote the table, the runs and the plots of seed 0 to {args.out}")
    return 0


def _prepare(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise ValueError(f"--out {folder} is not a folder to write in: {error.strerror}") from error
