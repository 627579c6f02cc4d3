"""A program that is only a signature, so that inputs can be read, made up and batched for it."""

from collections.abc import Iterable, Mapping

from pt2kit._ir.graph.nodes import Graph
from pt2kit._ir.graph.nodes import Ref
from pt2kit._ir.program import Binding, Origin, Program
from pt2kit._ir.spec import Spec
from pt2kit._ir.tree import LEAF, dict_of, tuple_of
from pt2kit._ir.weights import Role


def signature_only(
    inputs: Mapping[str, Spec], outputs: Iterable[str] = (), origin: Origin | None = None
) -> Program:
    """It has no nodes, so it can't run. `origin` may bring a description with its processor."""
    results = dict.fromkeys(outputs, LEAF)
    return Program(
        name="model",
        graph=Graph(tuple(map(Ref, inputs)), (), (None,) * len(results), dict(inputs)),
        input_bindings=tuple(Binding(Role.USER_INPUT, name) for name in inputs),
        output_bindings=(Binding(Role.USER_OUTPUT),) * len(results),
        weights={},
        in_tree=tuple_of(tuple_of(*[LEAF] * len(inputs)), dict_of({})),
        out_tree=dict_of(dict(results)),
        argument_names=tuple(inputs),
        origin=origin or Origin(),
    )
