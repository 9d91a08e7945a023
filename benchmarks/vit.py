"""ViT learns 20 corrupted photographs that it misreads, with 200 clean ones pinned."""

import copy

import fixing
import numpy as np
import photos
import torch
from common import arguments
from PIL import Image
from transformers import AutoImageProcessor, AutoModelForImageClassification

from pintune._tasks.image.variations import effects

MODEL = "google/vit-base-patch16-224"
FIXES, PINS = 20, 200
RATES = (1e-4, 3e-4, 1e-3)
CORRUPTED = "other corrupted photographs"


class Tail(torch.nn.Module):
    """ViT from its last feed-forward layer on, for the one token that the head reads."""

    def __init__(self, model, block):
        super().__init__()
        parts = block.layernorm_after, block.mlp, model.vit.layernorm, model.classifier
        self.before, self.mlp, self.after, self.head = copy.deepcopy(parts)
        for name, parameter in self.named_parameters():
            parameter.requires_grad_(name.startswith("mlp") and parameter.ndim == 2)

    def forward(self, h):
        return self.head(self.after(h + self.mlp(self.before(h))))


def main():
    args = arguments(__doc__).parse_args()
    model = AutoModelForImageClassification.from_pretrained(MODEL).eval()
    processor, block = AutoImageProcessor.from_pretrained(MODEL), model.vit.layers[-1]
    tail, generator = Tail(model, block), np.random.default_rng(0)

    @torch.no_grad()
    def encoded(images):
        seen = []
        with block.layernorm_after.register_forward_pre_hook(
            lambda _, a: seen.append(a[0][:, 0].clone())
        ):
            for start in range(0, len(images), 4):
                model(**processor(images[start : start + 4], return_tensors="pt"))
        return torch.cat(seen)

    paths, labels = zip(*photos.listed(args.data), strict=True)
    clean = [Image.open(path).convert("RGB") for path in paths]
    spoilt = [photos.corrupted(image, generator, blur=3, noise=40) for image in clean]
    x, x_spoilt, y = encoded(clean), encoded(spoilt), torch.tensor(labels)
    right, right_spoilt = fixing.right(tail, x, y), fixing.right(tail, x_spoilt, y)

    def scene(seed):
        torch.manual_seed(seed)
        order = torch.randperm(len(y))
        fixes, pins = order[~right_spoilt[order]][:FIXES], order[right[order]][-PINS:]
        unpinned, rest = order[~torch.isin(order, pins)], order[~torch.isin(order, fixes)]
        held = torch.cat([x[unpinned], x_spoilt[rest]]), torch.cat([y[unpinned], y[rest]])
        seen = [[effect(spoilt[i]) for effect in effects(paths[i].name)[0]] for i in fixes]
        varied = [encoded(list(column)) for column in zip(*seen, strict=True)]
        sets = (x_spoilt[fixes], y[fixes]), (x[pins], y[pins]), held
        return fixing.Scene(tail, *sets, varied, {CORRUPTED: (x_spoilt[rest], y[rest])})

    fixing.compare(map(scene, range(args.seeds)), RATES).print([CORRUPTED])


if __name__ == "__main__":
    main()
