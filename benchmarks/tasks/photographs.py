"""Corrupted photographs that the model misreads are the fixes, and clean ones the pins.

The rest are held out, both clean and corrupted.
"""

from pathlib import Path

import numpy as np
import photos
import torch
import transformers
from PIL import Image

import pintune as pt
from tasks.base import Task


class ResNet(Task):
    model, auto = "microsoft/resnet-50", transformers.AutoModelForImageClassification
    key, measure, room = "label", "accuracy", 0.5

    def split(self, draw, folder):
        listed, generator = photos.listed(self.data.parent), np.random.default_rng(0)
        draw.shuffle(listed)
        clean = [{"image": str(path), "label": label} for path, label in listed]
        pins = self.sorted_out(clean, 0, 200)[1]
        rest, spoilt = [row for row in clean if row not in pins], []
        for row in rest:
            spoilt.append(row | {"image": str(folder / f"{Path(row['image']).stem}.png")})
            photos.corrupted(Image.open(row["image"]), generator).save(spoilt[-1]["image"])
        fixes = self.sorted_out(spoilt, 20, 0)[0]
        others = [i for i, row in enumerate(spoilt) if row not in fixes]
        return fixes, pins, [own[i] for i in others for own in (rest, spoilt)]

    def load(self, name):
        processor = transformers.AutoImageProcessor.from_pretrained(name)
        return self.auto.from_pretrained(name).eval(), processor

    @torch.no_grad()
    def serve(self, name, rows):
        (model, processor), said = self.load(name), []
        for start in range(0, len(rows), 2):  # The quickest size of a batch, on a CPU.
            said += model(**_encoded(processor, rows[start : start + 2])).logits.argmax(1).tolist()
        return said

    def score(self, rows, said):
        return 100 * sum(map(self.holds, rows, said)) / len(rows)

    def pin_set(self, model, processor, rows):
        return pt.Labels(dict(_encoded(processor, rows)), [row["label"] for row in rows])

    def own(self, outputs, pins, row):
        return outputs[None], pins.y[row, None]

    loss = staticmethod(torch.nn.functional.cross_entropy)


class ViT(ResNet):
    model = "google/vit-base-patch16-224"


def _encoded(processor, rows):
    return processor([Image.open(row["image"]).convert("RGB") for row in rows], return_tensors="pt")
