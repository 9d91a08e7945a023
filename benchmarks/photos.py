"""Photographs from ImageNet, and a way to corrupt them."""

import csv

import numpy as np
import torch
from PIL import Image, ImageFilter
from transformers import AutoImageProcessor, AutoModelForImageClassification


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
