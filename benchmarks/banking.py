"""MiniLM with 77 classes learns 100 BANKING77 queries that it misreads, with 5,000 pinned."""

import copy

import fixing
import texts
import torch
from common import arguments

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
FIXES, PINS, HELD_OUT = 100, 5000, 1500
RATES = (1e-4, 3e-4, 1e-3)


class Tail(torch.nn.Module):
    """BERT from its last feed-forward layer on, for the one token that the head reads."""

    def __init__(self, model):
        super().__init__()
        block = model.bert.encoder.layer[-1]
        head = torch.nn.Sequential(model.bert.pooler.dense, torch.nn.Tanh(), model.classifier)
        self.first, self.second, self.head = copy.deepcopy((block.intermediate, block.output, head))
        self.requires_grad_(False)

    def body(self, h):
        return self.second(self.first(h), h)

    def forward(self, h):
        return self.head(self.body(h))

    @staticmethod
    def inputs(model, tokenizer, queries):
        attention = model.bert.encoder.layer[-1].attention.output
        return texts.first_tokens(model, tokenizer, queries, attention)


def deployed(model, h, y):
    """A frozen encoder, with its pooler and head trained."""
    tail = Tail(model)
    features = tail.body(h)
    optimizer = torch.optim.Adam(tail.head.requires_grad_().parameters(), 2e-3)
    for _ in range(20):
        for batch in torch.randperm(len(y)).split(128):
            torch.nn.functional.cross_entropy(tail.head(features[batch]), y[batch]).backward()
            optimizer.step()
            optimizer.zero_grad()
    tail.requires_grad_(False)
    tail.first.dense.weight.requires_grad_()
    tail.second.dense.weight.requires_grad_()
    return tail


def main():
    args = arguments(__doc__).parse_args()
    torch.manual_seed(0)
    train, train_names = texts.read(args.data / "banking77" / "train.csv", "category")
    test, test_names = texts.read(args.data / "banking77" / "test.csv", "category")
    queries, classes = train + test, sorted(set(train_names))
    y = torch.tensor([classes.index(name) for name in train_names + test_names])
    model, tokenizer = texts.load(ENCODER, id2label=dict(enumerate(classes)))
    h = Tail.inputs(model, tokenizer, queries)
    tail = deployed(model, h[: len(train)], y[: len(train)])
    right = fixing.right(tail, h, y)

    def scene(seed):
        torch.manual_seed(seed)
        old, new = torch.randperm(len(train)), len(train) + torch.randperm(len(test))
        held, pool = new.tensor_split([HELD_OUT])
        fixes, pins = pool[~right[pool]][:FIXES], old[right[old]][:PINS]
        varied = texts.variations(model, tokenizer, [queries[i] for i in fixes], Tail.inputs)
        sets = ((h[rows], y[rows]) for rows in (fixes, pins, held))
        return fixing.Scene(tail, *sets, varied, mixed=128)

    runs = fixing.compare(map(scene, range(args.seeds)), RATES)
    runs.print()
    runs.print_estimates("pintune")


if __name__ == "__main__":
    main()
