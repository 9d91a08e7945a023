"""Show the main job on bundled data, offline.

A controlled ODE learns handwritten digits. It then learns shifted digits that it misreads, by plain
fine-tuning, by fine-tuning with replay, and with its old answers pinned.
"""

import argparse
from dataclasses import asdict

from pintune._cli import flags
from pintune._cli.console import say_json

COLUMNS = "{:<12} {:>7} {:>7} {:>9} {:>9} {:>9} {:>9} {:>8}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--seed", type=int, default=0, help="draws the split and the first weights")
    flags.add_json(parser)


def run(args: argparse.Namespace) -> int:
    from pintune._cli.demo.digits import run_demo

    demo = run_demo(args.seed)
    if args.json:
        say_json(asdict(demo))
        return 0
    print(
        f"A controlled ODE has learnt {demo.pins:,} handwritten digits: these are the pins.\n"
        f"It misreads digits that are shifted by a pixel. We teach it {demo.fixes} of those,\n"
        f"and watch {demo.held_out} held-out digits that no method sees.\n"
    )
    print(COLUMNS.format("", "fixes", "pins", "held-out", "flips", "held-out", "shifted", ""))
    names = "learnt", "broken", "to wrong", "to right", "accuracy", "accuracy", "time"
    print(COLUMNS.format("", *names))
    for row in demo.runs:
        counts = row.learned, row.broken, row.negative_flips, row.positive_flips
        seconds = "" if row is demo.runs[0] else f"{row.seconds:.2f} s"
        shares = f"{row.accuracy:.1%}", f"{row.similar:.1%}"
        print(COLUMNS.format(row.method, *counts, *shares, seconds).rstrip())
    print(
        "\nEvery pin was checked by running the model. Nothing is promised about other inputs,\n"
        "so watch a held-out set. In pintune.tune, reach= sets how far a fix carries."
    )
    return 0
