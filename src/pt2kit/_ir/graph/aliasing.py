"""Which values may share memory and which steps write to it, judged by operator names, and so
which steps a value depends on.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from pt2kit._ir.graph import policy
from pt2kit._ir.graph.flow import Flow, Step
from pt2kit._ir.graph.nodes import Node, Operand, Operator, refs
from pt2kit._ir.program import Program


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These hand back the very tensor that they were given, when there is nothing to do.
PASS_THROUGH = _names("""
    to type_as contiguous alias detach resolve_conj resolve_neg lift_fresh positive conj_physical
    dropout feature_dropout alpha_dropout feature_alpha_dropout to_dense pin_memory
""")
SPLITS = _names("""
    split split_with_sizes chunk unbind tensor_split hsplit vsplit dsplit
    unsafe_split unsafe_chunk unsafe_split_with_sizes
""")
_VIEWS_OF_ALL = _names("broadcast_tensors meshgrid atleast_1d atleast_2d atleast_3d einsum")
VIEWS = SPLITS | _names("""
    view view_as _unsafe_view reshape reshape_as flatten unflatten ravel squeeze unsqueeze
    permute transpose t numpy_T mT mH matrix_H adjoint swapaxes swapdims movedim moveaxis
    expand expand_as broadcast_to slice select narrow as_strided diagonal linalg_diagonal unfold
    real imag conj _conj _neg_view view_as_real view_as_complex sum_to_size cartesian_prod
    indices values _indices _values coalesce slice_inverse data
    access_subclass_inner_tensor _add_batch_dim _remove_batch_dim
    _make_dual _unpack_dual _unwrap_for_grad
""")
_MAY_ALIAS = PASS_THROUGH | VIEWS
# Normalisations update their running statistics, though their schemas don't all say so.
_TRAINING_FLAGS = ("training", "use_input_stats")
_STATISTICS = ("running_mean", "running_var")
_OTHER_WRITES = {
    "rrelu_with_noise": ("noise",),
    "fused_moving_avg_obs_fake_quant": ("running_min", "running_max", "scale", "zero_point"),
    "_fused_moving_avg_obs_fq_helper": ("running_min", "running_max", "scale", "zero_point"),
}
_OUT_NAMES = _names("out out0 out1 out2 values indices min max max_values min_indices")


def is_in_place(node: Node) -> bool:
    op = node.op
    if op.endswith("__"):
        return op.startswith("__i") and op != "__invert__"
    return op.endswith("_") and not node.target.startswith("_operator.")


def may_write_undeclared(target: str) -> bool:
    return _takes_objects(target) or "_norm" in target or any(op in target for op in _OTHER_WRITES)


def _takes_objects(target: str) -> bool:
    """No schema says whether an operator or a method changes a custom object."""
    return policy.is_custom(target) or target in (policy.TORCHBIND, "higher_order.with_effects")


def written_operands(node: Node) -> list[Operand]:
    """What a node writes to, as far as its name and arguments show."""
    op = node.op
    written = node.operands[:1] if is_in_place(node) else []
    if "_norm" in op and not op.endswith(("_functional", "_no_training", "_backward", "_update")):
        if all(node.argument(flag, True) for flag in _TRAINING_FLAGS):
            written += [node.argument(name) for name in _STATISTICS]
    elif op == "_batch_norm_with_update":
        written += [node.argument(name) for name in _STATISTICS]
    elif op in _OTHER_WRITES:
        written += [node.argument(name) for name in _OTHER_WRITES[op]]
    if node.target.endswith("out"):
        written += [arg.value for arg in node.arguments if arg.name in _OUT_NAMES]
    if _takes_objects(node.target):
        written += [ref for ref in refs(node.operands) if ref.kind == "object"]
    return written


def operator_targets(node: Node) -> list[str]:
    """The node's own target, and any operator that it takes as an argument."""
    return [
        node.target,
        *(arg.value.target for arg in node.arguments if type(arg.value) is Operator),
    ]


def alias_sources(step: Step) -> tuple[str, ...]:
    """The values whose memory the step's results may share."""
    node = step.node
    if step.control:
        return step.reads[len(refs(step.control.settings)) :]
    op = node.op
    if op in _VIEWS_OF_ALL:
        return step.reads if op != "einsum" or len(step.reads) == 1 else ()
    if op in _MAY_ALIAS or is_in_place(node):
        return step.reads[:1]
    if node.target.endswith("out"):
        return step.scope.resolve(written_operands(node))
    return ()


