"""DistilBERT from film reviews to customer reviews: 1,500 new samples, 1,000 film pins.

All methods share the batches, the optimizer and the schedule. Times include every check of the
pins that a method needs in order to know that they hold.
"""

import contextlib
import copy
import statistics
import sys
import time

import texts
import torch
from common import Table, arguments
from torch.nn.functional import cross_entropy

import pintune as pt

BATCH, RATE, REPLAYED = 16, 2e-5, 4
METHODS = ("fine-tuning", "fine-tuning, then tune", "protect", "replay, then tune")


def timed(function, *args, **kwargs):
    """The CPU seconds of a call."""
    start = time.process_time()
    function(*args, **kwargs)
    return time.process_time() - start


def labelled(tokenizer, path):
    sentences, labels = texts.read(path)
    batch = dict(tokenizer(sentences, padding=True, return_tensors="pt"))
    return batch, torch.tensor([int(label) for label in labels])


def rows_of(data, rows):
    batch, labels = data
    width = batch["attention_mask"][rows].sum(1).max()
    return {key: value[rows, :width] for key, value in batch.items()}, labels[rows]


def right(model, data):
    return texts.sweep(model.eval(), data[0]).argmax(1) == data[1]


def train(model, new, epochs, seed, *, replay=None, keep=None):
    torch.manual_seed(seed)
    batches = [b for _ in range(epochs) for b in torch.randperm(len(new[1])).split(BATCH)]
    optimizer = torch.optim.AdamW(model.train().parameters(), RATE, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, len(batches))
    with pt.protect(model, keep) if keep else contextlib.nullcontext() as guard:
        for rows in batches:
            parts = [rows_of(new, rows)]
            if replay:
                parts.append(rows_of(replay, torch.randint(len(replay[1]), (REPLAYED,))))
            for x, y in parts:
                (cross_entropy(model(**x).logits, y, reduction="sum") / BATCH).backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            if guard:
                guard.step()


def one_seed(base, reviews, films, seed, args):
    """For each method: seconds, pins broken, and accuracy on other customer reviews."""
    generator = torch.Generator().manual_seed(seed)
    order = torch.randperm(len(reviews[1]), generator=generator)
    new, unseen = rows_of(reviews, order[: args.new]), rows_of(reviews, order[-args.unseen :])
    old = rows_of(films, torch.randperm(len(films[1]), generator=generator)[: args.pins * 21 // 20])
    old = rows_of(old, right(base, old).nonzero()[: args.pins, 0])
    keep = pt.Labels(*old)

    def scored(method, model, seconds):
        row = seconds, int((~right(model, old)).sum()), 100 * right(model, unseen).double().mean()
        print(f"seed {seed}, {method}: {row[0]:.1f} s, {row[1]}, {row[2]:.2f}", file=sys.stderr)
        return {method: tuple(map(float, row))}

    def repaired(method, model, seconds):
        return scored(method, model, seconds + timed(pt.tune, model, keep, reach=0))

    rows = {}
    if "fine-tuning" in args.method:
        model = copy.deepcopy(base)
        seconds = timed(train, model, new, args.epochs, seed)
        rows |= scored("fine-tuning", model, seconds)
        if "fine-tuning, then tune" in args.method:
            rows |= repaired("fine-tuning, then tune", model, seconds)
    if "protect" in args.method:
        model = copy.deepcopy(base)
        rows |= scored("protect", model, timed(train, model, new, args.epochs, seed, keep=keep))
    if "replay, then tune" in args.method:
        model = copy.deepcopy(base)
        seconds = timed(train, model, new, args.epochs, seed, replay=old)
        rows |= repaired("replay, then tune", model, seconds)
    return rows


def main():
    parser = arguments(__doc__)
    parser.add_argument("--model", default=texts.SST2)
    parser.add_argument("--method", choices=METHODS, action="append")
    parser.add_argument("--first-seed", type=int, default=0)
    for name, default in {"epochs": 1, "new": 1500, "pins": 1000, "unseen": 1000}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    args.method = args.method or METHODS
    base, tokenizer = texts.load(args.model)
    reviews = labelled(tokenizer, args.data / "sentiment" / "customer_reviews.csv")
    films = labelled(tokenizer, args.data / "sentiment" / "sst2_train.csv")
    seeds = range(args.first_seed, args.first_seed + args.seeds)
    results = [one_seed(base, reviews, films, seed, args) for seed in seeds]
    first = statistics.mean(next(iter(result.values()))[0] for result in results)
    table = Table("method", "CPU time", "pins broken", "customer reviews")
    for method in results[0]:
        seconds, broken, accuracy = zip(*(result[method] for result in results), strict=True)
        table.row(
            method,
            f"{statistics.mean(seconds) / first:.2f}×",
            ", ".join(f"{count:.0f}" for count in broken),
            f"{statistics.mean(accuracy):.1f}% ± {statistics.pstdev(accuracy):.1f}",
        )


if __name__ == "__main__":
    main()
