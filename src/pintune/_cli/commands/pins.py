"""Print the inputs of a folder's pins, to send to any server.

Give its answers, in a column "prediction", to verify --predictions.
"""

import argparse

from pintune._cli import flags
from pintune._cli.console import data_stream, note, say_json
from pintune._formats.cells import counted
from pintune._formats.export import PIN_ID, write_csv


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", help="a folder that pintune wrote")
    flags.add_history(parser)
    parser.add_argument("--jsonl", action="store_true", help="print JSON Lines, and not CSV")


def run(args: argparse.Namespace) -> int:
    from pintune._workflow.log import pins

    records = pins(args.folder, history=args.history)
    if args.jsonl:
        for record in records:
            say_json(record)
        return 0
    columns = list(dict.fromkeys([PIN_ID, *(key for record in records for key in record)]))
    rows = ([record.get(key) for key in columns] for record in records)
    if guarded := write_csv([columns, *rows], data_stream()):
        note(
            f"{counted(guarded, 'text')} got an apostrophe in front, so that no spreadsheet takes "
            "it for a formula. Take that off before you send it to a server, or use --jsonl"
        )
    return 0
