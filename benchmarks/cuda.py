"""Warm runs and captures on a GPU. The models have random weights, so nothing is downloaded."""

import statistics

import torch
import transformers

import pt2kit
from benchmarks.capturing import with_hooks
from benchmarks.timing import in_turns, markdown, ratio, seconds
from tests.files import saved

ROUNDS = 31


def resnet50(batch):
    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000))
    return model, {"pixel_values": torch.randn(batch, 3, 224, 224)}


def gpt2(batch):
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(use_cache=False))
    return model, {"input_ids": torch.randint(0, 30000, (batch, 128))}


def finished_seconds(function):
    return seconds(lambda: (function(), torch.cuda.synchronize()))


def row(make, batch):
    model, inputs = make(batch)
    model, inputs = model.eval().cuda(), {name: value.cuda() for name, value in inputs.items()}
    exported = torch.export.export(model, (), inputs)
    stock, program = exported.module(), pt2kit.load(saved(exported))
    functions = {
        "run": lambda: pt2kit.run(program, (), inputs),
        "stock": lambda: stock(**inputs),
        "eager": lambda: model(**inputs),
        "capture": lambda: pt2kit.capture(program, (), inputs),
        "hooks": lambda: with_hooks(model, inputs),
    }
    times = in_turns(functions, ROUNDS, finished_seconds, warm_up=3)
    return [
        f"{make.__name__}, batch {batch}",
        f"{statistics.median(times['run']) * 1000:.1f} ms",
        ratio(times["run"], times["stock"]),
        ratio(times["run"], times["eager"]),
        ratio(times["capture"], times["hooks"]),
    ]


@torch.no_grad()
def table():
    if not torch.cuda.is_available():
        return None
    header = ["Model", "`run`", "`run` / stock", "`run` / eager", "`capture` / eager hooks"]
    rows = [row(make, batch) for make in (resnet50, gpt2) for batch in (1, 32)]
    machine = f"{torch.cuda.get_device_name()}, with torch {torch.__version__}."
    return f"{markdown(header, rows)}\n\n{machine}"
