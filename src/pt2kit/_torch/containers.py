"""What torch.export makes of the containers around a model's inputs and outputs."""

import ast
import inspect
import sys
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch.utils import _pytree
from torch.utils._pytree import TreeSpec

# The arguments of an operator or a module, as torch hands them to a mode or a hook.
Args = tuple[object, ...]
Kwargs = dict[str, object]

flatten: Callable[..., tuple[list[Any], Any]] = _pytree.tree_flatten
unflatten: Callable[[Any, Any], Any] = _pytree.tree_unflatten
_TORCHS_NAMESPACES = ("aten", "prims", "quantized", "profiler", "export", "c10d", "mkldnn")


def named_leaves(tree: object) -> list[tuple[str, object]]:
    """Each leaf with its path, such as `['masks'][0]`."""
    try:
        return [(_pytree.keystr(path), v) for path, v in _pytree.tree_leaves_with_path(tree)]
    except ValueError:  # A container was registered without keys.
        return [(f"[{index}]", leaf) for index, leaf in enumerate(_pytree.tree_leaves(tree))]


def unsaveable_types(spec: TreeSpec) -> list[type]:
    """The container classes in a TreeSpec that can't be saved, or loaded in a new process."""
    return [kind for kind, module in container_imports(spec).items() if module is None]


def container_imports(spec: TreeSpec) -> dict[type, str | None]:
    """For each container class, the module that a new process must import to load it.

    That is '' for one that torch knows by itself, and None if no import would do.
    """
    if spec.is_leaf():
        return {}
    children = spec.children() if hasattr(spec, "children") else spec.children_specs
    found = {k: module for child in children for k, module in container_imports(child).items()}
    is_named_tuple = isinstance(spec.context, type) and issubclass(spec.context, tuple)
    kind = spec.context if is_named_tuple else spec.type
    leaf = _pytree.tree_structure(0)
    try:
        alone = _pytree.TreeSpec(spec.type, spec.context, [leaf] * len(children))
        _pytree.treespec_loads(_pytree.treespec_dumps(alone))
    except Exception:  # noqa: BLE001
        return found | {kind: None}
    return {kind: _registering_module(kind)} | found


@lru_cache(maxsize=256)
def _registering_module(kind: type) -> str | None:
    """The class's own module, if importing that registers it: by a base, a decorator or a call."""
    home = kind.__module__
    if home.partition(".")[0] in ("builtins", "collections", "torch"):
        return ""
    if home == "__main__" or "<locals>" in kind.__qualname__:
        return None
    if any("__init_subclass__" in vars(base) for base in kind.__mro__[1:-1]):
        return home
    try:
        statements = ast.parse(inspect.getsource(sys.modules[home])).body
    except (KeyError, OSError, TypeError):
        return None
    for statement in statements:
        code = ast.unparse(statement)
        if isinstance(statement, ast.ClassDef) and statement.name == kind.__name__:
            names = [ast.unparse(decorator) for decorator in statement.decorator_list]
            if any("register" in name or "pytree" in name for name in names):
                return home
        runs_on_import = not isinstance(statement, ast.ClassDef | ast.FunctionDef)
        if runs_on_import and "register" in code and kind.__name__ in code:
            return None if "__main__" in code else home
    return None


def operator_imports(exported: torch.export.ExportedProgram) -> dict[str, str]:
    """Each operator of a program that torch doesn't have, and the module that defined it, or ''."""
    from torch._library.custom_ops import OPDEFS

    found = {}
    for module in exported.graph_module.modules():
        for node in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ():
            is_operator = isinstance(node.target, torch._ops.OpOverload)
            if is_operator and node.target.namespace not in _TORCHS_NAMESPACES:
                name = node.target._schema.name
                found[name] = OPDEFS[name]._init_fn.__module__ if name in OPDEFS else ""
    return found


def declared_sizes(
    model: torch.nn.Module, args: tuple[object, ...], kwargs: dict[str, object], shapes: Any
) -> list[tuple[Any, Any]]:
    """Each input leaf with its entry in `dynamic_shapes`. Raises as export would if malformed."""
    from torch.export import dynamic_shapes as module

    args, kwargs = _pytree.tree_map_only(int, module._IntWrapper, (args, kwargs))
    arguments = module._combine_args(model, args, kwargs)
    module._check_dynamic_shapes(arguments, shapes)
    pairs: list[tuple[Any, Any]] = []
    module._tree_map_with_path(
        lambda _, leaf, entry: pairs.append((leaf, entry)),
        arguments if isinstance(shapes, dict) else type(shapes)(arguments.values()),
        shapes,
        tree_name="inputs",
    )
    return [(leaf, entry) for leaf, entry in pairs if isinstance(leaf, torch.Tensor)]
