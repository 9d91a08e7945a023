"""Tiny models with random weights, small files, and a way to run a command in this process."""

import contextlib
import csv
import hashlib
import io
import json
import random
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from pintune._cli.main import main

WORDS = [a + b for a in "bdfgklmnpr" for b in ("a", "e", "i", "o", "u")]
LABELS = ("Negative", "Positive")


@dataclass
class Outcome:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def rows(self):
        return list(csv.DictReader(io.StringIO(self.out, newline="")))

    @property
    def predictions(self):
        return [row["prediction"] for row in self.rows]


def run(*args, code=0):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        outcome = Outcome(main([str(arg) for arg in args]), out.getvalue(), err.getvalue())
    assert outcome.code == code, outcome.out + outcome.err
    return outcome


def write(path, header, rows):
    with open(path, "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header.split(","), *rows])
    return path


def contents(folder):
    """Every file below ``folder``, by its hash."""
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(p.relative_to(folder)): hashlib.sha256(p.read_bytes()).hexdigest() for p in files}


def copied(folder, name):
    """A model with its history."""
    shutil.copytree(f"{folder}.pintune", f"{name}.pintune")
    return shutil.copytree(folder, name)


def texts(count, seed):
    draw = random.Random(seed)
    return [" ".join(draw.choices(WORDS, k=draw.randint(4, 12))) for _ in range(count)]


def text_model(folder, labels=LABELS, seed=0, dtype=torch.float32, **settings):
    import transformers

    vocab = {
        word: i for i, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS])
    }
    config = transformers.BertConfig(
        vocab_size=len(vocab),
        hidden_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=64,
        max_position_embeddings=32,
        initializer_range=0.2,
        id2label=dict(enumerate(labels)),
        label2id={name: i for i, name in enumerate(labels)},
        **settings,
    )
    torch.manual_seed(seed)
    transformers.BertForSequenceClassification(config).to(dtype).save_pretrained(folder)
    transformers.BertTokenizer(vocab=vocab).save_pretrained(folder)
    return folder


def image_model(folder):
    import transformers

    config = transformers.ViTConfig(
        image_size=16,
        patch_size=8,
        hidden_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=64,
        initializer_range=0.2,
        id2label={0: "cat", 1: "dog", 2: "crane, bird"},
    )
    torch.manual_seed(0)
    transformers.ViTForImageClassification(config).save_pretrained(folder)
    transformers.ViTImageProcessorPil(size={"height": 16, "width": 16}).save_pretrained(folder)
    return folder


def picture(path, seed):
    from PIL import Image

    pixels = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), dtype=np.uint8)
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).resize((40, 30)).save(path)
    return path


def plain_logits(folder, inputs, model=None):
    """One input at a time, with transformers alone. An input is a text or a pair."""
    import transformers

    model = model or transformers.AutoModelForSequenceClassification.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    rows = [(row,) if isinstance(row, str) else row for row in inputs]
    with torch.no_grad():
        return torch.cat([model(**tokenizer(*row, return_tensors="pt")).logits for row in rows])


def plain_labels(folder, inputs):
    names = json.loads(Path(folder, "config.json").read_text())["id2label"]
    return [names[str(i)] for i in plain_logits(folder, inputs).argmax(1).tolist()]


def plain_image_labels(folder, paths):
    import transformers

    classify = transformers.pipeline("image-classification", str(folder), device="cpu")
    return [classify(str(path), top_k=1)[0]["label"] for path in paths]


def right(folder, inputs):
    """Rows with the labels that the model gives."""
    return list(zip(inputs, plain_labels(folder, inputs), strict=True))


def wrong(folder, inputs):
    """Rows with the labels that it does not give."""
    return [(text, LABELS[label == LABELS[0]]) for text, label in right(folder, inputs)]


def plants(count, seed):
    """Rows of ``PLANT_COLUMNS``. Kind and yield follow from the rest; some values are missing."""
    draw, rows = random.Random(seed), []
    for _ in range(count):
        height, water = round(draw.uniform(500, 2500), 1), round(draw.uniform(0, 9), 2)
        soil = draw.choice(["clay", "sand", "löss"])
        kind = "Fern" if soil == "clay" else "Oak" if height > 1500 else "Moss"
        crop = round(height / 100 + 5 * (soil == "sand"), 2)
        rows.append([height, "NA" if draw.random() < 0.1 else water, soil, kind, crop])
    return rows


PLANT_COLUMNS = "height,water,soil,kind,yield"
