"""Repair the known violations of ACAS Xu with the command, and ask Marabou about the files."""

import csv
import json
import multiprocessing
import os
import tempfile
from pathlib import Path
from statistics import median

import numpy as np
import onnxruntime
from common import Table, arguments, command

import pintune as pt

# The range of the normalised inputs, which is the box of property 7.
LOW, HIGH = [-0.328422877, -0.5, -0.5, -0.5, -0.5], [0.679857769, 0.5, 0.5, 0.5, 0.5]
SAMPLES = 100_000


def name_of(network):
    return ",".join(network.split("_")[2:4])


def cases(folder):
    """Each violated property of a network, with those of its others that hold."""
    with (folder / "verdicts.csv").open() as file:
        rows = [(own["network"], own["property"], own["nnenum"]) for own in csv.DictReader(file)]
    for network, violated, verdict in rows:
        of_two = violated == "prop_2.vnnlib" and not name_of(network).startswith("1")
        if verdict == "violated" and (of_two or violated in ("prop_7.vnnlib", "prop_8.vnnlib")):
            yield network, violated, [p for n, p, v in rows if n == network and v == "holds"]


def scores(path, x):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    session = onnxruntime.InferenceSession(path, options)
    rows = x.reshape(-1, 1, 1, 1, 5).astype(np.float32)
    return np.concatenate([session.run(None, {"input": row})[0] for row in rows])


def changes(old, new, region):
    """The shares of advisories that changed outside the region and in it, and a score's move."""
    low, high = region.low.numpy(), region.high.numpy()
    draw = np.random.default_rng(0)
    x = draw.uniform(LOW, HIGH, (SAMPLES, 5))
    x, found = x[~((x >= low) & (x <= high)).all(1)], []
    for points in x, draw.uniform(low, high, (SAMPLES // 10, 5)):
        whole = len(points) < SAMPLES // 100  # Property 7 has no outside.
        before, after = (None, None) if whole else (scores(own, points) for own in (old, new))
        found.append(None if whole else float((before.argmin(1) != after.argmin(1)).mean()))
    return *found, float(np.abs(after - before).mean())


def repaired(folder, home, network, violated, kept):
    out = home / f"{name_of(network)}-{Path(violated).stem}"
    if not (record := out.with_suffix(".json")).exists():
        keep = [word for own in kept for word in ("--keep", folder / own)]
        learn = "--learn", folder / violated
        answer, seconds, _ = command("fix", folder / network, *learn, *keep, "--out", out)
        region = pt.Regions.from_vnnlib(folder / violated)
        moved = changes(folder / network, out / "model.onnx", region)
        proved = [own for own in answer["regions"] if own["status"] == "proved"]
        record.write_text(json.dumps([seconds, proved[0]["boxes"], len(proved) - 1, *moved]))
    return out, json.loads(record.read_text())


def _solve(path, violated, seconds, answers):
    from maraboupy import Marabou

    os.dup2(2, 1)  # It prints, and only the table belongs on stdout.
    options = Marabou.createOptions(verbosity=0, timeoutInSeconds=seconds)
    network = Marabou.read_onnx(str(path))
    status, *_ = network.solve(verbose=False, options=options, propertyFilename=str(violated))
    answers.put(status)


def marabou(out, violated, seconds):
    """It may overrun its own limit, so it has a process that can be stopped."""
    if not (record := out.with_suffix(f".marabou{seconds}")).exists():
        context = multiprocessing.get_context("spawn")
        answers = context.SimpleQueue()
        process = context.Process(
            target=_solve, args=(out / "model.onnx", violated, seconds, answers)
        )
        process.start()
        process.join(seconds + 15)
        status = "TIMEOUT" if process.is_alive() else "ERROR" if answers.empty() else answers.get()
        process.kill()
        record.write_text(status)
    words = {"unsat": "proved", "sat": "counterexample", "TIMEOUT": "no answer"}
    return words.get(record.read_text(), record.read_text())


def share(value):
    return "" if value is None else f"{value:.2%}"


def main():
    parser = arguments(__doc__, seeds=0)
    parser.add_argument("--work", type=Path, help="a folder that keeps what is done, to go on from")
    parser.add_argument(
        "--marabou", type=int, default=0, help="ask it too, for so many seconds each"
    )
    args = parser.parse_args()
    folder, found = args.data / "regions" / "acasxu", []
    columns = "time", "boxes", "others kept", "changed outside", "changed inside", "scores inside"
    table = Table("network", "property", *columns, *["Marabou"] * bool(args.marabou))
    with tempfile.TemporaryDirectory() as scratch:
        for network, violated, kept in cases(folder):
            out, figures = repaired(folder, args.work or Path(scratch), network, violated, kept)
            seconds, boxes, held, outside, inside, moved = figures
            verdict = [marabou(out, folder / violated, args.marabou)] if args.marabou else []
            cells = f"{seconds:.0f} s", f"{boxes:,}", f"{held} of {len(kept)}", share(outside)
            number = Path(violated).stem.removeprefix("prop_")
            table.row(name_of(network), number, *cells, share(inside), f"{moved:.3f}", *verdict)
            found.append(figures)
    times, boxes, _, outside, inside, moved = (
        median(own for own in column if own is not None) for column in zip(*found, strict=True)
    )
    cells = f"{times:.0f} s", f"{boxes:,.0f}", "", share(outside), share(inside), f"{moved:.3f}"
    table.row("median", "", *cells, *[""] * bool(args.marabou))


if __name__ == "__main__":
    main()
