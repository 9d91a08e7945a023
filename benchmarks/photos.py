"""Photographs from ImageNet, and a way to corrupt them."""

import csv

import numpy as np
from PIL import Image, ImageFilter


def listed(data):
    source = data.resolve() / "images" / "imagenet_sample"
    with (source / "labels.csv").open(newline="") as file:
        return [(source / row["file"], int(row["class_index"])) for row in csv.DictReader(file)]


def corrupted(image, generator, blur=2, noise=25):
    pixels = np.asarray(image.convert("RGB").filter(ImageFilter.GaussianBlur(blur)))
    noisy = pixels + generator.normal(0, noise, pixels.shape)
    return Image.fromarray(noisy.clip(0, 255).astype(np.uint8))
