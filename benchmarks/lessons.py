"""Trained models, their pins and something new to learn, for learning.py."""

import re
import zlib
from dataclasses import dataclass
from functools import cache

import digits
import texts
import torch
from torch import nn
from torch.nn.functional import avg_pool2d, cross_entropy, normalize

WORDS = 512  # Buckets of a hashed bag of words.
SCORED = 2000  # The most old samples that are scored, and the most new ones.


@dataclass
class Lesson:
    """Each of the last four is inputs and labels."""

    model: nn.Module
    pins: tuple
    new: tuple
    old_test: tuple
    new_test: tuple

    def accuracies(self, model):
        tests = self.old_test, self.new_test
        return [100 * float(digits.right(model, *test).float().mean()) for test in tests]


def mlp(inputs, classes):
    hidden = nn.Linear(inputs, 100), nn.ReLU(), nn.Linear(100, 100), nn.ReLU()
    return nn.Sequential(*hidden, nn.Linear(100, classes))


def cnn(inputs, classes):
    first = nn.Unflatten(1, (1, 14, 14)), nn.Conv2d(1, 8, 4, 2, 1), nn.ReLU()
    second = nn.Conv2d(8, 16, 3, 2), nn.ReLU(), nn.Flatten()
    return nn.Sequential(*first, *second, nn.Linear(144, 64), nn.ReLU(), nn.Linear(64, classes))


def halved(x):
    return avg_pool2d(x.view(-1, 1, 28, 28), 2).flatten(1)


def bags(sentences):
    x = torch.zeros(len(sentences), WORDS)
    for row, sentence in zip(x, sentences, strict=True):
        row[
            [zlib.crc32(word.encode()) % WORDS for word in re.findall(r"\w+", sentence.lower())]
        ] = 1
    return 3 * normalize(x)


@cache
def mnist(data):
    """Each source gives samples, and those of another domain."""
    x, y = (part[:24_000] for part in digits.load(data)[:2])
    return (halved(x[::2]), y[::2]), (halved(digits.rotated(x[1::2], 60)), y[1::2])


@cache
def letters(data):
    """The other domain is a sensor with crosstalk between the 16 features."""
    lines = (data / "tabular" / "letter-recognition.data").read_text().split()
    y = torch.tensor([ord(line[0]) - ord("A") for line in lines])
    x = torch.tensor([[float(cell) for cell in line.split(",")[1:]] for line in lines])
    x = (x - x.mean(0)) / x.std(0)
    generator = torch.Generator().manual_seed(0)
    crosstalk = torch.eye(16) + torch.randn(16, 16, generator=generator) / 4
    return (x[:12_000], y[:12_000]), (x[12_000:] @ crosstalk + 0.5, y[12_000:])


@cache
def banking(data):
    queries, names = texts.read(data / "banking77" / "train.csv", "category")
    classes = sorted(set(names))
    return (bags(queries), torch.tensor([classes.index(name) for name in names])), None


@cache
def reviews(data):
    """Of films, and of products."""
    files = [texts.read(data / "sentiment" / f) for f in ("sst2_train.csv", "customer_reviews.csv")]
    return [(bags(rows), torch.tensor([int(y) for y in labels])) for rows, labels in files]


def lesson(source, network, new_classes, pins, seed):
    """The new classes are a random half. Pins are random training samples that the model knows."""
    torch.manual_seed(seed)
    old, new = source
    classes = int(old[1].max()) + 1
    if new_classes:
        is_new = torch.isin(old[1], torch.randperm(classes)[: classes // 2])
        old, new = ([part[rows] for part in old] for rows in (~is_new, is_new))
    (old_test, (x, y)), (new_test, new) = _split(*old), _split(*new)
    model = network(x.shape[1], classes)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3, fused=True)
    for rows in torch.randint(len(y), (800, 64)):
        cross_entropy(model(x[rows]), y[rows]).backward()
        optimizer.step()
        optimizer.zero_grad()
    known = digits.right(model, x, y).nonzero()[:pins, 0]
    return Lesson(model, (x[known], y[known]), new, old_test, new_test)


def _split(x, y):
    parts = torch.randperm(len(y)).tensor_split([min(SCORED, len(y) // 4)])
    return [(x[rows], y[rows]) for rows in parts]
