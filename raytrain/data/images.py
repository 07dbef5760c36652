"""Decoding an image, changing it at random, and the model's own preprocessing."""

import json
import math
import random
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from PIL import Image, ImageEnhance, ImageOps
from torch import Tensor

from raytrain.core.errors import InputError
from raytrain.core.hub import import_extra
from raytrain.core.text import first_line
from raytrain.data.reading.rows import BadRow
from raytrain.portable.images import upright_rgb

Change = Callable[[Image.Image], Image.Image]


def decoded(content: bytes) -> Image.Image:
    try:
        return upright_rgb(content)
    except Exception as error:  # each format has its own kinds
        reason = "Pillow knows no such format" if isinstance(error, Image.UnidentifiedImageError) else first_line(error)
        raise BadRow(f"this image cannot be read: {reason.rstrip('.')}.") from None


def random_resized_crop(image: Image.Image) -> Image.Image:
    """From a third of its area to all of it, at an aspect ratio from 3/4 to 4/3 of its own."""
    area, ratio = random.uniform(1 / 3, 1), math.exp(random.uniform(-1, 1) * math.log(4 / 3))
    width, height = (
        side * min(math.sqrt(area * by), 1) for side, by in zip(image.size, (ratio, 1 / ratio), strict=True)
    )
    left, top = random.uniform(0, image.width - width), random.uniform(0, image.height - height)
    box = left, top, min(left + width, image.width), min(top + height, image.height)
    return image.resize(image.size, Image.Resampling.BILINEAR, box)


def color_jitter(image: Image.Image) -> Image.Image:
    for enhancer in (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color):
        image = enhancer(image).enhance(random.uniform(0.6, 1.4))
    return image


AUGMENTATIONS: dict[str, Change] = {
    "random_resized_crop": random_resized_crop,
    "horizontal_flip": lambda image: ImageOps.mirror(image) if random.random() < 0.5 else image,
    "vertical_flip": lambda image: ImageOps.flip(image) if random.random() < 0.5 else image,
    "color_jitter": color_jitter,
}
"""They draw from the global generator, which is seeded for each sample."""


def preprocessing(configs: Mapping[str, Any]) -> Callable[[Image.Image], Tensor]:
    """Always through Pillow, so that the pixels do not depend on whether torchvision is installed."""
    import_extra("transformers", "`images` data")
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    with tempfile.TemporaryDirectory() as folder:
        for name, config in configs.items():
            Path(folder, name).write_text(json.dumps(config))
        try:
            processor = AutoImageProcessor.from_pretrained(folder, backend="pil")
        except Exception as error:  # transformers has many kinds, all of them explained
            raise InputError(f"transformers cannot prepare this model's images: {first_line(error)}") from None
    return lambda image: processor(image, return_tensors="pt")["pixel_values"][0]
