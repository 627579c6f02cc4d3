"""How each higher-order operator hands its operands to its subgraphs."""

from msgspec import Struct

from pt2kit._errors import damaged, unsupported
from pt2kit._ir.graph.nodes import Graph, Node, Operand, Subgraph

GRAD_BLOCK = "higher_order.wrap_with_set_grad_enabled"
AUTOCAST_BLOCK = "higher_order.wrap_with_autocast"
COND = "higher_order.cond"
WHILE = "higher_order.while_loop"
MAP = "higher_order.map_impl"
SCAN = "higher_order.scan"
ASSOCIATIVE_SCAN = "higher_order.associative_scan"
INVOKE = "higher_order.invoke_subgraph"
HINTS = "higher_order.hints_wrapper"
TARGETS = frozenset(
    (GRAD_BLOCK, AUTOCAST_BLOCK, COND, WHILE, MAP, SCAN, ASSOCIATIVE_SCAN, INVOKE, HINTS)
)
# A note for compilers. The writes themselves are nodes of the subgraph.
_MUTATION_NOTE = "mutated_arg_indices"


class Control(Struct, frozen=True):
    """A subgraph takes the `carried`, `sliced` and `shared` operands, in that order.

    `settings` are what the operator reads itself: a predicate, or a block's flags.
    """

    kind: str  # "block" runs once, "branch" at most once, "loop" any number of times
    bodies: dict[str, Graph]
    settings: tuple[Operand, ...] = ()
    shared: tuple[Operand, ...] = ()
    carried: tuple[Operand, ...] = ()
    sliced: tuple[Operand, ...] = ()


def control_of(node: Node) -> Control | None:
    """None for a node without subgraphs. Raises if the operands don't fit the subgraphs."""
    if not node.target.startswith("higher_order."):
        return None
    control = _match(node)
    if control is None:
        if node.target in TARGETS:
            raise unsupported(f"a {node.op} node with these arguments")
        return None
    given = len(control.carried) + len(control.sliced) + len(control.shared)
    results = len(flat_results(node))
    for label, body in control.bodies.items():
        if len(body.inputs) != given:
            raise damaged(
                f"the program is wrong as exported: a subgraph of {node.op} takes "
                f"{len(body.inputs)} operands, but gets {given}"
            )
        expected = 1 if label == "cond" else results
        if len(body.outputs) != expected and (body.outputs or node.results != (None,)):
            raise damaged(
                f"a subgraph of {node.op} returns {len(body.outputs)} values, not {expected}"
            )
    return control


def flat_results(node: Node) -> tuple[Operand, ...]:
    """A higher-order node's results, which older files wrap in a list."""
    return tuple(
        item for result in node.results for item in (result if type(result) is tuple else [result])
    )


def _match(node: Node) -> Control | None:
    """Sort a higher-order node's arguments by their part, or give None if they don't fit."""
    target = node.target
    match [argument.value for argument in node.arguments if argument.name != _MUTATION_NOTE]:
        case [bool(flag), Subgraph(_, body), *rest] if target == GRAD_BLOCK:
            return Control("block", {"body": body}, (flag,), tuple(rest))
        case [str(device), dtype, on, cache, Subgraph(_, body), *rest] if target == AUTOCAST_BLOCK:
            return Control("block", {"body": body}, (device, dtype, on, cache), tuple(rest))
        case [Subgraph(_, body), _, *rest] if target == INVOKE:
            return Control("block", {"body": body}, (), tuple(rest))
        case [Subgraph(_, body), tuple(shared), *_] if target == HINTS:
            return Control("block", {"body": body}, (), shared)
        case [test, Subgraph(_, true), Subgraph(_, false), tuple(shared)] if target == COND:
            return Control("branch", {"true": true, "false": false}, (test,), shared)
        case [Subgraph(_, test), Subgraph(_, body), tuple(carried), tuple(shared)]:
            if target == WHILE:
                return Control("loop", {"cond": test, "body": body}, (), shared, carried)
        case [Subgraph(_, body), tuple(sliced), tuple(shared)] if target == MAP:
            return Control("loop", {"body": body}, (), shared, (), sliced)
        case [Subgraph(_, body), tuple(items), tuple(shared)] if target == ASSOCIATIVE_SCAN:
            return Control("loop", {"body": body}, (), shared, items, items)  # It joins two.
        case [Subgraph(_, body), tuple(carried), tuple(sliced), tuple(shared)] if target == SCAN:
            return Control("loop", {"body": body}, (), shared, carried, sliced)
    return None
