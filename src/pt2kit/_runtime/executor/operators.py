"""A program's targets to the callables that may run for them."""

import math
import operator
from collections.abc import Callable

import torch

from pt2kit._errors import RunError, UnsafeError, listing
from pt2kit._ir.graph import control, policy
from pt2kit._ir.graph.aliasing import (
    SPLITS,
    may_write_undeclared,
    operator_targets,
    written_operands,
)
from pt2kit._ir.graph.flow import Step
from pt2kit._ir.graph.nodes import Node, Operand
from pt2kit._ir.program import Program
from pt2kit._runtime.tensors import copy_with_strides
from pt2kit._runtime.weights import INNER_TENSOR, inner_tensor
from pt2kit._torch.dispatcher import Kernel, call_method, find_kernel, transform_function
from pt2kit._torch.provenance import user_brought

_MODULES = {"_operator": operator, "math": math, "torch": torch}


def kernels(program: Program) -> dict[str, Kernel]:
    """Every target's kernel. Raises for the refused and the missing, all of them at once."""
    return program.memo("kernels", lambda: _resolve(program))


def _resolve(program: Program) -> dict[str, Kernel]:
    """A kernel for each operator, or an error that lists all which are refused or missing."""
    targets = {step.node.target: None for step in program.flow.steps}
    for step in program.flow.steps if targets.keys() & policy.WRAPPERS else ():
        targets.update(dict.fromkeys(operator_targets(step.node)))
    refused = [f"{target!r} {reason}" for target in targets if (reason := policy.danger(target))]
    if refused:
        raise UnsafeError(
            f"refused to run the program: {'; '.join(refused[:5])}",
            "pt2kit calls tensor operators only. `pt2 audit` lists what the file would do.",
        )
    if unsupported := list(filter(policy.is_unsupported, targets)):
        raise RunError(
            f"pt2kit can't run the higher-order operator {listing(unsupported)}",
            "The file can still be inspected. Run it with stock torch.",
        )
    found = {
        target: _kernel(target) for target in targets.keys() - control.TARGETS - policy.WRAPPERS
    }
    if missing := sorted(target for target, kernel in found.items() if kernel is None):
        only_torch = all(target.startswith(("aten.", "torch.")) for target in missing)
        raise RunError(
            f"the program needs operators that aren't registered: {listing(missing, len(missing))}",
            f"Torch {torch.__version__} doesn't have them. Try the release that wrote the file."
            if only_torch
            else "Import the module that defines them first, or pass --import MODULE.",
        )
    if uninvited := sorted(filter(_is_uninvited, found)):
        raise UnsafeError(
            f"refused to run the program: pt2kit can't vouch for {listing(uninvited)}",
            "A library that pt2kit imported defines this, but you didn't ask for it. If you trust "
            "it with this file, pass --import MODULE, or in Python import that module first.",
        )
    return {target: kernel for target, kernel in found.items() if kernel}


def _is_uninvited(target: str) -> bool:
    parts = policy.split_operator(target)
    return parts is not None and not policy.is_vouched_for(target) and not user_brought(*parts)


def _kernel(target: str) -> Kernel | None:
    module, _, name = target.rpartition(".")
    if target in policy.SCALAR_FUNCTIONS:
        return Kernel(round if module == "builtins" else getattr(_MODULES[module], name))
    if target in policy.TRANSFORM_FUNCTIONS:
        function = transform_function(name)
        return Kernel(function) if function else None
    if target in (INNER_TENSOR, policy.TORCHBIND):
        return Kernel(inner_tensor if target == INNER_TENSOR else call_method)
    parts = policy.split_operator(target)
    kernel = find_kernel(*parts) if parts else None
    if kernel is None and module.startswith("torchao."):
        from pt2kit._runtime.executor.torchao_kernels import KERNELS

        return KERNELS.get(target)
    return kernel


def is_straight(program: Program) -> bool:
    """Whether it calls only torch's own operators, with no branch or loop."""
    for step in program.flow.steps:
        target = step.node.target
        is_block = step.control is not None and step.control.kind == "block"
        if not (is_block or target.startswith("aten.") or target in policy.SCALAR_FUNCTIONS):
            return False
    return True


