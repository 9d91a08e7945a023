"""List the rows of a file that two models answer differently.

Where the file has the right answers, say which got worse and which better.
"""

import argparse
from pathlib import Path
from typing import Any

from pintune._cli import figures, flags
from pintune._cli.console import say, say_json
from pintune._cli.formats.cells import counted, printable
from pintune._cli.report.difference import Changed, Confident, Difference

LISTED = 50


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("old", metavar="OLD", help=flags.MODEL)
    parser.add_argument("new", metavar="NEW", help="another, for the same task")
    parser.add_argument("file", metavar="FILE", help="inputs, with or without their answers")
    parser.add_argument(
        "--report", "--out", type=Path, metavar="FILE", help="also write a page, such as diff.html"
    )
    flags.add_history(parser, "NEW")
    flags.add_runtime(parser)
    parser.add_argument(
        "--threshold",
        type=float,
        metavar="P",
        help="count the answers of at least this confidence, and the wrong ones among them "
        "(default: that of the folder's last round, or 0.9)",
    )
    flags.add_budget(parser, "a budget on the rows with answers (past it, the exit status is 1)")
    flags.add_json(parser)
    flags.add_reading(parser, labels=True)


def run(args: argparse.Namespace) -> int:
    flags.read_budget(args)
    if args.threshold is not None and not 0 < args.threshold < 1:
        raise ValueError(f"--threshold is a probability between 0 and 1; got {args.threshold:g}")
    if args.report and args.report.suffix.lower() not in (".html", ".htm"):
        args.report /= "report.html"
    from pintune._cli.operations.differing import diff
    from pintune._cli.report.page import render_difference

    found, task = diff(args)
    if args.report:
        args.report.parent.mkdir(parents=True, exist_ok=True)
        args.report.write_text(render_difference(task, found), "utf-8", "backslashreplace")
    if args.json:
        say_json(_record(found) | {"report": args.report})
    else:
        say("\n".join(_lines(found, args.report)))
    return 1 if found.excess else 0


def _lines(found: Difference, report: Path | None) -> list[str]:
    lines = [
        f"{own.verdict}: {own.sample}: {printable(own.old.text)} -> {printable(own.new.text)}"
        for own in found.changes[:LISTED]
    ]
    if more := len(found.changes[LISTED:]):
        lines.append(f"and {more:,} more, which --json lists")
    rows, where = counted(found.rows, "row"), f" in {found.runtime}" if found.runtime else ""
    lines.append(f"{len(found.changes):,} of {rows} answered differently{where}.")
    if found.labelled:
        scores = figures.scores(found.labelled, None, probabilistic=False)
        lines.append(f"{figures.held_out(scores, 'labelled row')}.")
    if sure := found.confident:
        lines.append(
            f"At a confidence of {figures.level(sure.threshold)} or more: "
            "{:,} -> {:,} of those are answered, {:,} -> {:,} wrongly.".format(
                *sure.answered, *sure.wrong
            )
        )
    lines += figures.measured(found.measures, found.titles)
    lines += [f"Over the budget: {found.excess}."] if found.excess else []
    return [*lines, f"See {report}" if report else "For a page of them, add --report diff.html."]


def _record(found: Difference) -> dict[str, Any]:
    held = found.labelled and figures.scores(found.labelled, None, probabilistic=False)
    state = {"ok": not found.excess, "status": "over_budget" if found.excess else "compared"}
    counts = {"rows": found.rows, "changed": len(found.changes), "labelled": held}
    served = {"runtime": found.runtime or "torch", "confident": _confident(found.confident)}
    changes = [*map(_change, found.changes)]
    return {**state, **counts, **served, **found.measures, "changes": changes}


def _confident(sure: Confident | None) -> dict[str, Any] | None:
    if sure is None:
        return None
    counts = {"answered": sure.answered, "wrong": sure.wrong}
    pairs = {name: {"before": old, "after": new} for name, (old, new) in counts.items()}
    return {"threshold": sure.threshold, **pairs}


def _change(own: Changed) -> dict[str, Any]:
    said = {"old": own.old.text, "new": own.new.text, "wanted": own.wanted and str(own.wanted)}
    return {"row": own.sample.row, "inputs": own.sample.cells, **said, "verdict": own.verdict}