class Memory:
    """Groups the values that may share memory, and lists the steps that write to each group."""

    def __init__(self, program: Program, writes: dict[int, tuple[str, ...]] | None = None) -> None:
        """`writes` gives the values that each step writes to, if they are known more exactly."""
        flow = program.flow
        self._parents: dict[str, str] = {}
        self.writes = _writes(flow) if writes is None else writes
        first_on_storage: dict[object, str] = {}
        for value, name in program.weight_inputs.items():
            storage = program.weights[name].storage
            self._join(value, first_on_storage.setdefault(storage, value))
        for step in flow.steps:
            self._add(step)
        self._writers: dict[str, list[int]] = defaultdict(list)
        for index, names in self.writes.items():
            for name in names:
                self._writers[self.group(name)].append(index)

    def group(self, name: str) -> str:
        parents = self._parents
        root = name
        while root in parents:
            root = parents[root]
        while name in parents:
            parents[name], name = root, parents[name]
        return root

    def writers(self, name: str) -> list[int]:
        """The steps that may write to the value's memory, in order."""
        return self._writers.get(self.group(name), [])

    def _add(self, step: Step) -> None:
        for source in alias_sources(step):
            for name in step.defines:
                self._join(name, source)
        if step.control and step.control.kind == "loop":
            operands = step.scope.resolve((*step.control.carried, *step.control.sliced))
            for body in step.bodies:
                for name, source in zip(body.resolve(body.graph.inputs), operands, strict=False):
                    self._join(name, source)

    def _join(self, name: str, source: str) -> None:
        name, source = self.group(name), self.group(source)
        if name != source:
            self._parents[name] = source


def _writes(flow: Flow) -> dict[int, tuple[str, ...]]:
    found = ((step.index, step.scope.resolve(written_operands(step.node))) for step in flow.steps)
    return {index: names for index, names in found if names}


def needed_steps(
    flow: Flow,
    memory: Memory,
    wanted: Iterable[tuple[str, int]],
    given: Mapping[str, int] | None = None,
    *,
    scalars: bool = True,
) -> set[int]:
    """`wanted` has each value with the step after which it is read, and `given` those at hand.

    Without `scalars`, the steps that only read sizes or check things are left to the caller.
    """
    given = given or {}
    by_time: dict[int, list[str]] = {}
    for name, time in wanted:
        by_time.setdefault(time, []).append(name)
    values: set[str] = set()
    groups: dict[str, int] = {}  # each with the step up to which its writes are already in it
    needed: set[int] = set()

    def need(names: Iterable[str]) -> None:
        for name in names:
            if name not in given:
                values.add(name)
            group = memory.group(name)
            groups[group] = max(groups.get(group, -1), given.get(name, -1))

    # A branch or loop runs whole, and comes after its own steps, so it is settled first.
    for step in (flow.steps[time] for time in by_time if time >= 0):
        needed.update(
            scope.step.index for scope in (*step.scope.lineage(), *step.bodies) if scope.step
        )
    started = False
    for step in reversed(flow.steps):
        started = started or step.index in by_time or step.index in needed
        need(by_time.get(step.index, ()))
        around = [scope for scope in step.scope.lineage() if scope.step]
        loops = [scope.step.index for scope in around if scope.step and scope.kind != "block"]
        if loops:
            runs = loops[-1] in needed
        else:
            written = memory.writes.get(step.index, ())
            runs = (
                step.index in needed
                or not values.isdisjoint(step.defines)
                or any(groups.get(memory.group(name), step.index) < step.index for name in written)
                or (started and _has_effect(step, scalars))
            ) and (scalars or step.node.op != "sym_size")
        if runs:
            needed.add(step.index)
            needed.update(scope.step.index for scope in around if scope.step)
            need(step.reads)
    return needed


def _has_effect(step: Step, checks: bool) -> bool:
    """Runtime checks guard what follows them, and vmap and jvp change what it means."""
    node = step.node
    is_check = node.op.startswith(("_assert_scalar", "_assert_async", "sym_constrain_range"))
    return (checks and is_check) or node.target in policy.TRANSFORM_FUNCTIONS
