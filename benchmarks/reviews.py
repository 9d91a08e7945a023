"""``pintune fix`` on DistilBERT: 32 customer reviews that it gets wrong, and 1,000 pinned."""

import tempfile
from functools import partial
from pathlib import Path
from statistics import mean

import replay
import texts
import torch
from common import Table, arguments, command, timed
from peft import LoraConfig, inject_adapter_in_model

FIXES, PINS, MIXED = 32, 1000, 32
RATES = (1e-5, 3e-5, 1e-4)


def whole(tail):
    return [tail.ffn.lin1.weight.requires_grad_(), tail.ffn.lin2.weight.requires_grad_()]


def low_rank(tail):
    inject_adapter_in_model(LoraConfig(r=8, lora_alpha=16, target_modules=["lin1", "lin2"]), tail)
    return [p for p in tail.parameters() if p.requires_grad]


PEERS = {
    "fine-tuning": (whole, {"rate": 3e-5, "mixed": 0}),
    "LoRA, rank 8": (low_rank, {"rate": 3e-4, "mixed": 0}),
    "LoRA with replay": (low_rank, {"rate": 3e-4, "mixed": MIXED}),
    "replay": (whole, {"rate": 3e-5, "mixed": MIXED}),
    **{
        f"replay until clean, rate {rate:g}": (
            whole,
            {"rate": rate, "mixed": MIXED, "sweep_batch": 512},
        )
        for rate in RATES
    },
}


class Reviews:
    """The data set and the model, with what the tail takes in for every text."""

    def __init__(self, data):
        self.model, self.tokenizer = texts.load()
        self.texts, labels = texts.read(data / "sentiment" / "customer_reviews.csv")
        self.y = torch.tensor([int(label) for label in labels])
        self.h = texts.Tail.inputs(self.model, self.tokenizer, self.texts)
        self.before = self.right(texts.Tail(self.model))

    def right(self, tail):
        with torch.no_grad():
            return tail(self.h).argmax(1) == self.y

    def logits(self, tail, rows):
        return tail(self.h[rows])

    def pick(self, rows):
        return [self.texts[row] for row in rows]

    def file(self, path, rows):
        return texts.write(path, self.pick(rows), self.y[rows].tolist())

    def halves(self, seed):
        """Rows to draw fixes and pins from, and held-out rows."""
        torch.manual_seed(seed)
        return torch.randperm(len(self.y)).tensor_split([len(self.y) // 2])

    def drift(self, tail, held):
        """Negative flips, and accuracy."""
        after = self.right(tail)[held]
        return int((self.before[held] & ~after).sum()), after.float().mean().item()


def one_round(reviews, seeds, folder):
    runs = {name: [] for name in ("before", *PEERS, "pintune fix")}
    costs = Table("seed", "one sweep of the pins", "whole command", "in sweeps", "peak memory")
    for seed in range(seeds):
        pool, held = reviews.halves(seed)
        fixes, pins = pool[~reviews.before[pool]][:FIXES], pool[reviews.before[pool]][:PINS]
        runs["before"].append((0, 0, *reviews.drift(texts.Tail(reviews.model), held)))
        batch = reviews.tokenizer(reviews.pick(pins), padding=True, return_tensors="pt")
        _, sweep = timed(texts.sweep, reviews.model, batch)
        for name, (choose, settings) in PEERS.items():
            tail = texts.Tail(reviews.model)
            logits = partial(reviews.logits, tail)
            done, seconds = timed(
                replay.train, choose(tail), logits, reviews.y, fixes, pins, **settings
            )
            assert done, name
            broken = int((~reviews.right(tail)[pins]).sum())
            runs[name].append((seconds, broken, *reviews.drift(tail, held)))
        learn, keep = (
            reviews.file(folder / "learn.csv", fixes),
            reviews.file(folder / "keep.csv", pins),
        )
        out = folder / f"seed-{seed}"
        _, seconds, peak = command(
            "fix", texts.SST2, "--learn", learn, "--keep", keep, "--out", out
        )
        times = f"{sweep:.1f} s", f"{seconds:.1f} s", f"{seconds / sweep:.2f}"
        costs.row(seed, *times, f"{peak:.1f} GB")
        tuned, tokenizer = texts.load(out)
        rows = torch.cat([fixes, pins])
        broken = texts.wrong_alone(tuned, tokenizer, reviews.pick(rows), reviews.y[rows])
        tail = texts.Tail.of_tuned(tuned, reviews.model)
        runs["pintune fix"].append((seconds, broken, *reviews.drift(tail, held)))
    table = Table("method", "time", "pins broken", "negative flips", "held-out accuracy")
    for name, results in runs.items():
        seconds, broken, flips, accuracy = zip(*results, strict=True)
        counts = (", ".join(map(str, column)) for column in (broken, flips))
        table.row(name, f"{mean(seconds):.1f} s", *counts, f"{mean(accuracy):.1%}")


def ten_rounds(reviews, folder, each=10, kept=200):
    pool, held = reviews.halves(0)
    pins = pool[reviews.before[pool]][:kept]
    source, tail = texts.SST2, texts.Tail(reviews.model)
    extra = ["--keep", reviews.file(folder / "keep.csv", pins)]
    table = Table("round", "pins", "broken", "negative flips since the start", "held-out accuracy")
    table.row(0, kept, 0, 0, f"{reviews.drift(tail, held)[1]:.1%}")
    for number in range(1, 11):
        fixes = pool[~reviews.right(tail)[pool]][:each]
        learn, out = reviews.file(folder / "learn.csv", fixes), folder / f"round-{number}"
        answer, _, _ = command("fix", source, "--learn", learn, *extra, "--out", out)
        source, extra, pins = out, [], torch.cat([pins, fixes])
        tuned, tokenizer = texts.load(out)
        tail = texts.Tail.of_tuned(tuned, reviews.model)
        flips, accuracy = reviews.drift(tail, held)
        broken = int((~reviews.right(tail)[pins]).sum())
        table.row(number, answer["pins"], broken, flips, f"{accuracy:.1%}")
    broken = texts.wrong_alone(tuned, tokenizer, reviews.pick(pins), reviews.y[pins])
    print(f"\nbroken after the last round, one text at a time: {broken}")


def main():
    parser = arguments(__doc__)
    parser.add_argument("--rounds", action="store_true", help="ten rounds of ten fixes instead")
    args = parser.parse_args()
    reviews = Reviews(args.data)
    with tempfile.TemporaryDirectory() as folder:
        if args.rounds:
            ten_rounds(reviews, Path(folder))
        else:
            one_round(reviews, args.seeds, Path(folder))


if __name__ == "__main__":
    main()
