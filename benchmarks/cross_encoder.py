"""A cross-encoder learns 20 pairs of SciFact's documents that it misorders, with 200 pinned."""

import copy
import random
from functools import partial

import fixing
import texts
import torch
from common import arguments
from tasks import rankings
from tasks.base import column

import pintune as pt

FIXES, PINS = 20, 200
RATES = (3e-4, 1e-3)
SIDES = "positive", "negative"


class Tail(torch.nn.Module):
    """From the last feed-forward layer on. The scores of two documents are its two logits."""

    def __init__(self, model):
        super().__init__()
        block = model.bert.encoder.layer[-1]
        parts = block.intermediate, block.output, model.bert.pooler.dense, model.classifier
        self.up, self.down, self.pool, self.head = copy.deepcopy(parts)
        for name, parameter in self.named_parameters():
            parameter.requires_grad_(name.endswith(".dense.weight"))

    def forward(self, h):
        return self.head(self.pool(self.down(self.up(h), h)).tanh())[..., 0]


def main():
    args = arguments(__doc__).parse_args()
    task = rankings.CrossEncoder(args.data / "tasks")
    model, tokenizer = texts.load(task.model)
    old, unseen = task.triples(random.Random(0))

    def encoded(rows):
        pairs = [(row["query"], row[side]) for row in rows for side in SIDES]
        distinct, last = [*dict.fromkeys(pairs)], model.bert.encoder.layer[-1].attention.output
        h = texts.first_tokens(model, partial(tokenizer, truncation=True), distinct, last)
        h = h[[*map(distinct.index, pairs)]].unflatten(0, (-1, 2))
        return h, torch.zeros(len(rows), dtype=torch.long)

    (x, y), held, runs = encoded(old), encoded(unseen), fixing.Runs()
    right = fixing.right(Tail(model), x, y)

    def by_pintune(chosen, tail, _):
        """On the whole model and the texts. Only weights of the tail may have changed."""
        tuned = copy.deepcopy(model)
        triples = (column([old[i] for i in rows], "query", *SIDES) for rows in chosen)
        sets = (pt.Rankings(tokenizer, *own, truncate=True) for own in triples)
        pt.tune(tuned, *sets, confidence=fixing.CONFIDENCE)
        pairs = zip(tuned.parameters(), model.parameters(), strict=True)
        tail.load_state_dict(Tail(tuned).state_dict())
        own = zip(tail.parameters(), Tail(model).parameters(), strict=True)
        assert sum(not torch.equal(*p) for p in pairs) == sum(not torch.equal(*p) for p in own) == 2

    for seed in range(args.seeds):
        torch.manual_seed(seed)
        order = torch.randperm(len(y))
        chosen = order[~right[order]][:FIXES], order[right[order]][:PINS]
        scene = fixing.Scene(Tail(model), *((x[rows], y[rows]) for rows in chosen), held)
        methods = {"before": lambda *_: None, **fixing.peers(RATES)}
        runs.add(scene, methods | {"pintune": partial(by_pintune, chosen)}, seed)
    runs.print(timed=False)


if __name__ == "__main__":
    main()
