"""``pintune fix --serve onnx-int8`` beside the plain command, judged in a plain session."""

import csv
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
import texts
import torch
from common import Table, arguments, command

import pintune as pt

FILE = Path("onnx", "model_quantized.onnx")
CONFIDENCE = 0.9


class Reviews:
    """Half of the reviews are held out."""

    model, column, fixes, pins, rounds = texts.SST2, "text", 32, 1000, 3

    def __init__(self, data):
        self.inputs, labels = texts.read(data / "sentiment" / "customer_reviews.csv")
        self.y, self.tokenizer = torch.tensor([*map(int, labels)]), texts.load()[1]
        self.pool, self.held = torch.randperm(len(self.y)).tensor_split(2)

    def load(self, name):
        return texts.load(name)[0]

    def encoded(self, rows):
        return self.tokenizer([self.inputs[i] for i in rows], padding=True, return_tensors="pt")

    def logits(self, model, rows):
        return texts.sweep(model, self.encoded(rows))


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
    args = arguments(__doc__, seeds=0).parse_args()
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        compare(Reviews(args.data), folder)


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
    mistakes = task.pool[~right(logits, task.pool)].split(task.fixes)[: task.rounds]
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
