"""Run the paper's experiment: the three phases against their baselines and pintune's solver."""

import argparse
import json
import tempfile
from pathlib import Path

from pintune._cli import flags
from pintune._cli.console import note, say, say_json

MAX_SEEDS, MAX_SAMPLES, MAX_STEPS = 100, 512, 100


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="write the table, the runs and the plots here"
    )
    parser.add_argument("--seeds", type=int, default=5, metavar="N", help="default: 5")
    parser.add_argument(
        "--field",
        choices=["two-layer", "matrix"],
        default="two-layer",
        help="f = W tanh(Ux + b), the default, or the paper's f = tanh(Ux + b)",
    )
    parser.add_argument(
        "--split",
        type=_split,
        action="append",
        metavar="OLD/ALL",
        help="how many of all samples are old; repeat it for more (default: 16/64 and 52/64)",
    )
    parser.add_argument(
        "--steps", type=int, default=10, metavar="N", help="Euler steps of the flow (default: 10)"
    )
    flags.add_json(parser, runs=[])


def run(args: argparse.Namespace) -> int:
    for flag, value, most in [
        ("--seeds", args.seeds, MAX_SEEDS),
        ("--steps", args.steps, MAX_STEPS),
    ]:
        if not 1 <= value <= most:
            raise ValueError(f"{flag} must be from 1 to {most}, not {value}")
    if args.out is not None:
        # Both can fail, and should do so before the experiment and not after it.
        from pintune._cli.paper.plots import save_plots

        _prepare(args.out)

    from pintune._cli.paper import experiment
    from pintune._cli.paper.table import records, table

    trials = experiment.run_experiment(
        [*dict.fromkeys(args.split or experiment.SPLITS)], args.seeds, args.field, args.steps
    )
    runs = records(trials)
    report = {
        "ok": True,
        "status": "finished",
        "field": args.field,
        "steps": args.steps,
        "runs": runs,
    }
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


def _split(text: str) -> tuple[int, int]:
    held, _, total = text.partition("/")
    if not (held.isdecimal() and total.isdecimal() and 0 < int(held) < int(total) <= MAX_SAMPLES):
        raise argparse.ArgumentTypeError(
            f"write it like 16/64, with some old and some new of at most {MAX_SAMPLES}; got {text}"
        )
    return int(held), int(total)


def _prepare(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise ValueError(f"--out {folder} is not a folder to write in: {error.strerror}") from error
