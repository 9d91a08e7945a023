"""Split-MNIST (class-incremental): an MLP 2×100, SGD, one epoch.

Each method's settings are searched on a seed and a validation set of their own, with 200 stored
samples.
"""

import itertools
import statistics
import sys

import continual_methods as methods
import digits
import torch
from common import Table, arguments

MEMORIES = (200, 500)
BATCH, RATES = 32, (0.01, 0.03, 0.1)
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
SEARCH_SEED = 100


def tasks(data, search):
    """Training images and labels, and those to test on, for each task."""
    x, y, x_test, y_test = data
    if search:
        x, y, x_test, y_test = x[:-5000], y[:-5000], x[-5000:], y[-5000:]
    for pair in range(5):
        train, test = y // 2 == pair, y_test // 2 == pair
        yield x[train], y[train], x_test[test], y_test[test]


def run(data, method, memory, seed, settings):
    """Mean accuracy over the tasks at the end, and how many stored samples a task ever broke."""
    torch.manual_seed(seed)
    model = digits.mlp(100)
    learner = METHODS[method][0](model, memory, **settings)
    tests, broken = [], 0
    for x, y, *test in tasks(data, seed == SEARCH_SEED):
        stored = getattr(learner, "stored", None)
        before = stored and digits.right(model, *stored[:2])
        try:
            learner.learn(x, y, torch.randperm(len(x)).tensor_split(len(x) // BATCH))
        except (RuntimeError, ValueError) as error:
            print(f"{method} failed with {settings}: {error}", file=sys.stderr)
            return {"accuracy": 0.0, "broken": 0}
        if stored:
            broken += int((before & ~digits.right(model, *stored[:2])).sum())
        tests.append(test)
    scores = [float(digits.right(model, *test).float().mean()) for test in tests]
    return {"accuracy": 100 * statistics.mean(scores), "broken": broken}


def best(data, method):
    grid = {"rate": RATES, **METHODS[method][1]}
    options = [dict(zip(grid, v, strict=True)) for v in itertools.product(*grid.values())]
    return max(options, key=lambda own: run(data, method, 200, SEARCH_SEED, own)["accuracy"])


def main():
    parser = arguments(__doc__)
    parser.add_argument("--method", choices=METHODS, action="append")
    args = parser.parse_args()
    data = digits.load(args.data)
    table = Table("method", *(f"{n} stored" for n in MEMORIES), "broken", "settings")
    for method in args.method or METHODS:
        settings, cells, broken = best(data, method), [], 0
        for memory in MEMORIES:
            seeds = [run(data, method, memory, seed, settings) for seed in range(args.seeds)]
            scores = [result["accuracy"] for result in seeds]
            broken += sum(result["broken"] for result in seeds)
            cells.append(f"{statistics.mean(scores):.1f} ± {statistics.pstdev(scores):.1f}")
        fixed = issubclass(METHODS[method][0], methods.PerTask)
        chosen = ", ".join(f"{key} {value}" for key, value in settings.items())
        table.row(method, *cells, broken if fixed else "", chosen)


if __name__ == "__main__":
    main()
