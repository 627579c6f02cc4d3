"""Small programs and data for the dataset tests."""

import functools

import torch
from torch import nn

from tests import models
from tests.files import program_of

BATCH = torch.export.Dim("batch", max=32)
LENGTH = torch.export.Dim("length", max=64)


class Tagger(nn.Module):
    """Masks its padding, and has a sequence-first module and one with no batch axis."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(20, 8)
        self.places = nn.Embedding(64, 8)
        self.by_time = nn.Linear(8, 8)
        self.head = nn.Linear(8, 3)

    def forward(self, input_ids, attention_mask):
        places = self.places(torch.arange(input_ids.shape[1]))
        hidden = self.by_time(self.embed(input_ids).transpose(0, 1)).transpose(0, 1)
        return self.head(((hidden + places).tanh() * attention_mask[..., None]).sum(1))


@functools.cache
def tagger(shape=None):
    """The model and its program, with the given fixed shape or else a dynamic one."""
    torch.manual_seed(0)
    model, ids = Tagger().eval(), torch.ones(shape or (2, 5), dtype=torch.int64)
    sizes = None if shape else ({0: BATCH, 1: LENGTH},) * 2
    return model, program_of(model, (ids, ids.clone()), dynamic_shapes=sizes)


@functools.cache
def convnet(batch=None):
    model, _ = models.convnet()
    sizes = None if batch else ({0: BATCH},)
    return model, program_of(model, (images(batch or 2),), dynamic_shapes=sizes)


def images(count):
    return models.randn(count, 3, 8, 8, seed=count)


def sentences(count, length):
    ids = torch.randint(1, 20, (count, length), generator=torch.Generator().manual_seed(length))
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def eager(model, *args, **kwargs):
    with torch.no_grad(), models.hooked(model) as seen:
        model(*args, **kwargs)
    return seen


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}
