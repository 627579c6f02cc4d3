"""Which operators a file may call.

An operator is *refused* if it does more than compute tensors, whoever registered it. It is
*vouched for* if it is one of torch's own or has been reviewed. Any other runs only if the user
brought it, which `_torch.provenance` knows.
"""

import re

from pt2kit._ir.graph import control
from pt2kit._ir.graph.nodes import without_dialect

SCALAR_FUNCTIONS = frozenset(
    [f"_operator.{name}" for name in "add sub mul truediv floordiv mod pow neg pos abs".split()]
    + [f"_operator.{name}" for name in "eq ne lt le gt ge and_ or_ not_ lshift rshift".split()]
    + [f"torch.sym_{name}" for name in "int float not ite min max sum".split()]
    + ["math.trunc", "math.floor", "math.ceil", "torch._sym_sqrt", "builtins.round"]
)
# What `vmap` and `jvp` leave in a graph. They come in pairs that open and close a level.
TRANSFORM_FUNCTIONS = frozenset(
    f"torch._functorch.predispatch.{name}"
    for name in """
    lazy_load_decompositions _vmap_increment_nesting _vmap_decrement_nesting _add_batch_dim
    _remove_batch_dim _jvp_increment_nesting _jvp_decrement_nesting _enter_dual_level
    _exit_dual_level _make_dual _unpack_dual _unwrap_for_grad""".split()
)
# Higher-order operators that take another operator as an argument.
WRAPPERS = frozenset(
    f"higher_order.{name}"
    for name in ("with_effects", "auto_functionalized", "auto_functionalized_v2", "out_dtype")
)
TORCHBIND = "higher_order.call_torchbind"
_SUPPORTED_HIGHER_ORDER = WRAPPERS | control.TARGETS | {TORCHBIND}
_OPERATOR = re.compile(r"([A-Za-z_]\w*)\.([A-Za-z_]\w*)\.([A-Za-z_]\w*)", re.ASCII)

# In the two tables, a bare namespace stands for all of its operators.
_REFUSED = {
    "reads or writes files": """
        aten.from_file aten.save debugprims image.read_file image.write_file
        torchtext.generate_sp_model torchtext.load_sp_model""",
    # FFmpeg and SoX take URLs too, and some of these take a raw pointer for an open file.
    "opens files or network streams, or works on one that is open": """
        video_reader torchcodec_ns torchaudio_sox torio torchaudio.compat_info
        torchaudio.compat_load""",
    "writes to the console": "aten._print aten.warn higher_order.print",
    "changes the state of the process": """
        aten.manual_seed aten.seed aten.set_grad_enabled aten._backward aten.backward
        aten._cufft_set_plan_cache_max_size aten._cufft_clear_plan_cache aten.record_stream
        cuda streams mempool profiler rngprims debug_mode_ops""",
    "talks to other processes": """
        c10d _c10d_functional _c10d_functional_autograd c10d_functional symm_mem _dtensor fsdp
        cplib""",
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
# torchaudio names its many readers and writers after the library that does the work.
_AUDIO_FILES = ("torchaudio.sox_", "torchaudio.ffmpeg_")

_CORE_NAMESPACES = ("aten", "prims", "export")
_VOUCHED_FOR = frozenset(
    """
    aten prims export quantized _quantized quantized_decomposed quantization sparse onednn mkldnn
    mkldnn_prepacked mkl onnx flex_lib

    torchvision.nms torchvision.qnms torchvision.roi_align torchvision.qroi_align
    torchvision.roi_pool torchvision.ps_roi_align torchvision.ps_roi_pool torchvision.deform_conv2d
    torchvision.box_iou_rotated torchvision._roi_align_backward torchvision._roi_pool_backward
    torchvision._ps_roi_align_backward torchvision._ps_roi_pool_backward
    torchvision._deform_conv2d_backward

    torchao.choose_qparams_affine torchao.quantize_affine torchao.dequantize_affine
    torchao.choose_scale_float8 torchao.quantize_affine_float8_non_decomposed
    torchao.dequantize_affine_float8_non_decomposed torchao.int_matmul torchao.int_scaled_matmul

    dim_order_ops._to_dim_order_copy dim_order_ops._clone_dim_order dim_order_ops._empty_dim_order
    """.split()
)


def split_operator(target: str) -> tuple[str, str, str] | None:
    """The namespace, name and overload, if the target has the form of a registered operator."""
    match = _OPERATOR.fullmatch(without_dialect(target))
    return (match[1], match[2], match[3]) if match and match[1] != "torch" else None


def danger(target: str) -> str | None:
    """Why the target must never be called, or None."""
    if target in SCALAR_FUNCTIONS or target in TRANSFORM_FUNCTIONS:
        return None
    name = without_dialect(target)
    parts = name.split(".")
    if reason := _REASONS.get(parts[0]) or _REASONS.get(".".join(parts[:2])):
        return reason
    if name.startswith(_AUDIO_FILES):
        return _REASONS["torchaudio_sox"]
    if parts[0] == "higher_order" and len(parts) == 2:
        return None
    return None if split_operator(target) else "is a Python function, not a tensor operator"


def is_vouched_for(target: str) -> bool:
    """Whether the target is known to do nothing but compute tensors."""
    if danger(target) or is_unsupported(target):
        return False
    parts = split_operator(target)
    return parts is None or parts[0] in _VOUCHED_FOR or ".".join(parts[:2]) in _VOUCHED_FOR


def is_unsupported(target: str) -> bool:
    """A higher-order operator that the executor doesn't implement."""
    return target.startswith("higher_order.") and target not in _SUPPORTED_HIGHER_ORDER


def is_custom(target: str) -> bool:
    """Whether it is an operator from outside the sets that every torch program uses."""
    parts = split_operator(target)
    return parts is not None and parts[0] not in _CORE_NAMESPACES
