"""A small image classifier that needs no download, for the tour."""

import torch
from torch import nn


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.conv = nn.Conv2d(width, width, 3, padding=1)
        self.norm = nn.BatchNorm2d(width)
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x):
        return self.relu(self.norm(self.conv(x)) + x)


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 16, 3, stride=2, padding=1)
        self.blocks = nn.Sequential(*(Block(16) for _ in range(4)))
        self.head = nn.Linear(16, 10)

    def forward(self, image):
        return {"logits": self.head(self.blocks(self.stem(image)).mean((2, 3)))}


def model():
    torch.manual_seed(0)
    return Classifier().eval(), (torch.randn(2, 3, 32, 32),)


def broken():
    """The same model, with one epsilon wrong."""
    classifier, inputs = model()
    classifier.blocks[2].norm.eps = 0.1
    return classifier, inputs


def unexportable():
    """The same model, with a head that branches on its data."""

    class Guarded(nn.Linear):
        def forward(self, x):
            if x.max() > 100:
                x = x / x.max()
            return super().forward(x)

    classifier, inputs = model()
    classifier.head = Guarded(16, 10).eval()
    return classifier, inputs
