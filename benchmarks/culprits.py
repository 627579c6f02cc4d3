"""How often `compare` names the module in which one fault was planted."""

import random

import torch

import pt2kit
from benchmarks.timing import markdown
from tests import zoo

FAULTS_PER_MODEL = 8
SWAPS = {"relu": "silu", "gelu": "relu", "silu": "relu", "tanh": "sigmoid"}


def matrices(node, shared, square=False):
    """The names of the node's weights that have several axes and a storage of their own."""
    return [
        value.weight
        for value in node.inputs
        if value.weight and value.weight not in shared and len(value.spec.shape) > 1
        if not square or value.spec.shape[0] == value.spec.shape[1]
    ]


def is_epsilon(value):
    return type(value) is float and 0 < value <= 1e-5


def swap_for(node):
    return SWAPS.get(node.operator.split(".")[1]) if node.operator.startswith("aten.") else None


def with_epsilon(fx_node, node):
    names = [argument.name for argument in fx_node.target._schema.arguments]
    name = next(name for name, value in node.arguments.items() if is_epsilon(value))
    if names.index(name) < len(fx_node.args):
        fx_node.update_arg(names.index(name), 0.1)
    else:
        fx_node.update_kwarg(name, 0.1)


def with_activation(fx_node, node):
    fx_node.target = getattr(torch.ops.aten, swap_for(node)).default
    fx_node.args, fx_node.kwargs = fx_node.args[:1], {}


def with_node(program, node, change):
    """The program after a change to one node, made on stock torch's graph."""
    exported = pt2kit.to_exported(program)
    (fx_node,) = [own for own in exported.graph.nodes if own.name == node.name]
    change(fx_node, node)
    return pt2kit.load(exported)


def planted(program, kind, generator):
    """The faulty program, and the call that holds the fault. None if no module suits the kind."""
    weights = pt2kit.inspect(program, weights=True).weights
    shared = {weight.name for weight in weights if weight.tied_to or weight.shares_storage_with}
    suits = {
        "scaled weight": lambda node: matrices(node, shared),
        "transposed weight": lambda node: matrices(node, shared, square=True),
        "epsilon": lambda node: any(map(is_epsilon, node.arguments.values())),
        "activation": swap_for,
    }[kind]
    nodes = [node for node in pt2kit.nodes(program) if suits(node)]
    if not nodes:
        return None
    node = generator.choice(nodes)
    if kind == "epsilon":
        return with_node(program, node, with_epsilon), node.call
    if kind == "activation":
        return with_node(program, node, with_activation), node.call
    name = matrices(node, shared, square=kind == "transposed weight")[0]
    weight = program.weights[name].tensor()
    changed = weight * 1.1 if kind == "scaled weight" else weight.transpose(0, 1)
    return pt2kit.with_weights(program, {name: changed}), node.call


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
