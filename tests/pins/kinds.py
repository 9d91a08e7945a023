"""Every kind of pin, each with a model and a judge that owes nothing to pintune."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import transformers
from torch import nn

import pintune as pt
from tests.kit import texts
from tests.language import tiny
from tests.tasks import tiny as tasks
from tests.zoo import mlp

COUNT = 16


class Ordered(pt.PinSet):
    """A kind from outside the package: output ``y[0]`` lies over ``gap`` above output ``y[1]``."""

    kind = "tests.ordered"

    def __init__(self, x, y=None, gap=0.0):
        super().__init__(x, y)
        self.gap = gap

    def settings(self):
        return {"gap": self.gap}

    def margins(self, outputs, y):
        above, below = outputs.gather(1, y).unbind(1)
        return above - below - self.gap

    def agrees(self, y, other):
        return not torch.equal(y, other.flip(0))


@dataclass
class Case:
    model: nn.Module
    x: list  # One entry for each sample, as the model takes it alone.
    right: list  # Answers that the model gives,
    wrong: list  # and answers that contradict those.
    make: Callable  # From such lists to a set.
    holds: Callable  # Of one input and one answer, by running the model on it alone.
    stream: Callable | None = None  # From a dataset of such pairs to a set.

    def pins(self, rows, answers):
        return self.make([self.x[i] for i in rows], [answers[i] for i in rows])

    @torch.no_grad()
    def holding(self, rows, answers):
        return [bool(self.holds(self.x[i], answers[i])) for i in rows]


def plain(kind, right, wrong, holds, **settings):
    model, x = mlp(8, 48, 4).eval(), torch.randn(COUNT, 8)
    outputs = model(x).detach()
    return Case(
        model,
        list(x),
        list(right(outputs)),
        list(wrong(outputs)),
        lambda x, y: kind(torch.stack(x), torch.stack(y), **settings),
        lambda x, y: holds(model(x[None])[0], y),
        lambda dataset: kind(dataset, **settings),
    )


def labels():
    return plain(
        pt.Labels, lambda o: o.argmax(1), lambda o: o.argmin(1), lambda o, y: o.argmax() == y
    )


def multi_labels():
    return plain(pt.Labels, lambda o: o > 0, lambda o: o < 0, lambda o, y: torch.equal(o > 0, y))


def regions():
    """Boxes so small that the label at their corners is the label throughout."""
    case, radius = labels(), 1e-4
    corners = radius * torch.cartesian_prod(*[torch.tensor([-1.0, 1.0])] * 8)
    case.make = lambda x, y: pt.Regions.around(torch.stack(x), torch.stack(y), radius)
    case.holds = lambda x, y: (case.model(x + corners).argmax(1) == y).all()
    case.stream = None
    return case


def outputs():
    return plain(
        pt.Outputs,
        lambda o: o,
        lambda o: o + 0.3,
        lambda o, y: (o - y).abs().max() <= 0.01,
        atol=0.01,
    )


def ordered():
    def ends(outputs):
        return outputs.argsort(1)[:, [-1, 0]]

    return plain(Ordered, ends, lambda o: ends(-o), lambda o, y: o[y[0]] > o[y[1]] + 0.01, gap=0.01)


def token_labels():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.BertConfig(
        vocab_size=60, num_hidden_layers=2, num_labels=5, initializer_range=0.2, **sizes
    )
    model = transformers.BertForTokenClassification(config).eval()
    x = [torch.randint(1, 60, (3 + i % 6,)) for i in range(COUNT)]
    right = [model(ids[None]).logits[0].argmax(1) for ids in x]
    wrong = [torch.cat([torch.tensor([-100]), (y[1:2] + 1) % 5, y[2:]]) for y in right]

    def make(x, y):
        ids = nn.utils.rnn.pad_sequence(x, True)
        y = nn.utils.rnn.pad_sequence(y, True, -100)
        return pt.TokenLabels({"input_ids": ids, "attention_mask": (ids > 0).long()}, y)

    def holds(ids, y):
        return ((model(ids[None]).logits[0].argmax(1) == y) | (y == -100)).all()

    def stream(dataset):
        whole = make(*map(list, zip(*(dataset[i] for i in range(len(dataset))), strict=True)))
        rows = [({k: v[i] for k, v in whole.x.items()}, y) for i, y in enumerate(whole.y)]
        return pt.TokenLabels(type(dataset)(rows))

    return Case(model, x, right, wrong, make, holds, stream)


def completions():
    model, tokenizer = tiny.model("gpt2"), tiny.tokenizer("gpt2")
    x = [*tiny.PROMPTS, *(f"{city} is" for city in tiny.CITIES)]

    def said(prompt, count):
        ids = torch.tensor([tokenizer(prompt)["input_ids"]])
        for _ in range(count):
            ids = torch.cat([ids, model(ids).logits[:, -1:].argmax(2)], 1)
        return ids[0, -count:].tolist()

    right = [said(prompt, 1 + i % 2) for i, prompt in enumerate(x)]
    wrong = [[4 + (tokens[0] + 1) % 300] for tokens in right]
    return Case(
        model,
        x,
        right,
        wrong,
        lambda x, y: pt.Completions(tokenizer, x, y),
        lambda prompt, y: said(prompt, len(y)) == y,
    )


def spans():
    model, tokenizer = (
        tasks.bert("ForQuestionAnswering", num_hidden_layers=1),
        tasks.bert_tokenizer(),
    )
    model.bert.embeddings.requires_grad_(False)
    x = [(text[:2], text[:11]) for text in texts(COUNT, 2)]
    right = [tasks.answer_of(model, tokenizer, *pair) for pair in x]
    wrong = [c[:5] if a != c[:5] else c[:8] for (_, c), a in zip(x, right, strict=True)]
    return Case(
        model,
        x,
        right,
        wrong,
        lambda x, y: pt.Spans(tokenizer, *zip(*x, strict=True), y),
        lambda pair, y: tasks.answer_of(model, tokenizer, *pair) == y,
    )


def ranked(model, encoder, score):
    def holds(query, pair):
        return score(query, pair[0]) > score(query, pair[1])

    x, pairs = texts(COUNT, 1), zip(texts(COUNT, 2), texts(COUNT, 3), strict=True)
    right = [
        pair if holds(query, pair) else pair[::-1] for query, pair in zip(x, pairs, strict=True)
    ]
    return Case(
        model,
        x,
        right,
        [pair[::-1] for pair in right],
        lambda x, y: pt.Rankings(encoder, x, *zip(*y, strict=True)),
        holds,
    )


def cross_rankings():
    model, tokenizer = tasks.bert("ForSequenceClassification", num_labels=1), tasks.bert_tokenizer()
    return ranked(model, tokenizer, lambda *p: model(**tokenizer(*p, return_tensors="pt")).logits)


def embedded_rankings():
    model = tasks.embedder()
    return ranked(model, model, lambda a, b: model.similarity(model.encode(a), model.encode(b)))


def translations():
    (model, tokenizer), x = tasks.translator(), texts(COUNT, 0)
    right = [tasks.translation(model, tokenizer, text) for text in x]
    return Case(
        model,
        x,
        right,
        [f"ru {text}" for text in right],
        lambda x, y: pt.Completions(tokenizer, x, y),
        lambda text, y: tasks.translation(model, tokenizer, text) == y,
    )


def transcripts():
    (model, processor), x = tasks.whisper(), [*map(tasks.tone, range(COUNT))]
    model.generation_config.num_beams = 1
    return Case(
        model,
        x,
        [tasks.NOTES[i % 4] for i in range(COUNT)],
        ["so"] * COUNT,
        lambda x, y: pt.Completions(processor, x, y),
        lambda wave, y: tasks.transcription(model, processor, wave) == y,
    )


KINDS = [labels, multi_labels, outputs, token_labels, completions, ordered, regions]
KINDS += [spans, cross_rankings, embedded_rankings, translations, transcripts]
