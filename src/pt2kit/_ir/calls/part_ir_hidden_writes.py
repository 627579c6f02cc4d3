"""Signs of the writes in place that decomposing has rewritten.

A write becomes a new value. A write to a view also rebuilds the view's base, and whoever reads
the view next makes it afresh. Each node still names the torch function that it came from.
"""

from pt2kit._ir.graph.aliasing import VIEWS
from pt2kit._ir.graph.flow import Step
from pt2kit._ir.program import Program

_SCATTER_OPS = ("slice_scatter", "select_scatter", "diagonal_scatter", "as_strided_scatter")
# These take `inplace=True`, or hand back their input in eval mode, and the file shows neither.
_MAY_KEEP_TENSOR = """
    relu relu6 leaky_relu rrelu elu celu selu silu mish threshold hardtanh hardswish hardsigmoid
    dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout
""".split()


def was_write(program: Program, step: Step) -> bool:
    """Whether the step comes from a function such as `mul_`, `+=` or `x[i] = y`."""
    if not program.calls.is_functional:
        return False
    name = _function(step).rpartition(".")[2]
    if name.endswith("__"):
        return name == "__setitem__" or (name.startswith("__i") and name != "__invert__")
    return name.endswith("_")


def may_have_kept_tensor(program: Program, step: Step) -> bool:
    """Whether, before decomposing, the step may have returned the very tensor that it was given."""
    name = _function(step).rpartition(".")[2]
    return program.calls.is_functional and (name in _MAY_KEEP_TENSOR or was_write(program, step))


def is_rebuilt(program: Program, value: str) -> bool:
    """Whether the value is, or is a view of, what a write left in some tensor's memory."""
    if not program.calls.is_functional:
        return False
    step, view = program.flow.values[value].step, None
    while step and step.node.op in VIEWS and step.reads:
        step, view = program.flow.values[step.reads[0]].step, step
    if step is None:
        return False
    if step.node.op in _SCATTER_OPS or was_write(program, step):
        return True
    # An activation makes no view of its own, so this one gives its result the base's shape.
    is_written_back = view is not None and _function(view) == _function(step)
    return is_written_back and may_have_kept_tensor(program, step)


def _function(step: Step) -> str:
    return step.node.metadata.get("torch_fn", "")
