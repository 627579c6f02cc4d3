"""The attributes of torch.nn's layers, such as `kernel_size`, as far as the graph states them."""

from typing import Any

from pt2kit._ir.graph.aliasing import is_in_place
from pt2kit._ir.calls.boundary import foreign_weights
from pt2kit._ir.calls.call_tree import Call
from pt2kit._ir.calls.call_tree import is_torch_leaf
from pt2kit._ir.graph.nodes import Operand
from pt2kit._ir.graph.nodes import refs
from pt2kit._ir.program import Program
from pt2kit._torch.modules import schema_defaults

# By the start of the class's name: a word in its operator's, and the arguments that are attributes.
_ARGUMENTS = {
    "Adaptive": ("adaptive", "output_size"),
    "MaxPool": ("max_pool", "kernel_size stride padding dilation ceil_mode"),
    "AvgPool": ("avg_pool", "kernel_size stride padding ceil_mode count_include_pad"),
    "ConvTranspose": ("conv", "stride padding output_padding dilation groups"),
    "Conv": ("conv", "stride padding dilation groups"),
    "BatchNorm": ("batch_norm", "eps momentum"),
    "LayerNorm": ("layer_norm", "normalized_shape eps"),
    "RMSNorm": ("rms_norm", "normalized_shape eps"),
    "GroupNorm": ("group_norm", "num_groups eps"),
    "Dropout": ("dropout", "p"),
    "Softmax": ("softmax", "dim"),
    "LogSoftmax": ("softmax", "dim"),
    "Softplus": ("softplus", "beta threshold"),
    "LeakyReLU": ("leaky_relu", "negative_slope"),
    "GELU": ("gelu", "approximate"),
    "ELU": ("elu", "alpha"),
    "Hardtanh": ("hardtanh", "min_val max_val"),
    "ReLU6": ("hardtanh", "min_val max_val"),
    "Flatten": ("flatten", "start_dim end_dim"),
    "Embedding": ("embedding", "padding_idx"),
}
_MAY_BE_IN_PLACE = """
    ReLU ReLU6 LeakyReLU RReLU ELU CELU SELU SiLU Mish Threshold Hardtanh Hardswish Hardsigmoid
""".split()
_WITH_BIAS = ("Linear", "Conv", "Bilinear", "LayerNorm", "BatchNorm", "GroupNorm", "InstanceNorm")


def settings_of(program: Program, call: Call) -> dict[str, Any]:
    """An attribute that the file doesn't state is left out, and not given its default."""
    if not is_torch_leaf(call):
        return {}
    name = call.short_class
    settings = _from_arguments(program, call)
    settings |= _from_weights(program, call, settings.get("groups", 1))
    if name.startswith("Conv") and len(call.steps) > 1:
        settings.pop("padding", None)  # Another padding mode pads first, and convolves with none.
        if mode := call.steps[0].node.argument("mode"):
            settings["padding_mode"] = mode
    elif name.startswith("Conv") and "stride" in settings:
        settings.setdefault("output_padding", (0,) * len(settings["stride"]))
        settings["padding_mode"] = "zeros"
    if settings.get("padding_idx") == -1:
        settings["padding_idx"] = None
    if name in _MAY_BE_IN_PLACE or "Dropout" in name:
        settings["inplace"] = any(is_in_place(step.node) for step in call.steps)
    return settings


def absent_weights(program: Program, call: Call) -> list[str]:
    """The parameters that a layer has as None when it was made without them."""
    if not is_torch_leaf(call):
        return []
    names = ["bias"] if call.short_class.startswith(_WITH_BIAS) else []
    if "Norm" in call.short_class and call.short_class != "LocalResponseNorm":
        names.append("weight")
    is_computed = bool(foreign_weights(program, call))  # as by a hook, or tied under another name
    return [n for n in names if f"{call.path}.{n}" not in program.weights and not is_computed]


def _from_arguments(program: Program, call: Call) -> dict[str, Any]:
    word = next((word for word in _ARGUMENTS if call.short_class.startswith(word)), None)
    operator, names = _ARGUMENTS[word] if word else ("", "")
    step = next((step for step in call.steps if operator and operator in step.node.op), None)
    if step is None:
        return {}
    given = schema_defaults(step.node.target) | {a.name: a.value for a in step.node.arguments}
    settings = {name: given[name] for name in names.split() if _is_plain(given.get(name))}
    if settings.get("stride") == ():
        settings["stride"] = settings["kernel_size"]
    axes = int(call.short_class[-2]) if call.short_class.endswith(("1d", "2d", "3d")) else 0
    for name, value in settings.items():
        if axes and type(value) is tuple:
            # Decomposing lifts a 1d layer to 2d, with the new axis first.
            sizes = (value * axes)[-axes:]
            takes_number = "Pool" in call.short_class and call.short_class != "AvgPool1d"
            settings[name] = sizes[0] if takes_number and len(set(sizes)) == 1 else sizes
    return settings


def _from_weights(program: Program, call: Call, groups: int) -> dict[str, Any]:
    """The attributes of a torch.nn layer that the presence and shapes of its weights show."""
    name, weights = call.short_class, program.weights
    weight = weights.get(f"{call.path}.weight")
    statistics = weights.get(f"{call.path}.running_mean")
    shape = weight.spec.shape if weight else ()
    if name.startswith(("BatchNorm", "InstanceNorm", "SyncBatchNorm")):
        settings: dict[str, Any] = {"affine": bool(weight), "track_running_stats": bool(statistics)}
        if sizes := shape or (statistics.spec.shape if statistics else ()):
            settings["num_features"] = sizes[0]
        return settings
    if name in ("LayerNorm", "RMSNorm"):
        return {"elementwise_affine": bool(weight)}
    match name, shape:
        case "Linear", (rows, columns):
            return {"in_features": columns, "out_features": rows}
        case "Embedding" | "EmbeddingBag", (rows, columns):
            return {"num_embeddings": rows, "embedding_dim": columns}
        case "GroupNorm", (channels,):
            return {"num_channels": channels, "affine": True}
        case _, (int(first), int(second), *kernel) if name.startswith("Conv"):
            sides = (first, second * groups) if "Transpose" in name else (second * groups, first)
            return {"in_channels": sides[0], "out_channels": sides[1], "kernel_size": tuple(kernel)}
    return {}


def _is_plain(operand: Operand) -> bool:
    return isinstance(operand, int | float | str | tuple) and not refs([operand])
