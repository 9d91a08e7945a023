"""Print to a terminal or a pipe. Results go to standard output, and remarks to standard error."""

import io
import json
import sys
from argparse import Namespace
from collections.abc import Mapping
from typing import Any, TextIO

from pintune._cli.formats.cells import printable


def say(text: str) -> None:
    print(_harmless(text, sys.stdout.encoding))


def note(*texts: str) -> None:
    for text in texts:
        print(_harmless(f"pintune: {text}", sys.stderr.encoding), file=sys.stderr)


def say_json(content: Mapping[str, Any]) -> None:
    print(json.dumps(content, default=str))


def data_stream() -> TextIO:
    """Standard output, for a file's worth of UTF-8."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace", newline="")
    return sys.stdout


def conclude(args: Namespace, status: str, summary: str, **details: object) -> int:
    """End a command that has written ``args.out``, in words or as JSON."""
    if args.json:
        say_json({"ok": True, "status": status, **details, "out": args.out})
    else:
        say(summary)
    return 0


def holding(pins: int) -> str:
    return {0: "Nothing is pinned", 1: "The one pin holds"}.get(pins, f"All {pins:,} pins hold")


def _harmless(text: str, encoding: str | None) -> str:
    """Without the control codes that a user's file may hold, and in what the stream can carry."""
    lines = "\n".join(printable(line, 2000) for line in text.split("\n"))
    return lines.encode(encoding or "utf-8", "backslashreplace").decode(encoding or "utf-8")
