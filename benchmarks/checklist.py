"""DistilBERT learns 20 failures from each of three CheckList tests, with film reviews pinned."""

import csv
from functools import partial

import fixing
import texts
import torch
from common import arguments

import pintune as pt

# The three that the model fails most. "Not negative" is positive, for a model of two classes.
TESTS = {
    "thought it bad": "simple negations: I thought x was negative",
    "not good": "Hard: Negation of positive",
    "not bad": "Hard: Negation of negative",
}
EACH, PINS, ROWS, REVIEWED = 20, 1000, 400, 100
RATES = (3e-5, 1e-4, 3e-4)


def main():
    parser = arguments(__doc__)
    parser.add_argument("--log", action="store_true", help="give every method a log of other rows")
    args = parser.parse_args()
    model, tokenizer = texts.load()
    tail = texts.Tail(model)

    def encoded(rows, labels):
        return texts.Tail.inputs(model, tokenizer, [*rows]), torch.tensor([*map(int, labels)])

    with (args.data / "checklist" / "mft.csv").open(encoding="utf-8", newline="") as file:
        suite = list(csv.DictReader(file))
    tests, logged = {}, []
    for name, start in TESTS.items():
        cases = {
            r["text"]: r["expected"] != "negative" for r in suite if r["test"].startswith(start)
        }
        rows = list(cases)[:ROWS]
        logged += list(cases.items())[ROWS : 2 * ROWS]
        tests[name] = rows, *encoded(rows, map(cases.get, rows))
    films, labels = texts.read(args.data / "sentiment" / "sst2_train.csv")
    films = encoded(films[: 3 * PINS // 2], labels[: 3 * PINS // 2])
    held_out = encoded(*texts.read(args.data / "sentiment" / "sst2_test.csv"))

    def scene(seed):
        torch.manual_seed(seed)
        chosen, fixes, others, passed = [], [], {}, []
        for name, (rows, x, y) in tests.items():
            right = fixing.right(tail, x, y)
            failed = (~right).nonzero()[:, 0]
            some, rest = failed[torch.randperm(len(failed))].tensor_split([EACH])
            chosen += [rows[row] for row in some]
            fixes.append((x[some], y[some]))
            others[name] = x[rest], y[rest]
            passed.append((x[right], y[right]))
        others["passed before"] = tuple(map(torch.cat, zip(*passed, strict=True)))
        pins = fixing.right(tail, *films).nonzero()[:, 0]
        pins = pins[torch.randperm(len(pins))[:PINS]]
        varied = texts.variations(model, tokenizer, chosen, texts.Tail.inputs)
        fixes = tuple(map(torch.cat, zip(*fixes, strict=True)))
        return fixing.Scene(tail, fixes, (films[0][pins], films[1][pins]), held_out, varied, others)

    scenes, others = map(scene, range(args.seeds)), [*TESTS, "passed before"]
    if not args.log:
        return fixing.compare(scenes, RATES).print(others)
    runs, (log, labels) = fixing.Runs(), encoded(*zip(*logged, strict=True))
    for seed, own in enumerate(scenes):
        fix, changed = partial(fixing.by_pintune, traffic=log), []

        def first(model, scene, fix=fix, changed=changed):
            changed += [change.row for change in fix(model, scene).traffic.changes]

        runs.add(own, {"pintune": first, "pintune, reach 1": partial(fix, reach=1)}, seed)
        rows = torch.tensor(changed)[torch.randperm(len(changed))[:REVIEWED]]
        review = partial(fix, reviewed=pt.Labels(log[rows], labels[rows]))
        peers = fixing.peers(RATES[-1:], log=log, reviewed=(log[rows], labels[rows]))
        methods = {"pintune": review, "pintune, reach 1": partial(review, reach=1), **peers}
        runs.add(own, {f"{name}, with the review": m for name, m in methods.items()}, seed)
    runs.print(others, timed=False)


if __name__ == "__main__":
    main()
