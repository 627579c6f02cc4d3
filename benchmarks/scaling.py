"""How the time of an edit grows with the graph."""

import io
import statistics

import torch

import pt2kit
from benchmarks.timing import in_turns, markdown, ratio, seconds_alone
from tests.archive.test_scale import chain
from tests.files import saved

NODES = 2_000
ROUNDS = 5


def layers(nodes):
    """An archive in which every node is a module call, and every other has two weights."""
    blocks = (
        torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh()) for _ in range(nodes // 2)
    )
    return saved(torch.export.export(torch.nn.Sequential(*blocks), (torch.zeros(1, 4),)))


def names(program):
    return [step.name for step in program.flow.steps]


def extract(data):
    """The middle half."""
    program = pt2kit.load(data)
    values = names(program)
    quarter = len(values) // 4
    pt2kit.extract(program, start=f"%{values[quarter]}", end=f"%{values[-quarter]}")


def pack(data):
    pt2kit.save({"a": pt2kit.load(data), "b": pt2kit.load(data)}, io.BytesIO(), strip=True)


def reduce(data):
    """Down to one node, two thirds of the way in."""
    program = pt2kit.load(data)
    values = names(program)
    wanted = values[len(values) * 2 // 3]
    part = pt2kit.reduce(program, lambda part: wanted in names(part))
    assert names(part) == [wanted]


def row(label, small, large, work):
    both = {"small": lambda: work(small), "large": lambda: work(large)}
    times = in_turns(both, ROUNDS, seconds_alone)
    seconds = (f"{statistics.median(own):.2f} s" for own in times.values())
    return [f"`{work.__name__}`", label, *seconds, ratio(times["large"], times["small"])]


def table():
    graphs = {
        f"a chain of {NODES:,}": (chain(NODES), chain(10 * NODES)),
        f"{NODES // 4:,} in modules, with weights": (layers(NODES // 4), layers(10 * NODES // 4)),
    }
    rows = [
        row(label, *pair, work)
        for work in (extract, pack, reduce)
        for label, pair in graphs.items()
    ]
    return markdown(["Work", "Nodes", "Time", "At ten times the nodes", "Ratio"], rows)
