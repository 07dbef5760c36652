"""Decoding an image, as training and prediction both do."""

import io

import numpy as np
from PIL import Image, ImageOps


def upright_rgb(content: bytes) -> Image.Image:
    """Pillow would clip 16 bits, and not scale them."""
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(content)))
    if image.mode.startswith("I;16"):
        return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8)).convert("RGB")
    return (image.convert("RGBA") if "transparency" in image.info else image).convert("RGB")
