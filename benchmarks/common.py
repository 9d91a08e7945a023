"""Arguments, timing and tables for the benchmarks."""

import argparse
import resource
import sys
import time
from pathlib import Path


def arguments(doc, *, data=True, seeds=3):
    parser = argparse.ArgumentParser(description=doc)
    if data:
        parser.add_argument("data", type=Path, help="the data folder: see docs/benchmarks.md")
    if seeds:
        parser.add_argument("--seeds", type=int, default=seeds)
    return parser


def timed(function, *args, **kwargs):
    """The result of a call, and its seconds."""
    start = time.perf_counter()
    result = function(*args, **kwargs)
    return result, time.perf_counter() - start


def peak_gigabytes(who=resource.RUSAGE_SELF):
    return resource.getrusage(who).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


class Table:
    """Prints Markdown, a row at a time."""

    def __init__(self, *columns):
        print()
        self.row(*columns)
        self.row(*["---"] * len(columns))

    def row(self, *cells):
        print("| " + " | ".join(map(str, cells)) + " |", flush=True)
