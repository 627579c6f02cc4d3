"""What the tests of back ends share."""

import importlib.util
import inspect
import os

import pytest
import torch
from torch import nn

import pt2kit

# Some tests import a back end into this process.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

PACKAGES = {"onnxruntime": "onnxscript", "openvino": "openvino", "aoti": "torch"}


def need(backend):
    """The name. Without the back end the test is skipped, except in CI, where it then fails."""
    package = PACKAGES.get(backend, "executorch")
    if importlib.util.find_spec(package) is None and not os.environ.get("CI"):
        pytest.skip(f"needs {package}: run `make backends`")
    return backend


def exported(model, args, **options):
    return pt2kit.load(torch.export.export(model.eval(), args, **options))


def line_of(owner, text):
    """The number of the first line of a class's or function's source that has the text."""
    lines, start = inspect.getsourcelines(owner)
    return start + next(number for number, line in enumerate(lines) if text in line)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)

    def forward(self, x):
        hidden = self.linear(x)
        hidden = hidden.sin()
        return x + hidden.sigmoid()


def layers(count=3, **options):
    torch.manual_seed(0)
    model = nn.Sequential(*(Layer() for _ in range(count)))
    return exported(model, (torch.randn(4, 8),), **options)


def altering(target, change, when=lambda node: True):
    """Stock torch as a back end, except that `change(result)` follows each chosen operator."""

    def backend(program):
        module = program.module()
        for node in module.graph.find_nodes(op="call_function", target=target):
            if when(node):
                node.target = lambda *args, **kwargs: change(target(*args, **kwargs))
        module.recompile()
        return module

    return backend
