"""Make ten MNIST images robust, with a proof, and verify the properties of VNN-COMP 2021."""

import csv
from collections import Counter

import digits
import onnx
import torch
from common import Table, arguments, timed
from onnx import numpy_helper

import pintune as pt

RADIUS, IMAGES, PINS = 0.01, 10, 10_000


def network(folder):
    stored = onnx.load(folder / "mnist-net_256x2.onnx").graph.initializer
    model = digits.mlp()
    weights = {own.name.removeprefix("layers."): numpy_helper.to_array(own) for own in stored}
    model.load_state_dict({name: torch.tensor(value) for name, value in weights.items()})
    return model


def fragile(model, x, y, seed):
    """Images that the model gets right, and that have a counterexample within the radius."""
    best, winner = model(x).topk(2)
    close = ((winner[:, 0] == y) & (best[:, 0] - best[:, 1] < 0.5)).nonzero()[:, 0]
    found = []
    for row in close[torch.randperm(len(close), generator=torch.Generator().manual_seed(seed))]:
        ball = pt.Regions.around(x[row, None], y[row, None], RADIUS, clip=(0, 1))
        found += [int(row)] * (pt.verify(model, ball).proofs[0, 0].status == "counterexample")
        if len(found) == IMAGES:
            break
    return found


def repairs(data, folder, seeds):
    x, y, x_test, y_test = digits.load(data)
    table = Table("seed", "kept", "time", "proved", "accuracy before", "after", "worse", "better")
    for seed in range(seeds):
        for pins in PINS, 0:
            model = network(folder)
            rows = fragile(model, x_test, y_test, seed)
            learn = pt.Regions.around(x_test[rows], y_test[rows], RADIUS, clip=(0, 1))
            others = ~torch.isin(torch.arange(len(y_test)), torch.tensor(rows))
            keep, before = pt.Labels(x[:pins], y[:pins]), model(x_test).argmax(1) == y_test
            _, seconds = timed(pt.tune, model, learn, keep, progress=False)
            proved = sum(own.status == "proved" for own in pt.verify(model, learn).proofs.values())
            was, now = before[others], (model(x_test).argmax(1) == y_test)[others]
            shares = (f"{own.double().mean():.2%}" for own in (was, now))
            flips = int((was & ~now).sum()), int((now & ~was).sum())
            cells = f"{pins:,} pins", f"{seconds:.0f} s", f"{proved} of {len(rows)}"
            table.row(seed, *cells, *shares, *flips)


def verdicts(folder):
    with (folder / "verdicts.csv").open() as file:
        rows, model, found = [*csv.DictReader(file)], network(folder), Counter()
    for row in rows:
        said = {row[name] for name in ("nnenum", "a-b-CROWN", "Marabou")} & {"holds", "violated"}
        regions = pt.Regions.from_vnnlib(folder / row["property"])
        found[said.pop(), pt.verify(model, regions).proofs[0, 0].status] += 1
    statuses = "proved", "counterexample", "unknown"
    table = Table("VNN-COMP's verdict", *statuses)
    for verdict in "holds", "violated":
        table.row(verdict, *(found[verdict, status] for status in statuses))


def main():
    args = arguments(__doc__, seeds=2).parse_args()
    folder = args.data / "regions" / "mnistfc"
    with torch.no_grad():
        verdicts(folder)
        repairs(args.data, folder, args.seeds)


if __name__ == "__main__":
    main()
