"""Flags that several commands share."""

import argparse
from pathlib import Path
from typing import Any

from pintune._runtimes.names import NAMED

MODEL = "a folder, a name on the Hugging Face Hub, or a network's FILE.onnx"


def keywords(args: argparse.Namespace) -> dict[str, Any]:
    """The flags that were given, for the function that the command is named after."""
    given = {name: value for name, value in vars(args).items() if value is not None}
    return {name: given[name] for name in given.keys() - {"run", "json", "on_failure"}}


def switch(parser: "argparse._ActionsContainer", flag: str, about: str) -> None:
    parser.add_argument(flag, action="store_true", default=None, help=about)


class Once(argparse.Action):
    """For a flag that names one file or column. argparse would drop all but the last."""

    def __call__(self, parser: Any, args: Any, value: Any, flag: str | None = None) -> None:
        if getattr(args, self.dest) not in (None, value):
            raise argparse.ArgumentError(self, "may be given only once")
        setattr(args, self.dest, value)


def add_budget(parser: argparse.ArgumentParser, title: str) -> None:
    group = parser.add_argument_group(title)
    group.add_argument(
        "--max-flips",
        type=lambda text: int(text) if text.isdecimal() else text,
        metavar="N|N%",
        help="how many held-out rows may go from right to wrong",
    )
    group.add_argument(
        "--max-drop", type=float, metavar="POINTS", help="how far a held-out score may fall"
    )


def add_max_changed(parser: argparse.ArgumentParser, effect: str) -> None:
    about = f"a budget such as 1%% on the share of answers that may change: {effect}"
    parser.add_argument("--max-changed", metavar="SHARE", help=about)


def add_serve(parser: argparse.ArgumentParser, more: str = "") -> None:
    parser.add_argument(
        "--serve",
        action="append",
        metavar="RUNTIME",
        help=f"the pins must hold there too: {', '.join(NAMED)}{more}. Repeat it for more. "
        "A folder remembers its runtimes, and none drops those",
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


def add_columns(parser: argparse.ArgumentParser, *, labels: bool = False) -> None:
    group = parser.add_argument_group("columns (a folder remembers those that fix was given)")
    group.add_argument("--text-column", metavar="NAME", help="default: text")
    group.add_argument("--pair-column", metavar="NAME", help="a second text (default: text_pair)")
    group.add_argument("--image-column", metavar="NAME", help="default: image, file or path")
    if labels:
        group.add_argument("--label-column", metavar="NAME", help="default: label, or fit's target")
    switch(group, "--truncate", "cut texts to the model's limit instead of refusing them")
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
        type=int,
        metavar="N",
        help="how many to record or show (default: 8, or 64 after messages)",
    )
    return group


def add_tasks(parser: argparse.ArgumentParser) -> "argparse._ArgumentGroup":
    group = parser.add_argument_group("questions, speech and rankings")
    switch(
        group,
        "--unanswerable",
        'the model may say "no answer", as in SQuAD 2.0 (default: if a file does)',
    )
    group.add_argument(
        "--language", metavar="CODE", help="of all recordings, such as en (default: detected)"
    )
    return group


def add_regions(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("regions, and ONNX networks")
    group.add_argument(
        "--max-boxes",
        type=int,
        metavar="N",
        help="into how many a proof may split a region (default: suits the network)",
    )
    switch(group, "--lowest-wins", "a network's label is its lowest output, and not its highest")


def add_reading(parser: argparse.ArgumentParser, *, labels: bool = False) -> None:
    """For a command that runs any model on a file."""
    add_device(parser)
    add_columns(parser, labels=labels)
    add_dialect(parser)
    add_language(parser)
    add_tasks(parser)
    add_regions(parser)


def add_dialect(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("reading files")
    group.add_argument("--encoding", metavar="NAME", help="of CSV and JSON files (default: utf-8)")
    group.add_argument(
        "--decimal", choices=["point", "comma"], help="the decimal mark, where a file is ambiguous"
    )
    switch(
        group,
        "--verbatim",
        "take a file as it is written where that looks like a slip, such as a completion "
        "without its first space",
    )
    switch(
        group, "--no-header", "the first row is data, and the columns are column_1, column_2, ..."
    )
