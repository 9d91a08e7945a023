"""``pintune fix`` on ResNet-50: 20 corrupted photographs that it misreads, and 200 clean ones."""

import csv
import tempfile
from pathlib import Path

import numpy as np
import torch
from common import Table, arguments, command
from PIL import Image, ImageFilter
from transformers import AutoImageProcessor, AutoModelForImageClassification, logging

FIXES, PINS = 20, 200


def listed(data):
    source = data.resolve() / "images" / "imagenet_sample"
    with (source / "labels.csv").open(newline="") as file:
        return [(source / row["file"], int(row["class_index"])) for row in csv.DictReader(file)]


def corrupted(image, generator, blur=2, noise=25):
    pixels = np.asarray(image.convert("RGB").filter(ImageFilter.GaussianBlur(blur)))
    noisy = pixels + generator.normal(0, noise, pixels.shape)
    return Image.fromarray(noisy.clip(0, 255).astype(np.uint8))


def judge(name):
    """Whether the checkpoint gives a photograph its label, with plain transformers."""
    model = AutoModelForImageClassification.from_pretrained(name).eval()
    processor = AutoImageProcessor.from_pretrained(name)

    @torch.no_grad()
    def right(path, label):
        batch = processor(Image.open(path).convert("RGB"), return_tensors="pt")
        return model(**batch).logits.argmax() == label

    return right


def main():
    parser = arguments(__doc__, seeds=0)
    parser.add_argument("--model", default="microsoft/resnet-50")
    args = parser.parse_args()
    logging.disable_progress_bar()
    photos, generator = listed(args.data), np.random.default_rng(0)
    generator.shuffle(photos)
    right = judge(args.model)
    with tempfile.TemporaryDirectory() as name:
        folder, rows = Path(name), {"learn": [], "keep": [], "holdout": []}
        for path, label in photos:
            if len(rows["keep"]) < PINS:
                rows["keep"] += [(path, label)] if right(path, label) else []
                continue
            spoilt = folder / f"{path.stem}.png", label
            corrupted(Image.open(path), generator).save(spoilt[0])
            if len(rows["learn"]) < FIXES and not right(*spoilt):
                rows["learn"].append(spoilt)
            else:
                rows["holdout"].append((path, label))
        flags = []
        for role, own in rows.items():
            with (folder / f"{role}.csv").open("w", newline="") as file:
                csv.writer(file).writerows([("image", "label"), *own])
            flags += [f"--{role}", folder / f"{role}.csv"]
        answer, seconds, peak = command("fix", args.model, *flags, "--out", folder / "fixed")
        right = judge(folder / "fixed")
        broken = sum(not right(*row) for row in rows["learn"] + rows["keep"])
    held = answer["holdout"]
    Table(
        "fixes", "pins", "broken", "time", "peak memory", "negative flips", "held-out accuracy"
    ).row(
        answer["learned"],
        answer["pins"],
        broken,
        f"{seconds:.0f} s",
        f"{peak:.1f} GB",
        f"{held['negative_flips']} of {held['rows']}",
        f"{held['before']:.1%} to {held['after']:.1%}",
    )


if __name__ == "__main__":
    main()
