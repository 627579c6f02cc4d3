"""Warm runs, as a share of the peer's time."""

import torch
from torch import nn

import pt2kit
from benchmarks.allocator import keep_freed_memory
from benchmarks.timing import WARM, in_turns, markdown, milliseconds, ratio
from tests import zoo
from tests.files import saved

ROUNDS = 9


class Tiny(nn.Linear):
    def forward(self, x):
        return ((super().forward(x) + x).relu() * 0.5).tanh()


def row(name, model, exported, program, inputs, rounds):
    stock, module = exported.module(), pt2kit.to_module(program)
    args, kwargs = inputs
    times = in_turns(
        {
            "run": lambda: pt2kit.run(program, args, kwargs),
            "stock": lambda: stock(*args, **kwargs),
            "eager": lambda: model(*args, **kwargs),
            "module": lambda: module(*args, **kwargs),
        },
        rounds,
        warm_up=WARM,
    )
    peers = (ratio(times["run"], times[peer]) for peer in ("stock", "eager"))
    return [name, milliseconds(times["run"]), *peers, ratio(times["module"], times["run"])]


def real_rows(name):
    model, path = zoo.eager(name), zoo.archive(name)
    sides = (model, torch.export.load(path), pt2kit.load(path))
    yield row(name, *sides, ((), zoo.inputs(name)), ROUNDS)
    if name == "smollm2":
        yield row("smollm2, one token", *sides, ((), zoo.inputs(name, 1, 1)), 39)


def table():
    keep_freed_memory()
    chain, args = nn.Sequential(*(Tiny(8, 8) for _ in range(400))).eval(), (torch.randn(1, 8),)
    exported = torch.export.export(chain, args)
    with torch.no_grad():
        rows = [own for name in zoo.MODELS for own in real_rows(name)]
        rows.append(
            row(
                "2,000 tiny operators",
                chain,
                exported,
                pt2kit.load(saved(exported)),
                (args, {}),
                99,
            )
        )
    return markdown(
        ["Model", "`run`", "`run` / stock", "`run` / eager", "`to_module` / `run`"], rows
    )
