"""Other ways to take or store a picture. They depend on its name alone."""

import io
import random
from collections.abc import Callable
from functools import partial

from PIL import Image, ImageEnhance

Effect = Callable[[Image.Image], Image.Image]


def effects(name: str) -> tuple[list[Effect], list[Effect]]:
    """Four for the solver, and two others."""
    draw = random.Random(name)
    across, down, light = (draw.choice((-1, 1)) for _ in range(3))
    seen: list[Effect] = [
        partial(_shifted, across=0.04 * across, down=0),
        partial(_shifted, across=0, down=0.04 * down),
        partial(_compressed, quality=60),
        partial(_lit, factor=1 + 0.15 * light),
    ]
    unseen: list[Effect] = [
        partial(_shifted, across=-0.03 * across, down=-0.03 * down),
        partial(_compressed, quality=45),
        partial(_lit, factor=1 - 0.1 * light),
    ]
    return seen, draw.sample(unseen, 2)


def _shifted(image: Image.Image, across: float, down: float) -> Image.Image:
    """By these shares of its size, and at least a pixel. The edge that is laid bare stays."""

    def pixels(share: float, size: int) -> int:
        return round(share * size) or (share > 0) - (share < 0)

    shifted = image.copy()
    shifted.paste(image, (pixels(across, image.width), pixels(down, image.height)))
    return shifted


def _compressed(image: Image.Image, quality: int) -> Image.Image:
    if max(image.size) > 65_500:  # More than a JPEG can hold.
        return image
    image.save(buffer := io.BytesIO(), "JPEG", quality=quality)
    return Image.open(buffer, formats=["JPEG"]).convert("RGB")


def _lit(image: Image.Image, factor: float) -> Image.Image:
    return ImageEnhance.Brightness(image).enhance(factor)
