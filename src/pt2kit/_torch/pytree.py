"""Torch's registry of containers. A name from a file is looked up here, never imported."""

import json
from collections.abc import Callable
from typing import Any

from torch.utils import _pytree
from torch.utils._pytree import TreeSpec

tree_leaves: Callable[[Any], list[Any]] = _pytree.tree_leaves
tree_map: Callable[..., Any] = _pytree.tree_map


def registered_class(
    name: str, context: object, read_object: Callable[[dict[str, object]], object] | None = None
) -> tuple[type, object] | None:
    """The class with this serialised name and its decoded context, if this process has one."""
    kind = _pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE.get(name)
    if kind is None or kind not in _pytree.SUPPORTED_NODES:
        return None
    decode = _pytree.SUPPORTED_SERIALIZED_TYPES[kind].from_dumpable_context
    try:
        if decode:
            return kind, decode(context)
        return kind, json.loads(str(context), object_hook=read_object)
    except (ValueError, TypeError, KeyError):
        return None


def registered_named_tuple(name: object) -> Any:
    kind = _pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE.get(name) if isinstance(name, str) else None
    return kind if kind and issubclass(kind, tuple) and hasattr(kind, "_fields") else None


def build(container: tuple[type, object], children: list[object]) -> object:
    kind, context = container
    return _pytree.SUPPORTED_NODES[kind].unflatten_fn(children, context)


def take_apart(value: object) -> tuple[list[object], object] | None:
    """A registered container's children and context."""
    definition = _pytree.SUPPORTED_NODES.get(type(value))
    return definition.flatten_fn(value) if definition else None


def keyed_children(value: object) -> list[tuple[object, object]] | None:
    """A container's children, each with its key, field name or position. None for a leaf."""
    definition = _pytree.SUPPORTED_NODES.get(_pytree._get_node_type(value))
    if definition is None:
        return None
    if definition.flatten_with_keys_fn is None:
        return list(enumerate(definition.flatten_fn(value)[0]))
    entries = definition.flatten_with_keys_fn(value)[0]
    return [
        (getattr(entry, "key", getattr(entry, "name", position)), child)
        for position, (entry, child) in enumerate(entries)
    ]


def describe(spec: TreeSpec) -> tuple[str, object, Any, list[TreeSpec]] | None:
    """A TreeSpec's type name, context as stock saves it, live context and children."""
    if spec.is_leaf():
        return None
    children = spec.children() if hasattr(spec, "children") else spec.children_specs
    return *serialised(spec.type, spec.context), spec.context, children


def serialised(kind: type, context: object) -> tuple[str, object]:
    """A container's type name and context as stock saves them. The context is None if it can't."""
    definition = _pytree.SUPPORTED_SERIALIZED_TYPES.get(kind)
    name = definition.serialized_type_name if definition else _pytree.NO_SERIALIZED_TYPE_NAME_FOUND
    if definition is None or name == _pytree.NO_SERIALIZED_TYPE_NAME_FOUND:
        return f"{kind.__module__}.{kind.__qualname__}", None
    try:
        encode = definition.to_dumpable_context
        return name, encode(context) if encode else json.dumps(context, cls=_pytree.EnumEncoder)
    except (TypeError, AttributeError, NotImplementedError):  # The live context still works.
        return name, None


def register_mapping(kind: Any) -> None:
    """Let torch's own tools see inside a mapping class of ours."""
    _pytree.register_pytree_node(
        kind,
        lambda mapping: (list(mapping.values()), list(mapping)),
        lambda values, keys: kind(zip(keys, values, strict=True)),
        flatten_with_keys_fn=lambda m: ([(_pytree.MappingKey(k), m[k]) for k in m], list(m)),
    )
