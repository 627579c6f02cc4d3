import io

import torch

import pt2kit
from tests.files import written


def exported(model, *args, dynamic=None):
    return pt2kit.load(torch.export.export(model.eval(), args, dynamic_shapes=dynamic))


def stock(program):
    """The program as stock torch runs it, from a file."""
    return torch.export.load(io.BytesIO(written(program))).module()


def decibels(expected, actual):
    expected, actual = expected.detach().double(), actual.detach().double()
    return float(10 * (expected.square().sum() / (actual - expected).square().sum()).log10())


def checked(edit, *args, **options):
    """An edit's program, and its report."""
    reports = []
    return edit(*args, report=reports.append, **options), reports[0]
