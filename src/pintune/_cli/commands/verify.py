"""Check a model against a folder's pins, and list the broken ones."""

import argparse
import math

from pintune._cli import flags
from pintune._cli.console import holding, say, say_json
from pintune._cli.formats.cells import counted, printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=flags.MODEL)
    parser.add_argument("--pins", metavar="DIR", help="the folder with the pins (default: MODEL)")
    flags.add_truncate(parser)
    flags.add_device(parser)
    flags.add_json(parser, pins=0, broken=[])


def run(args: argparse.Namespace) -> int:
    from pintune._cli.store.folder import has_ledger, read_ledger
    from pintune._cli.store.pin_lines import pin_record

    if args.pins is None and not has_ledger(args.model):
        raise ValueError(f"{args.model} is not a folder with pins; name one with --pins DIR")
    ledger = read_ledger(args.model if args.pins is None else args.pins)

    from pintune._cli.jobs.subject import Subject
    from pintune._cli.jobs.verdict import judge

    broken = judge(Subject.open(args.model, flags.settings(args), ledger)).broken
    if args.json:
        rows = [
            pin_record(row.pin)
            | {"prediction": row.prediction.text}
            | {"margin": row.margin if math.isfinite(row.margin) else None}
            for row in broken
        ]
        status = "broken" if broken else "verified"
        say_json({"ok": not broken, "status": status, "pins": len(ledger.pins), "broken": rows})
    elif broken:
        for row in broken:
            say(f"{row.pin}, but the model says {printable(row.prediction.text)}")
        say(f"{len(broken):,} of {counted(len(ledger.pins), 'pin')} broken.")
        say("To mend them, pass the folder with the pins to pintune fix as --learn.")
    else:
        say(f"{holding(len(ledger.pins))}.")
    return 1 if broken else 0
