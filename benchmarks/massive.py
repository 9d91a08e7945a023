"""Updating an intent classifier on MASSIVE, with few negative flips against the old model."""

import copy
import json
from collections import defaultdict
from statistics import mean

import texts
import torch
from common import Table, arguments
from torch.nn.functional import cross_entropy

import pintune as pt

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
FILES = "old/train", "updated/train_added", "updated/test"
INTENTS, REGRESSION, EPOCHS = 60, 1000, 8
STRENGTHS, OLD_SHARES = (0.1, 0.3, 1), (0.2, 0.4, 0.5, 0.6, 0.7, 0.8)
DISTIL_SHARES = (0.5, 0.8)


class Tail(torch.nn.Module):
    """MiniLM from its last feed-forward layer on, and a head for the first token."""

    def __init__(self, block):
        super().__init__()
        self.up, self.down = copy.deepcopy((block.intermediate, block.output))
        self.head = torch.nn.Linear(self.down.dense.out_features, INTENTS)
        self.eval()

    def forward(self, h):
        return self.head(self.down(self.up(h), h))


def encode(data):
    """The encoder's last block, and the tail's inputs and the labels for each of ``FILES``."""
    model, tokenizer = texts.load(ENCODER)
    block, sets, seen = model.bert.encoder.layer[-1], [], set()
    for name in FILES:
        lines = (data / "massive" / f"{name}.jsonl").read_text(encoding="utf-8").splitlines()
        rows = []
        for row in map(json.loads, lines):
            if row["text"] not in seen:  # Some texts come twice, even with two labels.
                seen.add(row["text"])
                rows.append(row)
        h = texts.first_tokens(model, tokenizer, [r["text"] for r in rows], block.attention.output)
        sets.append((h, torch.tensor([r["label"] for r in rows])))
    return block, sets


def join(*sets):
    return tuple(map(torch.cat, zip(*sets, strict=True)))


@torch.no_grad()
def right(model, x, y):
    return model(x).argmax(1) == y


def train(start, x, y, teacher=None, strength=0):
    """With a teacher, focal distillation by logit matching: its right answers count six times."""
    model = copy.deepcopy(start)
    if teacher:
        targets, focus = teacher(x).detach(), 1 + 5 * right(teacher, x, y)
    groups = [
        {"params": [*model.up.parameters(), *model.down.parameters()], "lr": 5e-4},
        {"params": model.head.parameters(), "lr": 1e-2},
    ]
    optimizer = torch.optim.Adam(groups, fused=True)
    batches = [rows for _ in range(EPOCHS) for rows in torch.randperm(len(y)).split(64)]
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, len(batches))
    for rows in batches:
        logits = model(x[rows])
        loss = cross_entropy(logits, y[rows])
        if teacher:
            distance = (logits - targets[rows]).square().mean(1) / 2
            loss = loss + strength * (focus[rows] * distance).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
    return model


@torch.no_grad()
def interpolate(new, old, share):
    model = copy.deepcopy(new)
    for own, other in zip(model.parameters(), old.parameters(), strict=True):
        own.lerp_(other, share)
    return model


def repair(start, x, y, pinned, **options):
    """The ``pinned`` rows must hold, and the others stay right if they are."""
    model = copy.deepcopy(start)
    keep = ~pinned & right(model, x, y)
    pt.tune(
        model,
        pt.Labels(x[pinned], y[pinned]),
        pt.Labels(x[keep], y[keep]) if keep.any() else None,
        **options,
    )
    return model


def updates(old, training, labelled):
    """Each method's name and model. All start from the old weights, as interpolation needs."""
    yield "old model", old
    retrained = train(old, *training)
    yield "retrained, without the regression set", retrained
    full = train(old, *labelled)
    yield "retrained", full
    distilled = {strength: train(old, *labelled, old, strength) for strength in STRENGTHS}
    for strength, model in distilled.items():
        yield f"focal distillation, strength {strength}", model
    for share in OLD_SHARES:
        yield f"interpolation, {share:.0%} old", interpolate(full, old, share)
    pinned = right(old, *labelled)
    yield "pintune repairs retrained, without the set", repair(retrained, *labelled, pinned)
    yield "pintune repairs retrained", repair(full, *labelled, pinned)
    for name, model in {"retrained, without the set": retrained, "retrained": full}.items():
        for share in DISTIL_SHARES:
            repaired = repair(model, *labelled, pinned, distil_from=old, distil_share=share)
            yield f"pintune distils and repairs {name}, share {share}", repaired
    yield "pintune repairs distillation, strength 1", repair(distilled[1], *labelled, pinned)
    mixed, every = interpolate(full, old, 0.6), torch.ones_like(pinned)
    yield "pintune repairs interpolation, 60% old", repair(mixed, *labelled, pinned)
    yield "pintune teaches the old model every row", repair(old, *labelled, every)
    yield "pintune teaches it, reach 0", repair(old, *labelled, every, reach=0)


def measure(block, sets, seed):
    """Each method's name, pins broken, negative flips and accuracy."""
    torch.manual_seed(seed)
    first, added, (x, y) = sets
    order = torch.randperm(len(y))
    regression, test = ((x[rows], y[rows]) for rows in order.tensor_split([REGRESSION]))
    old = train(Tail(block), *first)
    labelled = join(first, added, regression)
    pinned, before = right(old, *labelled), right(old, *test)
    for name, model in updates(old, join(first, added), labelled):
        after = right(model, *test)
        broken = pinned & ~right(model, *labelled)
        yield name, int(broken.sum()), int((before & ~after).sum()), float(after.float().mean())


def main():
    args = arguments(__doc__).parse_args()
    block, sets = encode(args.data)
    results = defaultdict(list)
    for seed in range(args.seeds):
        for name, *figures in measure(block, sets, seed):
            results[name].append(figures)
    table = Table("method", "old right answers lost", "negative flips", "test accuracy")
    for name, figures in results.items():
        *counts, accuracy = zip(*figures, strict=True)
        table.row(name, *(", ".join(map(str, own)) for own in counts), f"{mean(accuracy):.1%}")


if __name__ == "__main__":
    main()
