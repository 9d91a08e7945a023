"""``pintune fix --serve onnx-int8`` beside the plain command, judged in a plain session."""

import csv
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
import photos
import texts
import torch
from common import Table, arguments, command
from PIL import Image
from transformers import AutoImageProcessor, AutoModelForImageClassification

import pintune as pt

VIT, FILE = "google/vit-base-patch16-224", Path("onnx", "model_quantized.onnx")
CONFIDENCE = 0.9


class Reviews:
    """Half of the reviews are held out."""

    model, column, fixes, pins, rounds = texts.SST2, "text", 32, 1000, 3

    def __init__(self, data, folder):
        self.inputs, labels = texts.read(data / "sentiment" / "customer_reviews.csv")
        self.y, self.tokenizer = torch.tensor([*map(int, labels)]), texts.load()[1]
        self.pool, self.held = torch.randperm(len(self.y)).tensor_split(2)
        self.mistakes = self.pool

    def load(self, name):
        return texts.load(name)[0]

    def encoded(self, rows):
        return self.tokenizer([self.inputs[i] for i in rows], padding=True, return_tensors="pt")

    def logits(self, model, rows):
        return texts.sweep(model, self.encoded(rows))


class Photos:
    """Corrupted photographs are fixed, and clean ones pinned. Others of both are held out."""

    model, column, fixes, pins, rounds = VIT, "image", 20, 200, 1

    def __init__(self, data, folder):
        paths, labels = zip(*photos.listed(data), strict=True)
        spoilt, generator = (
            [folder / f"{path.stem}.png" for path in paths],
            np.random.default_rng(0),
        )
        for path, target in zip(paths, spoilt, strict=True):
            photos.corrupted(Image.open(path), generator, blur=3, noise=40).save(target)
        self.inputs, self.y = [*paths, *spoilt], torch.tensor(labels * 2)
        self.pool, rest = torch.randperm(len(paths)).tensor_split([240])
        self.mistakes, self.held = (
            self.pool[:100] + len(paths),
            torch.cat([rest, rest + len(paths)]),
        )
        self.processor = AutoImageProcessor.from_pretrained(VIT)

    def load(self, name):
        return AutoModelForImageClassification.from_pretrained(name).eval()

    def encoded(self, rows):
        images = [Image.open(self.inputs[i]).convert("RGB") for i in rows]
        return self.processor(images, return_tensors="pt")

    @torch.no_grad()
    def logits(self, model, rows):
        return torch.cat([model(**self.encoded(part)).logits for part in rows.split(4)])


def in_int8(task, path, rows):
    session = onnxruntime.InferenceSession(path)
    feeds = ({key: value.numpy() for key, value in task.encoded([row]).items()} for row in rows)
    return torch.tensor(np.concatenate([session.run(None, feed)[0] for feed in feeds]))


def quantised(task, model, path, right):
    """pintune's export of ``model`` as it is: ``right`` is a row that it gets right anyway."""
    pins = pt.Labels(task.encoded([right]), task.y[[right]])
    result = pt.tune(model, pins, serve="onnx-int8")
    assert not result.patch.names
    result.served["onnx-int8"].save(path)
    return path


def main():
    parser = arguments(__doc__, seeds=0)
    parser.add_argument("--images", action="store_true", help="ViT, and not DistilBERT")
    args = parser.parse_args()
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        compare((Photos if args.images else Reviews)(args.data, folder), folder)


def compare(task, folder):
    def right(logits, rows):
        return logits.argmax(1) == task.y[rows]

    def file(name, rows):
        with (folder / name).open("w", newline="", encoding="utf-8") as stream:
            body = ((task.inputs[i], int(task.y[i])) for i in rows)
            csv.writer(stream).writerows([(task.column, "label"), *body])
        return folder / name

    old, held = task.load(task.model), task.held
    logits = task.logits(old, task.pool)
    pins = task.pool[right(logits, task.pool)][: task.pins]
    surest = int(task.pool[logits.log_softmax(1).gather(1, task.y[task.pool, None]).argmax()])
    logits = logits if task.mistakes is task.pool else task.logits(old, task.mistakes)
    mistakes = task.mistakes[~right(logits, task.mistakes)].split(task.fixes)[: task.rounds]
    was = right(task.logits(old, held), held)
    was_int8 = right(in_int8(task, quantised(task, old, folder / "old.onnx", surest), held), held)
    alone = int((was & ~was_int8).sum()), int((was_int8 & ~was).sum())
    Table("held out", "quantising alone: worse", "better").row(len(held), *alone)
    columns = "time", "ratio", "peak memory", "pins wrong in int8", "fixes below 0.9 in int8"
    table = Table("round", "command", *columns, "held out: worse", "better")
    sources, keep, fixes = [task.model] * 2, ["--keep", file("keep.csv", pins)], pins[:0]
    for number, new in enumerate(mistakes, 1):
        given = "--learn", file("learn.csv", new), *keep, "--confidence", CONFIDENCE
        keep, fixes, plain = [], torch.cat([fixes, new]), None
        for serve, flags in enumerate([[], ["--serve", "onnx-int8"]]):
            out = folder / f"round-{number}-{serve}"
            _, seconds, peak = command("fix", sources[serve], *given, *flags, "--out", out)
            sources[serve], plain, rows = out, plain or seconds, torch.cat([fixes, pins])
            if serve:
                before, after = was_int8, right(in_int8(task, out / FILE, held), held)
            else:
                before, after = was, right(task.logits(model := task.load(out), held), held)
                quantised(task, model, out / FILE, surest)
            logits = in_int8(task, out / FILE, rows)
            chances = logits.softmax(1).gather(1, task.y[rows, None])[: len(fixes)]
            counts = ~right(logits, rows), chances < CONFIDENCE, before & ~after, after & ~before
            costs = f"{seconds:.0f} s", f"{seconds / plain:.2f}", f"{peak:.1f} GB"
            title = f"`{' '.join(['fix', *flags])}`"
            table.row(number, title, *costs, *(int(own.sum()) for own in counts))


if __name__ == "__main__":
    main()
