"""DistilBERT learns 20 failures from each of three CheckList tests, with film reviews pinned."""

import csv

import fixing
import texts
import torch
from common import arguments

# The three that the model fails most. "Not negative" is positive, for a model of two classes.
TESTS = {
    "thought it bad": "simple negations: I thought x was negative",
    "not good": "Hard: Negation of positive",
    "not bad": "Hard: Negation of negative",
}
EACH, PINS, ROWS = 20, 1000, 400
RATES = (3e-5, 1e-4, 3e-4)


def main():
    args = arguments(__doc__).parse_args()
    model, tokenizer = texts.load()
    tail = texts.Tail(model)

    def encoded(rows, labels):
        return texts.Tail.inputs(model, tokenizer, [*rows]), torch.tensor([*map(int, labels)])

    with (args.data / "checklist" / "mft.csv").open(encoding="utf-8", newline="") as file:
        suite = list(csv.DictReader(file))
    tests = {}
    for name, start in TESTS.items():
        cases = {
            r["text"]: r["expected"] != "negative" for r in suite if r["test"].startswith(start)
        }
        rows = list(cases)[:ROWS]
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

    fixing.compare(map(scene, range(args.seeds)), RATES).print([*TESTS, "passed before"])


if __name__ == "__main__":
    main()
