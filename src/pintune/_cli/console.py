"""Print to a terminal or a pipe. Results go to standard output, and remarks to standard error."""

import io
import json
import re
import shlex
import sys
from argparse import Namespace
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TextIO

from pintune._formats.cells import printable

if TYPE_CHECKING:
    from pintune._workflow.results import Outcome

KEYWORDS: set[str] = set()  # Those that have a flag. The parser adds them.
# A user's own text is in double quotes, and stays as it is.
_KEYWORD = re.compile(r""""[^"\n]*"|`(\w+)=(["']?)(.*?)\2`""")


def with_flags(text: str) -> str:
    """The library's message, with a flag wherever it names a keyword."""

    def flag(found: re.Match[str]) -> str:
        name, quote, value = found.groups()
        if name not in KEYWORDS:
            return found[0]
        bare = not quote and value in ("", "True")
        return f"--{name.replace('_', '-')}{'' if bare else ' ' + shlex.quote(value)}"

    return _KEYWORD.sub(flag, text)


def show(result: "Outcome", args: Namespace) -> int:
    """Print a result in words or as JSON, and give the exit status."""
    if args.json:
        say_json(result.to_dict())
    else:
        rows, rest = result._lines[: result._listed], result._lines[result._listed :]
        say("\n".join([*rows, *map(with_flags, rest)]))
    return 0 if result.ok else 1


def say(text: str) -> None:
    print(_harmless(text, sys.stdout.encoding))


def note(*texts: str) -> None:
    for text in texts:
        print(_harmless(f"pintune: {with_flags(text)}", sys.stderr.encoding), file=sys.stderr)


def say_json(content: Mapping[str, Any]) -> None:
    print(json.dumps(content, default=str))


def data_stream() -> TextIO:
    """Standard output, for a file's worth of UTF-8."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace", newline="")
    return sys.stdout


def _harmless(text: str, encoding: str | None) -> str:
    """Without the control codes that a user's file may hold, and in what the stream can carry."""
    lines = "\n".join(printable(line, 2000) for line in text.split("\n"))
    return lines.encode(encoding or "utf-8", "backslashreplace").decode(encoding or "utf-8")
