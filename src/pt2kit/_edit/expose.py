"""Inner tensors as extra outputs."""

import dataclasses
from collections.abc import Sequence
from functools import reduce

from msgspec import structs

from pt2kit._edit.rebuild import Rebuild, map_signatures
from pt2kit._errors import InputError, listing
from pt2kit._ir.calls.ambiguity import notify_of_guesses
from pt2kit._ir.graph.attention import head_count
from pt2kit._ir.graph.nodes import Device, Operand, Ref, TorchEnum
from pt2kit._ir.graph.validate import validate_edit
from pt2kit._ir.program import Binding, Program
from pt2kit._ir.select import selection
from pt2kit._ir.select.selection import Selectors, Target
from pt2kit._ir.sizes.symbolic import Expr, Term, evaluate
from pt2kit._ir.spec import Spec
from pt2kit._ir.tree import LEAF, dict_of, tuple_of
from pt2kit._ir.weights import GRADIENT_ROLES, Role


def expose(program: Program, select: Selectors, *, skip: Selectors = ()) -> Program:
    """`pt2kit.expose`, for a program that is loaded."""
    targets = selection.select(program, select, skip)
    notify_of_guesses("exposing", ((target.address, target.doubt) for target in targets))
    return expose_targets(program, targets)


def expose_targets(program: Program, targets: Sequence[Target]) -> Program:
    """The program with a dict of the targets' tensors as a second result."""
    flow = program.flow
    targets = [target for target in targets if flow.is_tensor(target.value)]
    if hidden := [target.address for target in targets if not selection.runs_once(program, target)]:
        raise InputError(
            f"can't expose {listing(hidden, 3)} from inside a branch or loop",
            "It isn't computed exactly once in every run. Leave it out with skip.",
        )
    if not targets or any(binding.role in GRADIENT_ROLES for binding in program.output_bindings):
        raise InputError(
            "a joint graph can't have more outputs" if targets else "no tensor is selected"
        )
    rebuild = Rebuild(program)
    taken = set(flow.outputs)
    extra = []
    for target in targets:
        extra.append(_output(program, rebuild, target, is_taken=target.value in taken))
        taken.add(target.value)

    return validate_edit(
        dataclasses.replace(
            program,
            graph=rebuild.whole(extra),
            output_bindings=(*program.output_bindings, *[Binding(Role.USER_OUTPUT)] * len(extra)),
            out_tree=tuple_of(program.out_tree, dict_of({t.address: LEAF for t in targets})),
            output_names={},
            modules=map_signatures(program, rebuild.carried),
        )
    )


def _output(program: Program, rebuild: Rebuild, target: Target, is_taken: bool) -> Ref:
    """The value to return for a target, with any node that this takes added to `rebuild`.

    It is cloned if it is an input, is returned already, or is overwritten after the target's time.
    """
    flow = program.flow
    if target.kind == "fused":
        return _probabilities(program, rebuild, target)
    ref, spec, maker = (
        rebuild.ref(target.value),
        flow.spec(target.value),
        flow.values[target.value].step,
    )
    # The new node joins the module that it follows, so that no module seems to return more.
    like = flow.steps[target.time] if target.time >= 0 else None
    if target.kind == "softmax" and (heads := head_count(flow, target.value)):
        shape = (evaluate(Expr("FloorDiv", (spec.shape[0], heads)), {}), heads, *spec.shape[1:])
        arguments = {"self": ref, "dim": 0, "sizes": (-1, heads)}
        return rebuild.add(
            target.time,
            "aten.unflatten.int",
            arguments,
            rebuild.fresh(target.address, _dense(spec, shape)),
            like,
        )
    if (
        maker
        and not is_taken
        and not any(i > target.time for i in program.calls.memory.writers(target.value))
    ):
        return ref
    copy = rebuild.fresh(target.address, structs.replace(spec, storage_offset=0))
    return rebuild.add(target.time, "aten.clone.default", {"self": ref}, copy, like)


def _probabilities(program: Program, rebuild: Rebuild, target: Target) -> Ref:
    """Attention to an identity matrix gives the probabilities themselves."""
    step = program.flow.steps[target.time]
    query, key = (program.flow.spec(name) for name in step.reads[:2])

    def operand(name: str) -> Operand:
        value = step.node.argument(name)
        return rebuild.ref(step.scope.names[value.name]) if isinstance(value, Ref) else value

    def add(name: str, spec: Spec, op: str, **arguments: Operand) -> Ref:
        return rebuild.add(target.time, f"aten.{op}", arguments, rebuild.fresh(name, spec), step)

    sizes = [
        size
        if isinstance(size, int)
        else add(
            "size", Spec(kind="int", value=size), "sym_size.int", self=operand("key"), dim=axis
        )
        for axis, size in enumerate(key.shape[:-1])
    ]
    square = _dense(key, (key.shape[-2],) * 2)
    eye = add(
        "eye",
        square,
        "eye.default",
        n=sizes[-1],
        dtype=TorchEnum("dtype", key.dtype),
        device=Device(key.device),
    )
    spread = structs.replace(
        _dense(key, (*key.shape[:-1], key.shape[-2])),
        stride=(0,) * (len(sizes) - 1) + square.stride,
    )
    arguments = {
        "query": operand("query"),
        "key": operand("key"),
        "value": add("eyes", spread, "expand.default", self=eye, size=(*sizes, sizes[-1])),
        "attn_mask": operand("attn_mask") or operand("attn_bias"),
        "is_causal": bool(operand("is_causal")),
        "scale": operand("scale"),
        "enable_gqa": query.shape[:-2] != key.shape[:-2],
    }
    result = _dense(query, (*query.shape[:-1], key.shape[-2]))
    return add(target.address, result, "scaled_dot_product_attention.default", **arguments)


def _dense(like: Spec, shape: tuple[Term, ...]) -> Spec:
    def times(a: Term, b: Term) -> Term:
        return b if a == 1 else evaluate(Expr("Mul", (a, b)), {})

    one: Term = 1
    stride = tuple(reduce(times, shape[axis + 1 :], one) for axis in range(len(shape)))
    return Spec(shape, like.dtype, stride, 0, like.device)
