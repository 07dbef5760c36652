"""A task that is not language: telling three spirals apart. Nothing here imports raytrain or Ray."""

import math

import torch
from torch import nn
from torch.nn import functional as F


class Spirals(torch.utils.data.Dataset):
    def __init__(self, size, noise):
        self.radii, self.arms, self.noise = torch.rand(size), torch.randint(3, (size,)), noise

    def __len__(self):
        return len(self.radii)

    def __getitem__(self, index):
        radius, arm = self.radii[index], self.arms[index]
        angle = 2 * math.pi * (radius + arm / 3)
        point = radius * torch.stack([angle.cos(), angle.sin()])
        return point + self.noise * torch.randn(2), arm


def load(size, noise):
    return {"train": Spirals(size, noise), "val": Spirals(size // 10, noise=0.0)}


def classifier(width):
    return nn.Sequential(nn.Linear(2, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 3))


def focal_loss(logits, labels, gamma):
    """One value for each sample. raytrain averages them over the global batch."""
    surprise = F.cross_entropy(logits, labels, reduction="none")
    return (1 - torch.exp(-surprise)) ** gamma * surprise


class LogWeights:
    def on_step_end(self, training):
        if training.reports:
            training.log({"weights/first_layer": training.model[0].weight.norm()})
