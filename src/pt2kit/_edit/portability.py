"""Edits that ready a program for other people and other machines."""

import dataclasses
import re
from collections.abc import Callable, Container, Hashable, Mapping
from typing import Any

from msgspec import structs

from pt2kit._edit.rebuild import map_graph, map_operands
from pt2kit._edit.surgery import Surgery
from pt2kit._errors import InputError
from pt2kit._ir import tree as trees
from pt2kit._ir.graph import control
from pt2kit._ir.graph.nodes import ABSOLUTE_PATH, Device, Node, Operand
from pt2kit._ir.graph.state import unused_weights
from pt2kit._ir.program import Program
from pt2kit._ir.spec import Spec
from pt2kit._ir.tree import Tree
from pt2kit._ir.weights import BytesStorage, Weight

_DEVICE = re.compile(r"(cpu|cuda|mps|xpu|mtia|hpu|xla|npu)(:\d{1,3})?")
_TRACES = ("stack_trace", "from_node")


def stripped(program: Program) -> Program:
    """Without source text, absolute paths and sample values. The module tree stays."""

    def clean(metadata: Mapping[str, str]) -> dict[str, str]:
        return {
            key: ABSOLUTE_PATH.sub("<path>", metadata[key])
            for key in metadata
            if key not in _TRACES
        }

    return dataclasses.replace(
        program,
        graph=map_graph(
            program.graph, lambda node: structs.replace(node, metadata=clean(node.metadata))
        ),
        read_samples=lambda: None,
        origin=structs.replace(program.origin, metadata=clean(program.origin.metadata)),
    )


def without_weights(program: Program) -> Program:
    empties: dict[object, BytesStorage] = {}

    def emptied(name: str, weight: Weight) -> Weight:
        if weight.spec.kind != "tensor":
            raise InputError(f"can't leave out the data of {name!r}, which is a custom object")
        storage = empties.setdefault(weight.identity, BytesStorage())
        return Weight(weight.spec, storage, weight.role, weight.persistent)

    return dataclasses.replace(
        program, weights={n: emptied(n, w) for n, w in program.weights.items()}
    )


def without_unused_weights(program: Program, among: Container[Hashable] | None = None) -> Program:
    """`among` has the identities of those that may go. By default, all may."""
    unused = unused_weights(program)
    if among is not None:
        unused = [name for name in unused if program.weights[name].identity in among]
    if not unused:
        return program
    surgery = Surgery(program)
    for name in unused:
        surgery.forget_weight(name)
    return surgery.finish()


def retargeted(program: Program, device: str) -> Program:
    """For another device. What a GPU program keeps on the CPU on purpose stays there."""
    if not _DEVICE.fullmatch(device):
        raise InputError(f"{device!r} is not a device", "Write cpu, cuda or cuda:1, for example.")
    device = device if device == "cpu" or ":" in device else f"{device}:0"
    home = program.home_device

    def place(recorded: str) -> str:
        return recorded if recorded == "meta" or (recorded == "cpu" and home != "cpu") else device

    def move_spec(spec: Spec) -> Spec:
        return structs.replace(spec, device=place(spec.device))

    def move_operand(operand: Operand) -> Operand:
        return Device(place(operand.name)) if isinstance(operand, Device) else operand

    def move_node(node: Node) -> Node:
        if node.target == control.AUTOCAST_BLOCK and node.operands[0] == home.partition(":")[0]:
            first = structs.replace(node.arguments[0], value=device.partition(":")[0])
            node = structs.replace(node, arguments=(first, *node.arguments[1:]))
        return map_operands(node, move_operand)

    def move(leaf: object, name: str = "") -> Any:
        if not isinstance(leaf, Weight):
            return leaf
        if (
            leaf.pickled
            and leaf.spec.kind == "tensor"
            and place(leaf.spec.device) != leaf.spec.device
        ):
            raise InputError(f"can't move {name!r} to {device}: its device is inside its pickle")
        return structs.replace(leaf, spec=move_spec(leaf.spec))

    samples = program.read_samples()
    return dataclasses.replace(
        program,
        graph=map_graph(program.graph, move_node, move_spec),
        weights={name: move(weight, name) for name, weight in program.weights.items()},
        read_samples=lambda: samples and tuple(map(move, samples)),
    )


def plain_tree(tree: Tree, keep: Callable[[Tree], bool] = lambda _: False) -> Tree:
    """The tree with dicts and tuples in place of the classes that aren't built in or kept."""
    children = tuple(plain_tree(child, keep) for child in tree.children)
    if tree.type is None or tree.type in trees.BUILT_IN - {trees.NAMED_TUPLE} or keep(tree):
        return structs.replace(tree, children=children)
    if tree.keys is None or tree.type == trees.NAMED_TUPLE:
        return Tree(trees.TUPLE, children)
    return Tree(trees.DICT, children, tree.keys)


def with_plain_outputs(program: Program, keep: Callable[[Tree], bool] = lambda _: False) -> Program:
    modules = {
        path: call
        and structs.replace(
            call, in_tree=plain_tree(call.in_tree, keep), out_tree=plain_tree(call.out_tree, keep)
        )
        for path, call in program.modules.items()
    }
    return dataclasses.replace(
        program, out_tree=plain_tree(program.out_tree, keep), modules=modules
    )
