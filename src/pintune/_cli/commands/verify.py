"""Check a model, an ONNX file or a server's answers against a folder's pins."""

import argparse

from pintune._cli import flags
from pintune._cli.console import holding, note, say, say_json
from pintune._cli.figures import places, promises
from pintune._cli.formats.cells import counted


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", metavar="MODEL", help=f"{flags.MODEL}; or FILE.onnx")
    parser.add_argument("--pins", metavar="DIR", help="the folder with the pins (default: MODEL)")
    parser.add_argument(
        "--predictions",
        metavar="FILE",
        help="in place of a model: any server's answers to what pintune pins prints",
    )
    flags.add_serve(parser)
    flags.add_truncate(parser)
    flags.add_device(parser)
    flags.add_json(parser, pins=0, broken=[])
    flags.add_dialect(parser, header=False)


def run(args: argparse.Namespace) -> int:
    from pintune._cli.operations.verifying import record, verify

    found = verify(args)
    pins, broken = found.model.ledger.pins, found.broken
    note(*found.cautions)
    if args.json:
        state = {"ok": not broken, "status": "broken" if broken else "verified", "pins": len(pins)}
        say_json({**state, "broken": list(map(record, broken)), "runtimes": found.runtimes})
    elif broken:
        for own in broken:
            say(own.words(found.model.task))
        say(f"{len(broken):,} of {counted(len(pins), 'pin')} broken.")
        say(found.advice)
    else:
        say(f"{holding(len(pins))}{promises(pins)}.")
        for line in places(found.runtimes):
            say(line)
    return 1 if broken else 0
