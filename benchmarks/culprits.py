"""How often `compare` names the module in which one fault was planted."""

import dataclasses
import random

import torch
from msgspec import structs

import pt2kit
from benchmarks.timing import markdown
from pt2kit._edit.mapping import map_graph
from pt2kit._runtime.tensors import weight_of
from tests import zoo

FAULTS_PER_MODEL = 8
SWAPS = {"relu": "silu", "gelu": "relu", "silu": "relu", "tanh": "sigmoid"}


def with_weight(program, step, change):
    (name, *_) = [program.weight_inputs[value] for value in step.reads if is_matrix(program, value)]
    tensor = change(
        pt2kit.capture(program, select=f"weight:{name}", output=False).activations[f"weight:{name}"]
    )
    weight = weight_of(tensor.contiguous().requires_grad_(), program.weights[name].role)
    return dataclasses.replace(program, weights={**program.weights, name: weight})


def with_node(program, step, **changes):
    def swap(node):
        return structs.replace(node, **changes) if node is step.node else node

    return dataclasses.replace(program, graph=map_graph(program.graph, swap))


def is_matrix(program, value, square=False):
    shape = program.flow.spec(value).shape
    name = program.weight_inputs.get(value)
    is_own = (
        name
        and sum(w.storage == program.weights[name].storage for w in program.weights.values()) == 1
    )
    return bool(is_own) and len(shape) > 1 and (not square or shape[0] == shape[1])


def epsilon_position(step):
    tiny = (
        i
        for i, value in enumerate(step.node.operands)
        if type(value) is float and 0 < value <= 1e-5
    )
    return next(tiny, None)


def planted(program, kind, generator):
    """The faulty program, and the call that holds the fault. None if no module suits the kind."""
    suits = {
        "scaled weight": lambda s: any(is_matrix(program, value) for value in s.reads),
        "transposed weight": lambda s: any(
            is_matrix(program, value, square=True) for value in s.reads
        ),
        "epsilon": lambda s: epsilon_position(s) is not None,
        "activation": lambda s: s.node.op in SWAPS,
    }[kind]
    steps = [step for step in program.flow.steps if suits(step)]
    if not steps:
        return None
    step = generator.choice(steps)
    arguments = list(step.node.arguments)
    if kind == "epsilon":
        arguments[epsilon_position(step)] = structs.replace(
            arguments[epsilon_position(step)], value=0.1
        )
        faulty = with_node(program, step, arguments=tuple(arguments))
    elif kind == "activation":
        faulty = with_node(
            program,
            step,
            target=f"aten.{SWAPS[step.node.op]}.default",
            arguments=tuple(arguments[:1]),
        )
    else:
        faulty = with_weight(
            program,
            step,
            (lambda w: w * 1.1) if kind == "scaled weight" else (lambda w: w.transpose(0, 1)),
        )
    return faulty, program.calls.owners[step.index].address


def score(name):
    program, generator = pt2kit.load(zoo.archive(name)), random.Random(name)
    expected, kinds = (
        pt2kit.run(program)["logits"],
        ["scaled weight", "epsilon", "activation", "transposed weight"],
    )
    results = []
    while len(results) < FAULTS_PER_MODEL:
        kinds.append(kinds.pop(0))
        faulty, address = planted(program, kinds[0], generator) or (program, None)
        if not torch.allclose(pt2kit.run(faulty)["logits"], expected, rtol=1e-3, atol=1e-3):
            results.append(
                [
                    pt2kit.compare(program, own).culprit == address
                    for own in (faulty, pt2kit.decompose(faulty))
                ]
            )
    return [sum(column) for column in zip(*results, strict=True)]


@torch.no_grad()
def table():
    scores = {name: score(name) for name in zoo.MODELS}
    rows = [[name, FAULTS_PER_MODEL, *own] for name, own in scores.items()]
    rows.append(["all", *(sum(column) for column in list(zip(*rows, strict=True))[1:])])
    return markdown(["Model", "Faults", "Culprit right", "Right when decomposed too"], rows)
