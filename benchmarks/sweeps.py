"""``tune`` on DistilBERT, in sweeps of its 1,000 pins: 32 fixes, and then a round of 8 more."""

import texts
import torch
from common import Table, arguments, timed

import pintune as pt

ROUNDS, PINS, DRAWN = (32, 8), 1000, 1320


def main():
    args = arguments(__doc__, seeds=0).parse_args()
    torch.manual_seed(0)
    model, tokenizer = texts.load()
    reviews, labels = texts.read(args.data / "sentiment" / "customer_reviews.csv")
    rows = torch.randperm(len(reviews))[:DRAWN]
    batch = tokenizer([reviews[row] for row in rows], padding=True, return_tensors="pt")
    everything = pt.Labels(batch, [int(labels[row]) for row in rows])
    right = texts.sweep(model, batch).argmax(1) == everything.y
    pins, wrong = everything[right][:PINS], everything[~right]
    _, sweep = timed(texts.sweep, model, pins.x)
    table = Table("round", "fixes", "pins", "time", "in sweeps")
    for number, fixes in enumerate(torch.arange(sum(ROUNDS)).split(ROUNDS), 1):
        result, seconds = timed(pt.tune, model, wrong[fixes], pins, reach=0)
        pins = result.pins
        cells = len(fixes), f"{result.kept:,}", f"{seconds:.1f} s", f"{seconds / sweep:.2f}"
        table.row(number, *cells)


if __name__ == "__main__":
    main()