def bind(node: Node, kernel: Kernel | None) -> tuple[list[Operand], dict[str, Operand]]:
    """A node's positional and keyword operands. By position is faster, where it is allowed."""
    parameters = kernel.parameters if kernel else ()
    is_function = node.target in policy.SCALAR_FUNCTIONS or node.target == INNER_TENSOR
    args: list[Operand] = []
    kwargs: dict[str, Operand] = {}
    for argument in node.arguments:
        place = len(args)
        is_next = place < len(parameters) and parameters[place] == argument.name
        if is_next or is_function or (argument.positional and not kwargs):
            args.append(argument.value)
        else:
            kwargs[argument.name] = argument.value
    return args, kwargs


def writes(program: Program) -> dict[int, tuple[str, ...]]:
    """The values that each step writes to, by its schema and by what schemas leave out."""

    def find() -> dict[int, tuple[str, ...]]:
        table = kernels(program)
        writers = {t for t, kernel in table.items() if kernel.written}
        writers.update(filter(may_write_undeclared, (*table, *policy.WRAPPERS)))
        found = {}
        for step in program.flow.steps:
            if step.node.target in writers:
                names = step.scope.resolve(_written(step.node, table.get(step.node.target)))
                found.update({step.index: tuple(dict.fromkeys(names))} if names else {})
        return found

    return program.memo("writes", find)


def random_sources(program: Program) -> dict[str, Step]:
    """For each value that depends on a random draw, the first step that draws for it."""

    def find() -> dict[str, Step]:
        table = kernels(program)
        found: dict[str, Step] = {}
        if not any(kernel.is_random for kernel in table.values()):
            return found
        for step in program.flow.steps:
            source = next((found[name] for name in step.reads if name in found), None)
            if source is None and draws_numbers(step.node, table.get(step.node.target)):
                source = step
            if source is not None:
                changed = (*step.defines, *writes(program).get(step.index, ()))
                found.update(dict.fromkeys(changed, source))
        return found

    return program.memo("random sources", find)


def first_used_draw(program: Program) -> Step | None:
    """Older torch keeps a draw that nothing reads, such as LayerDrop's in eval mode."""
    flow = program.flow
    for value, source in random_sources(program).items():
        if flow.users[value] or value in flow.outputs or flow.values[value].step is not source:
            return source
        if source.scope is not flow.root:  # Its graph may return it.
            return source
    return None


def draws_numbers(node: Node, kernel: Kernel | None) -> bool:
    """Dropout, attention and recurrent layers are tagged as random also where they drop nothing."""
    if kernel is None or not kernel.is_random:
        return False
    if "attention" in node.op:
        return bool(node.argument("dropout_p"))
    is_training = node.argument("train", node.argument("training", "rrelu" not in node.op))
    rate = node.argument("p" if "dropout" in node.op else "dropout", 1)
    return is_training is not False and rate != 0


def _written(node: Node, kernel: Kernel | None) -> list[object]:
    if kernel is None:
        return written_operands(node)
    args, kwargs = bind(node, kernel)
    named = dict(zip(kernel.parameters, args, strict=False)) | kwargs
    return [named.get(name) for name in kernel.written] + written_operands(node)


def differentiable(
    node: Node, call: Callable[..., list[torch.Tensor]], is_written: bool
) -> Callable[..., object]:
    if node.target == "aten.copy.default":
        return _copy
    if node.op in SPLITS and is_written:
        return lambda base, *args, **kwargs: _separate_views(base, call(base, *args, **kwargs))
    return call


def _copy(self: torch.Tensor, src: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
    return copy_with_strides(self.detach()).copy_(src)


def _separate_views(base: torch.Tensor, pieces: list[torch.Tensor]) -> list[torch.Tensor]:
    """Autograd forbids writing to one of several views that were made together."""
    return [base.as_strided(p.shape, p.stride(), p.storage_offset()) for p in pieces]
