"""Check a model against a folder's pins, and list the broken ones."""

import argparse
import math

from pintune._cli import flags
from pintune._cli.console import holding, say, say_json
from pintune._cli.figures import promises
from pintune._cli.formats.cells import counted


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

    from pintune._cli.operations.model import Model
    from pintune._cli.operations.running import margins, predictions, shortfall

    task = Model.open(args.model, args, ledger).task
    found = zip(ledger.pins, margins(task, ledger.pins), strict=True)
    broken = [(pin, margin) for pin, margin in found if margin <= 0]
    said = predictions(task, [pin.sample for pin, _ in broken])
    if args.json:
        rows = [
            pin_record(pin)
            | {"prediction": p.text, "probability": p.probability}
            | {"margin": m if math.isfinite(m) else None}
            for (pin, m), p in zip(broken, said, strict=True)
        ]
        status = "broken" if broken else "verified"
        say_json({"ok": not broken, "status": status, "pins": len(ledger.pins), "broken": rows})
    elif broken:
        for (pin, _), prediction in zip(broken, said, strict=True):
            say(shortfall(task, pin, prediction))
        say(f"{len(broken):,} of {counted(len(ledger.pins), 'pin')} broken.")
        say("To mend them, pass the folder with the pins to pintune fix as --learn.")
    else:
        say(f"{holding(len(ledger.pins))}{promises(ledger.pins)}.")
    return 1 if broken else 0
