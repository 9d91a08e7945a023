"""Arguments, timing and tables for the benchmarks."""

import argparse
import json
import multiprocessing
import re
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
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


def isolated(function, *args):
    """Call ``function`` in a new process: its result, and that process's peak gigabytes."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_with_peak, function, *args).result()


def _with_peak(function, *args):
    return function(*args), peak()


def peak():
    """Linux only. getrusage would count the parent's memory too, which a child has before exec."""
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e9


def command(*words):
    """Run ``pintune``: its answer, its seconds from start to exit, and its peak gigabytes."""
    start, plain = time.perf_counter(), words[0] == "predict"
    argv = [sys.executable, "-c", _MEASURED, *map(str, words), *([] if plain else ["--json"])]
    run = subprocess.run(argv, capture_output=True, text=True)
    seconds = time.perf_counter() - start
    assert run.returncode == 0, run.stderr
    answer, gigabytes = run.stdout.rsplit(maxsplit=1)
    return answer if plain else json.loads(answer), seconds, float(gigabytes)


_MEASURED = f"""
import sys
from pintune._cli.main import main
status = main()
sys.path.append({str(Path(__file__).parent)!r})
from common import peak
print(peak())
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
