"""Handwritten digits, by E. Alpaydin and C. Kaynak (UCI Machine Learning Repository), as scikit-learn ships them."""

from pathlib import Path

import torch
from PIL import Image
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset, random_split


def network() -> nn.Module:
    return nn.Sequential(
        nn.Sequential(nn.Conv2d(1, 16, 3, padding=1), nn.GELU()),
        nn.Sequential(nn.Conv2d(16, 32, 3, padding=1), nn.GELU(), nn.MaxPool2d(2)),
        nn.Sequential(nn.Flatten(), nn.Linear(32 * 4 * 4, 64), nn.GELU()),
        nn.Linear(64, 10),
    )


def digits() -> dict:
    loaded = load_digits()
    images = torch.tensor(loaded.images, dtype=torch.float32).unsqueeze(1) / 16
    train, val = random_split(TensorDataset(images, torch.tensor(loaded.target)), [0.8, 0.2])
    return {"train": train, "val": val}


def write_images(folder: Path) -> None:
    loaded = load_digits()
    for number, (pixels, digit) in enumerate(zip(loaded.images, loaded.target, strict=True)):
        (folder / str(digit)).mkdir(parents=True, exist_ok=True)
        Image.fromarray((pixels * 15).astype("uint8")).save(folder / str(digit) / f"{number}.png")


if __name__ == "__main__":
    write_images(Path(__file__).parent / "data" / "digits")
