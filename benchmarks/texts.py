"""Texts, and running text classifiers with plain transformers."""

import copy
import csv

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer, logging

from pintune._tasks.text import variations as built_in

logging.disable_progress_bar()
SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def read(path, label="label"):
    """Distinct texts and their labels."""
    with path.open(encoding="utf-8", newline="") as file:
        rows = {row["text"].strip().lower(): row[label] for row in csv.DictReader(file)}
    return list(rows), list(rows.values())


def write(path, texts, labels):
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *zip(texts, labels, strict=True)])
    return path


def load(name=SST2, **options):
    model = AutoModelForSequenceClassification.from_pretrained(name, **options)
    return model.eval(), AutoTokenizer.from_pretrained(name)


def by_length(lengths, tokens=640):
    """Positions in batches of like length, which is the quickest way to sweep on a CPU."""
    order, start = lengths.argsort(descending=True), 0
    while start < len(order):
        count = max(1, tokens // int(lengths[order[start]]))
        yield order[start : start + count]
        start += count


def sweep(model, batch):
    """The logits of a tokenizer's padded batch."""
    lengths = batch["attention_mask"].sum(1)
    logits = torch.empty(len(lengths), model.config.num_labels)
    with torch.no_grad():
        for rows in by_length(lengths):
            cut = {key: value[rows, : lengths[rows].max()] for key, value in batch.items()}
            logits[rows] = model(**cut).logits
    return logits


def first_tokens(model, tokenizer, texts, module):
    """What ``module`` puts out at the first token of each text."""
    batch = tokenizer(texts, padding=True, return_tensors="pt")
    seen = []
    with module.register_forward_hook(lambda _, args, output: seen.append(output[:, 0].clone())):
        sweep(model, batch)
    order = torch.cat(list(by_length(batch["attention_mask"].sum(1))))
    return torch.cat(seen)[order.argsort()]


class Tail(torch.nn.Module):
    """DistilBERT from its last feed-forward layer on, for the one token that the head reads.

    pintune tunes that layer. With its input stored, a peer pays for nothing else.
    """

    def __init__(self, model):
        super().__init__()
        block = model.distilbert.transformer.layer[-1]
        parts = block.ffn, block.output_layer_norm, model.pre_classifier, model.classifier
        self.ffn, self.norm, self.hidden, self.head = copy.deepcopy(parts)
        self.requires_grad_(False)
        self.ffn.lin1.weight.requires_grad_()
        self.ffn.lin2.weight.requires_grad_()

    def forward(self, h):
        return self.head(self.hidden(self.norm(h + self.ffn.ff_chunk(h))).relu())

    @staticmethod
    def inputs(model, tokenizer, texts):
        norm = model.distilbert.transformer.layer[-1].sa_layer_norm
        return first_tokens(model, tokenizer, texts, norm)

    @classmethod
    def of_tuned(cls, tuned, base):
        """The stored inputs are good for ``tuned`` only if nothing before the tail changed."""
        old = base.state_dict()
        changed = [k for k, v in tuned.state_dict().items() if not torch.equal(v, old[k])]
        assert all(".layer.5.ffn." in name for name in changed), changed
        return cls(tuned)


def variations(model, tokenizer, texts, features):
    """What ``features`` makes of the variations that ``pintune fix`` would learn, in four batches.

    One that the tokenizer can't tell from its text is that text again.
    """
    varied = [[own for (own,) in built_in.variations((text,))[0]] for text in texts]
    columns = [
        [[*own, *[text] * 4][i] for text, own in zip(texts, varied, strict=True)] for i in range(4)
    ]
    return [features(model, tokenizer, column) for column in columns]
