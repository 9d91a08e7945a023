"""Arguments, timing and tables for the benchmarks."""

import argparse
import json
import subprocess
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


def command(*words):
    """Run ``pintune``: its JSON, its seconds from start to exit, and its peak gigabytes."""
    start = time.perf_counter()
    argv = [sys.executable, "-c", _MEASURED, *map(str, words), "--json"]
    run = subprocess.run(argv, capture_output=True, text=True)
    seconds = time.perf_counter() - start
    assert run.returncode == 0, run.stderr
    answer, kilobytes = run.stdout.rsplit(maxsplit=1)
    return json.loads(answer), seconds, int(kilobytes) * 1024 / 1e9


# Linux only. getrusage would count this process's memory too, which a child has before exec.
_MEASURED = """
import re, sys
from pintune._cli.main import main
status = main()
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
sys.exit(status)
"""


class Table:
    """Prints Markdown, a row at a time."""

    def __init__(self, *columns):
        print()
        self.row(*columns)
        self.row(*["---"] * len(columns))

    def row(self, *cells):
        print("| " + " | ".join(map(str, cells)) + " |", flush=True)
