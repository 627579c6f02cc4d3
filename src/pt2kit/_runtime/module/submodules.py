"""Stand-ins for the original's submodules: they hold weights and hooks, and run in the program."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cache, lru_cache, partial
from typing import Any

from torch import nn

from pt2kit._errors import RunError
from pt2kit._ir.calls.boundary import foreign_weights
from pt2kit._ir.calls.call_tree import Call, is_torch_leaf
from pt2kit._ir.graph.aliasing import is_in_place
from pt2kit._ir.graph.nodes import Operand, refs
from pt2kit._ir.program import Program
from pt2kit._runtime.module.hooks import pending_forward
from pt2kit._torch import modules as tables
from pt2kit._torch.modules import schema_defaults

# Numbered children that their parent loops over. The file doesn't say which of the two held them.
_LIST = "torch.nn.modules.container.ModuleList"
_LIST_BASES = (nn.ModuleList, nn.Sequential)


class Holder(nn.Module):
    """Its children can be indexed and iterated, as a Sequential's or a ModuleDict's can."""

    def __getitem__(self, key: Any) -> Any:
        children = tables.children_of(self)
        return children[key] if isinstance(key, str) else list(children.values())[key]

    def __iter__(self) -> Iterator[nn.Module]:
        return self.children()

    def __len__(self) -> int:
        return len(tables.children_of(self))

    def __bool__(self) -> bool:
        return True


class _Named(Holder):
    _class_name = ""

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        """Pickle can't find a class that was made at run time, so it is made again by name."""
        return _new_named, (self._class_name,), vars(self)


def new_submodule(program: Program, path: str) -> tuple[nn.Module, dict[str, object]]:
    """The module at a path, still without weights or children, and the settings that it shows.

    One of torch.nn's classes gives an instance of that very class where it can, since some tools
    go by `type`. No constructor is run, as the file doesn't have the arguments.
    """
    calls = program.calls.by_path.get(path)
    class_name = calls[0].class_name if calls else _uncalled_class(program, path)
    own_class = _torch_classes().get(class_name)
    if own_class and _can_be_exact(program, path, own_class):
        module = object.__new__(own_class)
    else:
        module = _new_named(class_name)
    nn.Module.__init__(module)
    settings = settings_of(program, calls[0]) if calls and own_class else {}
    for name in absent_weights(program, calls[0]) if calls and own_class else ():
        tables.tensors_of(module, is_parameter=True)[name] = None
    children = _children(program).get(path, ())
    settings = {name: value for name, value in settings.items() if name not in children}
    vars(module).update(
        settings,
        forward=partial(_forward, path),
        extra_repr=partial(_extra_repr, module, tuple(settings)),
    )
    return module, settings


def fix_mode(module: nn.Module, training: bool) -> None:
    """Put the module in the mode of the graph, and make it refuse the other."""
    vars(module).update(training=training, train=partial(_train, module, training))


@cache
def _torch_classes() -> dict[str, type[nn.Module]]:
    """By the name that a file gives them. That name is only ever looked up here."""
    classes = (value for value in vars(nn).values() if isinstance(value, type))
    return {
        f"{own.__module__}.{own.__qualname__}": own
        for own in classes
        if issubclass(own, nn.Module) and own.__module__.startswith("torch.nn.modules.")
        if own is not nn.Module and not own.__name__.startswith("Lazy")
    }


def _children(program: Program) -> dict[str, set[str]]:
    def find() -> dict[str, set[str]]:
        children: dict[str, set[str]] = {}
        owners = (name.rpartition(".")[0] for name in program.weights)
        for path in {*program.calls.listed, *program.calls.by_path, *owners}:
            while path:
                path, _, name = path.rpartition(".")
                children.setdefault(path, set()).add(name)
        return children

    return program.memo("children", find)


def _uncalled_class(program: Program, path: str) -> str:
    """A file names no class for a module that was never called. Two can be told by their place."""
    children = _children(program).get(path, set())
    if children and children == set(map(str, range(len(children)))):
        return _LIST
    above, _, name = path.rpartition(".")
    parents = {call.class_name for call in program.calls.by_path.get(above, ())}
    is_projection = name == "out_proj" and any(p.endswith(".MultiheadAttention") for p in parents)
    return "torch.nn.modules.linear.Linear" if is_projection else ""


def _can_be_exact(program: Program, path: str, own_class: type[nn.Module]) -> bool:
    """Not if it has children to index, or the class's upkeep needs what the file lacks."""
    if path in _children(program) or issubclass(own_class, nn.RNNBase):
        return False
    has_statistics = f"{path}.running_mean" in program.weights
    return not has_statistics or f"{path}.num_batches_tracked" in program.weights


def _new_named(class_name: str) -> nn.Module:
    return object.__new__(_named_class(class_name))


@lru_cache(maxsize=1024)
def _named_class(class_name: str) -> type[_Named]:
    """So that the printed tree, and tools that go by class or by its name, see the original's."""
    name = class_name.rpartition(".")[2]
    own_class = _torch_classes().get(class_name)
    bases: tuple[type, ...] = (own_class,) if own_class else ()
    if class_name == _LIST:
        bases = _LIST_BASES
    members = {**tables.plain_upkeep(), "_class_name": class_name}
    return type(name if name.isidentifier() else "Module", (_Named, *bases), members)


def _forward(path: str, /, *inputs: object, **named: object) -> object:
    pending_path, forward = pending_forward.get() or (None, None)
    if forward is None or pending_path != path:
        raise RunError(
            f"{path!r} runs only as part of the whole program",
            f"For it alone, use to_module(pt2kit.extract(program, {path!r})).",
        )
    return forward(*inputs, **named)


def _train(module: nn.Module, baked_mode: bool, mode: bool = True) -> nn.Module:
    if mode != baked_mode:
        baked = "training" if baked_mode else "eval"
        raise RunError(
            f"the program was exported in {baked} mode, which is baked into its graph",
            f"Export the model again after calling .{'train' if mode else 'eval'}() on it.",
        )
    return nn.Module.train(module, mode)


def _extra_repr(module: nn.Module, settings: tuple[str, ...]) -> str:
    """As the class prints itself, unless that needs a setting that the file doesn't state."""
    with suppress(AttributeError, KeyError):
        return type(module).extra_repr(module)
    return ", ".join(f"{name}={getattr(module, name)!r}" for name in settings)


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


def settings_of(program: Program, call: Call) -> dict[str, object]:
    """An attribute that the file doesn't state is left out, and not given its default."""
    if not is_torch_leaf(call):
        return {}
    name = call.short_class
    settings = _from_arguments(call)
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


def _from_arguments(call: Call) -> dict[str, Any]:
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


def _from_weights(program: Program, call: Call, groups: int) -> dict[str, object]:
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
