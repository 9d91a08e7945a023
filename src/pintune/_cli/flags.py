"""Flags that several commands share."""

import argparse
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pintune._runtimes.names import NAMED, require_installed
from pintune._tune.holdout import allowed_flips

MODEL = "a folder, or a name on the Hugging Face Hub"
NO_RUNTIME = "none"


def positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"must be above zero, not {text}")
    return float(text)


def whole(text: str) -> int:
    if not 0 <= int(text) < 2**63:
        raise argparse.ArgumentTypeError(f"must be zero or more, not {text}")
    return int(text)


def count(text: str) -> int:
    if not 0 < int(text) < 2**63:
        raise argparse.ArgumentTypeError(f"must be 1 or more, not {text}")
    return int(text)


class Once(argparse.Action):
    """For a flag that names one file or column. argparse would drop all but the last."""

    def __call__(self, parser: Any, args: Any, value: Any, flag: str | None = None) -> None:
        if getattr(args, self.dest) not in (None, value):
            raise argparse.ArgumentError(self, "may be given only once")
        setattr(args, self.dest, value)


def add_budget(parser: argparse.ArgumentParser, title: str) -> None:
    group = parser.add_argument_group(title)
    group.add_argument(
        "--max-flips", metavar="N|N%", help="how many held-out rows may go from right to wrong"
    )
    group.add_argument(
        "--max-drop", type=float, metavar="POINTS", help="how far a held-out score may fall"
    )


def read_budget(args: argparse.Namespace, *, held_out: bool = True) -> None:
    """Check the flags of ``add_budget``, and make a count of flips a number."""
    if (flips := args.max_flips) is not None:
        try:
            args.max_flips = flips if flips.endswith("%") else int(flips)
            allowed_flips(args.max_flips, 0)
        except ValueError:
            raise ValueError(
                f"--max-flips is a number of rows, or a share such as 1%; got {flips}"
            ) from None
    if args.max_drop is not None and not 0 <= args.max_drop <= 100:
        raise ValueError(f"--max-drop is in points, from 0 to 100; got {args.max_drop:g}")
    for flag, value in {"--max-flips": flips, "--max-drop": args.max_drop}.items():
        if value is not None and not held_out:
            raise ValueError(f"{flag} is a budget on held-out rows; name them with --holdout")


def add_serve(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--serve",
        action="extend",
        type=lambda text: text.lower().replace(",", " ").split(),
        default=[],
        metavar="RUNTIME",
        help=f"the pins must hold there too: {', '.join(NAMED)}. Repeat it for more. A folder "
        f"remembers its runtimes, and {NO_RUNTIME} drops those",
    )


def add_runtime(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--serve",
        action=Once,
        type=str.lower,
        choices=NAMED,
        metavar="RUNTIME",
        help=f"answer in this runtime, and not in PyTorch: {', '.join(NAMED)}",
    )


def served(args: argparse.Namespace, remembered: Sequence[str]) -> list[str]:
    names = [*(() if NO_RUNTIME in args.serve else remembered), *args.serve]
    names = [name for name in dict.fromkeys(names) if name != NO_RUNTIME]
    for name in names:
        require_installed(name)
    return names


def add_out(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--out",
        required=True,
        type=Path,
        metavar="DIR",
        help="a new folder for the model. All that holds your data goes to DIR.pintune",
    )


def add_history(parser: argparse.ArgumentParser, whose: str = "the model") -> None:
    parser.add_argument(
        "--history",
        action=Once,
        metavar="DIR",
        help=f"{whose}'s pins and rounds, if they are not in NAME.pintune beside it; "
        "or none, to do without them",
    )


def add_json(parser: argparse.ArgumentParser, **on_failure: object) -> None:
    """``on_failure`` gives the keys that the object has even when the command fails."""
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.set_defaults(on_failure=on_failure)


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", default="cpu", help="where the model runs (default: cpu)")


def add_truncate(parser: "argparse._ActionsContainer") -> None:
    parser.add_argument(
        "--truncate",
        action="store_true",
        default=None,
        help="cut texts to the model's limit instead of refusing them",
    )


def add_columns(parser: argparse.ArgumentParser, *, labels: bool = False) -> None:
    group = parser.add_argument_group("columns (a folder remembers those that fix was given)")
    group.add_argument("--text-column", metavar="NAME", help="default: text")
    group.add_argument("--pair-column", metavar="NAME", help="a second text (default: text_pair)")
    group.add_argument("--image-column", metavar="NAME", help="default: image, file or path")
    if labels:
        group.add_argument("--label-column", metavar="NAME", help="default: label, or fit's target")
    add_truncate(group)
    group.add_argument(
        "--ignore", action="append", metavar="NAME", help="read files as if they lacked this column"
    )


def add_language(parser: argparse.ArgumentParser) -> "argparse._ArgumentGroup":
    group = parser.add_argument_group(
        "language models (columns: prompt and completion, or messages)"
    )
    group.add_argument(
        "--chat",
        action=argparse.BooleanOptionalAction,
        help="send each prompt as a user's message, through the chat template",
    )
    group.add_argument(
        "--tokens",
        type=count,
        metavar="N",
        help="how many to record or show (default: 8, or 64 after messages)",
    )
    return group


def add_tasks(parser: argparse.ArgumentParser) -> "argparse._ArgumentGroup":
    group = parser.add_argument_group("questions, speech and rankings")
    group.add_argument(
        "--unanswerable",
        action="store_true",
        default=None,
        help='the model may say "no answer", as in SQuAD 2.0 (default: if a file does)',
    )
    group.add_argument(
        "--language", metavar="CODE", help="of all recordings, such as en (default: detected)"
    )
    return group


def add_reading(parser: argparse.ArgumentParser, *, labels: bool = False) -> None:
    """For a command that runs any model on a file."""
    add_device(parser)
    add_columns(parser, labels=labels)
    add_dialect(parser)
    add_language(parser)
    add_tasks(parser)


def add_dialect(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("reading files")
    group.add_argument("--encoding", metavar="NAME", help="of CSV and JSON files (default: utf-8)")
    group.add_argument(
        "--decimal", choices=["point", "comma"], help="the decimal mark, where a file is ambiguous"
    )
    group.add_argument(
        "--verbatim",
        action="store_true",
        default=None,
        help="take a file as it is written where that looks like a slip, such as a completion "
        "without its first space",
    )
    group.add_argument(
        "--no-header",
        dest="header",
        action="store_false",
        default=None,
        help="the first row is data, and the columns are column_1, column_2, ...",
    )
