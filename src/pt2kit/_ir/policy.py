"""Which operators a file may call."""

import re

from pt2kit._ir import control

SCALAR_FUNCTIONS = frozenset(
    [f"_operator.{name}" for name in "add sub mul truediv floordiv mod pow neg pos abs".split()]
    + [f"_operator.{name}" for name in "eq ne lt le gt ge and_ or_ not_ lshift rshift".split()]
    + [f"torch.sym_{name}" for name in "int float not ite min max sum".split()]
    + ["math.trunc", "math.floor", "math.ceil", "torch._sym_sqrt", "builtins.round"]
)
VMAP_FUNCTIONS = frozenset(
    f"torch._functorch.predispatch.{name}"
    for name in (
        "lazy_load_decompositions",
        "_vmap_increment_nesting",
        "_vmap_decrement_nesting",
        "_add_batch_dim",
        "_remove_batch_dim",
    )
)
WRAPPERS = frozenset(
    f"higher_order.{name}"
    for name in ("with_effects", "auto_functionalized", "auto_functionalized_v2")
)
_HIGHER_ORDER = WRAPPERS | control.TARGETS
_OPERATOR = re.compile(r"([A-Za-z_]\w*)\.([A-Za-z_]\w*)\.([A-Za-z_]\w*)", re.ASCII)

_REFUSED = {
    "reads or writes files": "aten.from_file aten.save debugprims",
    "writes to the console": "aten._print aten.warn higher_order.print",
    "changes the state of the process": """
        aten.manual_seed aten.seed aten.set_grad_enabled aten._backward aten.backward
        aten._cufft_set_plan_cache_max_size aten._cufft_clear_plan_cache aten.record_stream
        cuda streams mempool profiler rngprims debug_mode_ops""",
    "talks to other processes": """
        c10d _c10d_functional _c10d_functional_autograd c10d_functional symm_mem _dtensor fsdp""",
    "runs foreign code": """
        prim static_runtime _test _native triton higher_order.triton_kernel_wrapper_functional
        higher_order.triton_kernel_wrapper_mutation higher_order.inline_asm_elementwise
        higher_order.inductor_compiled_code higher_order.aoti_call_delegate
        higher_order.executorch_call_delegate higher_order.flat_apply
        higher_order.invoke_leaf_function""",
    "can reach memory outside a tensor": """
        inductor inductor_prims aten.set_ aten.set aten.set_data aten._reshape_alias
        aten._reshape_alias_copy aten._resize_output_ aten._resize_output
        aten._sparse_coo_tensor_unsafe aten._sparse_csr_tensor_unsafe
        aten._sparse_csc_tensor_unsafe aten._sparse_bsr_tensor_unsafe
        aten._sparse_bsc_tensor_unsafe aten._sparse_compressed_tensor_unsafe""",
}
_REASONS = {name: reason for reason, names in _REFUSED.items() for name in names.split()}
TORCHBIND = "higher_order.call_torchbind"


def split_operator(target: str) -> tuple[str, str, str] | None:
    """The namespace, name and overload, if the target has the form of a registered operator."""
    match = _OPERATOR.fullmatch(target)
    return (match[1], match[2], match[3]) if match and match[1] != "torch" else None


def danger(target: str) -> str | None:
    """Why the target must never be called, or None."""
    if target in SCALAR_FUNCTIONS or target in VMAP_FUNCTIONS:
        return None
    parts = target.split(".")
    if reason := _REASONS.get(parts[0]) or _REASONS.get(".".join(parts[:2])):
        return reason
    if parts[0] == "higher_order" and len(parts) == 2:
        return None
    return None if split_operator(target) else "is a Python function, not a tensor operator"


def is_unsupported(target: str) -> bool:
    """A harmless higher-order operator that the executor doesn't implement."""
    return target.startswith("higher_order.") and target not in _HIGHER_ORDER | {TORCHBIND}


def is_custom(target: str) -> bool:
    """Whether it is an operator from outside torch's own sets."""
    parts = split_operator(target)
    return parts is not None and parts[0] not in ("aten", "prims", "export")
