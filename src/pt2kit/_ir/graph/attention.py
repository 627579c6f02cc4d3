"""Where attention happens: in a fused operator, or in a softmax that weights a product."""

from pt2kit._ir.graph.aliasing import PASS_THROUGH, VIEWS
from pt2kit._ir.graph.flow import Flow, Step
from pt2kit._ir.program import Program

_SOFTMAX = ("softmax", "_softmax", "_safe_softmax")
_PRODUCTS = ("matmul", "bmm", "einsum", "mm")
_BETWEEN = PASS_THROUGH | VIEWS | {"clone", "_to_copy", "where", "masked_fill", "native_dropout"}


def is_fused(step: Step) -> bool:
    op = step.node.op
    return "scaled_dot_product" in op and "backward" not in op and len(step.reads) >= 3


def attentions(program: Program) -> dict[int, str]:
    """By step: the fused operator's result, or the value that holds the probabilities."""

    def find() -> dict[int, str]:
        flow = program.flow
        return {
            step.index: step.defines[0] if is_fused(step) else _after_masking(flow, step.defines[0])
            for step in flow.steps
            if step.defines
            and (is_fused(step) or (step.node.op in _SOFTMAX and _feeds_product(flow, step)))
        }

    return program.memo("attentions", find)


def _feeds_product(flow: Flow, softmax: Step) -> bool:
    frontier = list(softmax.defines)
    for _ in range(8):
        users = list({user.index: user for name in frontier for user in flow.users[name]}.values())
        if any(user.node.op in _PRODUCTS for user in users):
            return True
        frontier = [name for user in users if user.node.op in _BETWEEN for name in user.defines]
    return False


def _after_masking(flow: Flow, name: str) -> str:
    """A decomposed fused attention zeroes the rows that are masked whole."""
    for user in flow.users[name]:
        if user.node.op == "where" and user.reads[-1] == name and user.defines:
            return user.defines[0]
    return name


def head_count(flow: Flow, name: str) -> int | None:
    """`MultiheadAttention` folds heads into the batch, and unfolds them only to report them."""
    shape = flow.spec(name).shape
    for user in flow.users[name]:
        if user.node.op == "view" and len(shape) == 3 and user.defines:
            match flow.spec(user.defines[0]).shape:
                case (_, int(heads), rows, columns) if (rows, columns) == shape[1:]:
                    return heads
    return None
