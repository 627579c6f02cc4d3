"""What torch.export makes of the containers around a model's inputs and outputs."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _pytree

flatten: Callable[..., tuple[list[Any], Any]] = _pytree.tree_flatten
unflatten: Callable[[Any, Any], Any] = _pytree.tree_unflatten


def named_leaves(tree: Any) -> list[tuple[str, Any]]:
    """Each leaf with its path, such as `['masks'][0]`."""
    try:
        return [(_pytree.keystr(path), v) for path, v in _pytree.tree_leaves_with_path(tree)]
    except ValueError:  # A container was registered without keys.
        return [(f"[{index}]", leaf) for index, leaf in enumerate(_pytree.tree_leaves(tree))]


def unsaveable_types(spec: Any) -> list[type]:
    """The container classes in a TreeSpec that `torch.export.save` or `load` can't handle."""
    if spec.is_leaf():
        return []
    children = spec.children() if hasattr(spec, "children") else spec.children_specs
    found = [kind for child in children for kind in unsaveable_types(child)]
    leaf = _pytree.tree_structure(0)
    try:
        alone = _pytree.TreeSpec(spec.type, spec.context, [leaf] * len(children))
        _pytree.treespec_loads(_pytree.treespec_dumps(alone))
    except Exception:  # noqa: BLE001
        is_named_tuple = isinstance(spec.context, type) and issubclass(spec.context, tuple)
        found.append(spec.context if is_named_tuple else spec.type)
    return found


def declared_sizes(model: Any, args: Any, kwargs: Any, shapes: Any) -> list[tuple[Any, Any]]:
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
