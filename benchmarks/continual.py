"""Split-MNIST (class-incremental) and Permuted-MNIST (20 tasks): an MLP 2×100, SGD, one epoch.

Each method's settings are searched on a seed and a validation set of their own, with 200 stored
samples. Every finished run goes to the file of results, so the script can stop and go on.
"""

import itertools
import json
import statistics
import sys
import time
from pathlib import Path

import continual_methods as methods
import digits
import torch
from common import Table, arguments

MEMORIES = (200, 500)
BATCH = {"split": 32, "permuted": 128}
RATES = {"split": (0.01, 0.03, 0.1), "permuted": (0.05, 0.1, 0.2)}
DER = {"alpha": (0.1, 0.3, 1.0), "beta": (1.0,)}
METHODS = {
    "fine-tuning": (methods.FineTuning, {}),
    "EWC": (methods.Ewc, {"strength": (1, 10, 100)}),
    "A-GEM": (methods.AGem, {}),
    "replay": (methods.Der, {}),
    "DER++": (methods.Der, DER),
    "protect, select_pins": (methods.ProtectedSelected, {}),
    "DER++, select_pins": (methods.DerSelected, DER),
    "protect, random pins": (methods.Protected, {}),
}
WITHOUT_MEMORY = ("fine-tuning", "EWC")
# These two tell the guard's part from that of the choice of pins. The shorter stream does for that.
SPLIT_ONLY = ("DER++, select_pins", "protect, random pins")
SEARCH_SEED = 100


def tasks(stream, data, search):
    """Training images and labels, and those to test on, for each task."""
    x, y, x_test, y_test = data
    if search:
        x, y, x_test, y_test = x[:-5000], y[:-5000], x[-5000:], y[-5000:]
    if stream == "split":
        for pair in range(5):
            train, test = y // 2 == pair, y_test // 2 == pair
            yield x[train], y[train], x_test[test], y_test[test]
        return
    if search:
        x, y = x[:20000], y[:20000]
    for order in [torch.randperm(784) for _ in range(8 if search else 20)]:
        yield x.index_select(1, order), y, x_test.index_select(1, order), y_test


def run(data, stream, method, memory, seed, settings):
    """Mean accuracy over the tasks at the end, and how many stored samples a task ever broke."""
    torch.manual_seed(seed)
    model = digits.mlp(100)
    learner = METHODS[method][0](model, memory, **settings)
    tests, broken = [], 0
    for x, y, *test in tasks(stream, data, seed == SEARCH_SEED):
        stored = getattr(learner, "stored", None)
        before = stored and digits.right(model, *stored[:2])
        try:
            learner.learn(x, y, torch.randperm(len(x)).tensor_split(len(x) // BATCH[stream]))
        except (RuntimeError, ValueError) as error:
            print(f"{method} failed with {settings}: {error}", file=sys.stderr)
            return {"accuracy": 0.0, "broken": 0}
        if stored:
            broken += int((before & ~digits.right(model, *stored[:2])).sum())
        tests.append(test)
    scores = [float(digits.right(model, *test).float().mean()) for test in tests]
    return {"accuracy": 100 * statistics.mean(scores), "broken": broken}


class Runs:
    def __init__(self, data, path, seconds):
        self.data, self.path, self.end = data, path, time.monotonic() + seconds
        self.done = json.loads(path.read_text()) if path.exists() else {}

    def __call__(self, *case):
        key = json.dumps(case)
        if key not in self.done:
            if time.monotonic() > self.end:
                sys.exit("out of time; run the same command again to go on")
            self.done[key] = run(self.data, *case)
            self.path.write_text(json.dumps(self.done, indent=1))
        return self.done[key]

    def best(self, stream, method):
        grid = {"rate": RATES[stream], **METHODS[method][1]}
        options = [dict(zip(grid, v, strict=True)) for v in itertools.product(*grid.values())]
        return max(options, key=lambda o: self(stream, method, 200, SEARCH_SEED, o)["accuracy"])


def main():
    parser = arguments(__doc__)
    parser.add_argument("results", type=Path, help="a JSON file of finished runs")
    parser.add_argument("--stream", choices=BATCH, action="append")
    parser.add_argument("--method", choices=METHODS, action="append")
    parser.add_argument("--seconds", type=float, default=1e9, help="start no run after this long")
    args = parser.parse_args()
    runs = Runs(digits.load(args.data), args.results, args.seconds)
    for stream in args.stream or BATCH:
        table = Table(stream, *(f"{n} stored" for n in MEMORIES), "broken", "settings")
        for method in args.method or [
            m for m in METHODS if stream == "split" or m not in SPLIT_ONLY
        ]:
            settings, cells, broken = runs.best(stream, method), [], 0
            for memory in MEMORIES:
                memory = MEMORIES[0] if method in WITHOUT_MEMORY else memory
                seeds = [runs(stream, method, memory, s, settings) for s in range(args.seeds)]
                scores = [result["accuracy"] for result in seeds]
                broken += sum(result["broken"] for result in seeds)
                cells.append(f"{statistics.mean(scores):.1f} ± {statistics.pstdev(scores):.1f}")
            fixed = issubclass(METHODS[method][0], methods.PerTask)
            chosen = ", ".join(f"{key} {value}" for key, value in settings.items())
            table.row(method, *cells, broken if fixed else "", chosen)


if __name__ == "__main__":
    main()
