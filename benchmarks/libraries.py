"""Capturing every module, beside TorchLens and nnsight. They come with the `bench` extra."""

import nnsight
import torch
import torchlens

import pt2kit
from benchmarks.allocator import keep_freed_memory
from benchmarks.timing import WARM, in_turns, markdown, ratio
from tests import zoo


def with_nnsight(model, inputs):
    with model.trace(**inputs) as tracer:
        cache = tracer.cache()
    return cache  # noqa: RET504 (nnsight runs the block elsewhere, so it can't return)


def beside(name, peer, rounds):
    program, inputs = pt2kit.load(zoo.archive(name)), zoo.inputs(name)
    both = {"ours": lambda: pt2kit.capture(program, (), inputs), "peer": lambda: peer(inputs)}
    times = in_turns(both, rounds, warm_up=WARM)
    return ratio(times["ours"], times["peer"])


def beside_nnsight(name):
    model = nnsight.NNsight(zoo.eager(name))
    return beside(name, lambda inputs: with_nnsight(model, inputs), 15)


def beside_torchlens(name):
    model = zoo.eager(name)
    return beside(name, lambda inputs: torchlens.trace(model, [], inputs), 3)


@torch.no_grad()
def table():
    keep_freed_memory()
    # TorchLens wraps torch's functions for good, so it goes last.
    first = {name: beside_nnsight(name) for name in zoo.MODELS}
    rows = [[name, first[name], beside_torchlens(name)] for name in zoo.MODELS]
    return markdown(
        ["Model", f"/ nnsight {nnsight.__version__}", f"/ TorchLens {torchlens.__version__}"], rows
    )
