"""Puts ONNX Runtime's fused kernels in the place of a decoder's attention, rotation and norms.

Patterns are matched on torch's graph, where attention is still one node. What they rest on, such as
a mask being causal, is shown by computing it. The judge then checks the file like any other.
"""

import operator
from collections.abc import Callable
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor, fx
from torch.export import ExportedProgram

from pt2kit._judge.backends.sessions.onnx_runtime import PAST_LENGTH
from pt2kit._torch.size_only import SizeOnlyValues, is_same_shape, operator_name, rewriting

_ATTENTION = "GroupQueryAttention"
_SAME_VALUES = set("contiguous clone alias detach to _to_copy view reshape slice expand".split())
_FAR = 2**17  # A sliding window shows only after so many tokens.
_TRIAL_LENGTHS = ((0, 1), (0, 3), (1, 1), (5, 3), (_FAR, 2))  # of the past, and of the new tokens
_HEAD_MULTIPLE = 8


def fuse(exported: ExportedProgram) -> None:
    """Change the program in place, before it is converted."""
    nodes = list(exported.graph.nodes)
    attentions = [n for n in nodes if operator_name(n) == "scaled_dot_product_attention"]
    norms = list(filter(_divide_in_norm, nodes))
    fuser = _Fuser(exported)
    if any(map(fuser.cache_of, attentions)):
        with rewriting(exported):
            for node in attentions:
                fuser.fuse(node)
    elif norms:
        exported.graph_module.recompile()


def _divide_in_norm(product: fx.Node) -> bool:
    """ONNX Runtime fuses an RMS norm as it loads, but only one that divides by the root."""
    match _parts(product, "mul"):
        case (fx.Node(), fx.Node() as root) if len(root.users) == 1:
            mean = _first(_first(root, "rsqrt"), "add")
            if _parts(_first(mean, "mean"), "pow")[1:] == (2,):
                root.target, product.target = torch.ops.aten.sqrt.default, torch.ops.aten.div.Tensor
                return True
    return False


class _Fuser:
    def __init__(self, exported: ExportedProgram) -> None:
        self._graph = exported.graph
        self._inputs = set(exported.graph_signature.user_inputs)
        self._values = SizeOnlyValues(exported)
        self._proven: dict[tuple[fx.Node, object], bool] = {}

    def cache_of(self, attention: fx.Node) -> list[Any]:
        """The joins of the keys and of the values to their past, if the kernel can do all that."""
        query, *pair = attention.args[:3]
        options = dict(
            zip(("attn_mask", "dropout_p", "is_causal"), attention.args[3:], strict=False)
        )
        options |= attention.kwargs
        joins = [_ungrouped(own) for own in pair]
        if (
            options.get("dropout_p")
            or options.get("is_causal")
            or not all(map(self._appends, joins))
        ):
            return []
        keys, values = (join.meta["val"] for join in joins)
        rows, heads, _, width = _value(query).shape
        sizes = (rows, heads, width, keys.shape[1])
        if not all(type(size) is int for size in sizes) or not is_same_shape(
            keys.shape, values.shape
        ):
            return []
        if rows != 1 or width % _HEAD_MULTIPLE or keys.dtype is not torch.float32:
            return []
        past, new = joins[0].args[0]
        if not is_same_shape(_value(query).shape[2:], _value(new).shape[2:]):
            return []
        return joins if self._always(_is_causal, options.get("attn_mask"), past, new) else []

    def _appends(self, join: fx.Node) -> bool:
        match _parts(join, "cat"):
            case ([past, _], 2 | -2) if _value(join).ndim == 4:
                return past.name in self._inputs and not isinstance(_value(past).shape[2], int)
        return False

    def _always(
        self, holds: Callable[[Tensor, int, int], bool], node: object, past: fx.Node, new: fx.Node
    ) -> bool:
        """Whether the node depends on sizes alone, and is as `holds` wants at each trial length."""
        if not isinstance(node, fx.Node):
            return False
        if (node, holds) not in self._proven:
            symbols = [_value(own).shape[2] for own in (past, new)]
            trials = (self._values.at(node, symbols, own) for own in _TRIAL_LENGTHS)
            self._proven[node, holds] = all(own and holds(own[0], *own[1]) for own in trials)
        return self._proven[node, holds]

    def fuse(self, attention: fx.Node) -> None:
        if not (joins := self.cache_of(attention)):
            return
        query: Any = attention.args[0]
        (past_keys, keys), (past_values, values) = (join.args[0] for join in joins)
        order = {node: place for place, node in enumerate(self._graph.nodes)}
        readers = [
            user for join in joins for user in join.users if operator_name(user) != "sym_size"
        ]
        if any(
            order[user] < order[attention] and not _feeds_only(user, attention) for user in readers
        ):
            return  # Something reads the longer cache before the kernel would have made it.
        heads = _value(query).shape[1]
        with self._graph.inserting_before(attention):
            rows = [self._rows(own, past_keys, keys) for own in (query, keys, values)]
            arguments = (*rows, past_keys, past_values, heads, attention.kwargs.get("scale"))
            fused = self._add(attention, _grouped_attention, *arguments)
            result, *present = (self._add(attention, operator.getitem, fused, n) for n in range(3))
            split = self._add(attention, _as_heads, result, heads)
        split.meta["val"] = _value(attention)
        attention.replace_all_uses_with(split)
        for join, longer in zip(joins, present, strict=True):
            for user in [own for own in join.users if order[own] > order[attention]]:
                user.replace_input_with(join, longer)
        for merged in _merged_heads(split):
            merged.replace_all_uses_with(result)

    def _rows(self, node: Any, past: fx.Node, new: fx.Node) -> Any:
        """`[1, heads, tokens, width]` as `[1, tokens, heads * width]`, which it was made from."""
        node = _source(node)
        _, heads, tokens, width = _value(node).shape
        if (parts := _rotation(node)) and all(
            self._always(_repeats, t, past, new) for t in parts[1:]
        ):
            return self._add(node, _rotated, self._rows(parts[0], past, new), *parts[1:], heads)
        if _swaps_heads(node):
            split = _source(node.args[0])
            whole = _first(split, "view") or _first(split, "reshape")
            if whole and is_same_shape(_value(whole).shape, (1, tokens, heads * width)):
                return whole
        return self._add(node, _as_rows, node)

    def _add(self, like: fx.Node, function: Callable[..., Any], *arguments: Any) -> fx.Node:
        """The converter traces the function, so it needn't be an operator."""
        node: fx.Node = self._graph.call_function(function, arguments)
        node.meta = {
            key: like.meta[key] for key in ("nn_module_stack", "stack_trace") if key in like.meta
        }
        return node


def _value(node: Any) -> Any:
    return node.meta["val"]


def _parts(node: Any, name: str) -> tuple[Any, ...]:
    """The node's arguments, if it is that operator."""
    is_it = isinstance(node, fx.Node) and operator_name(node) == name and not node.kwargs
    return tuple(node.args) if is_it else ()


def _first(node: Any, name: str) -> Any:
    return next(iter(_parts(node, name)), None)


def _changes_nothing(node: Any) -> bool:
    if operator_name(node) not in _SAME_VALUES or "val" not in node.args[0].meta:
        return False
    before, after = _value(node.args[0]), _value(node)
    return before.dtype == after.dtype and is_same_shape(before.shape, after.shape)


def _source(node: Any) -> Any:
    while _changes_nothing(node):
        node = node.args[0]
    return node


def _feeds_only(node: fx.Node, last: fx.Node) -> bool:
    is_view = operator_name(node) in {*_SAME_VALUES, "unsqueeze"}
    return is_view and all(user is last or _feeds_only(user, last) for user in node.users)


def _ungrouped(node: Any) -> Any:
    """Keys or values before each was copied for its group of heads, which the kernel needn't do."""
    node = _source(node)
    copies = _first(node, "reshape")
    widened = copies and _first(_source(copies), "expand")
    match widened and _parts(_source(widened), "unsqueeze"):
        case (grouped, 2) if is_same_shape(_value(grouped).shape[2:], _value(node).shape[2:]):
            return _source(grouped)
    return node


def _swaps_heads(node: fx.Node) -> bool:
    return {axis % 4 for axis in _parts(node, "transpose")[1:]} == {1, 2}


def _merged_heads(heads: fx.Node) -> list[fx.Node]:
    """The nodes that turn `[1, heads, tokens, width]` back into `[1, tokens, heads * width]`."""

    def readers(node: fx.Node) -> list[fx.Node]:
        return [
            r for user in node.users for r in (readers(user) if _changes_nothing(user) else [user])
        ]

    _, count, tokens, width = _value(heads).shape
    swaps = filter(_swaps_heads, readers(heads))
    merges = (own for swap in swaps for own in readers(swap) if _parts(own, "reshape"))
    return [own for own in merges if is_same_shape(_value(own).shape, (1, tokens, count * width))]


def _rotation(node: fx.Node) -> tuple[fx.Node, fx.Node, fx.Node] | None:
    """`x`, `cos` and `sin`, if the node is `x * cos + cat(-second half, first half) * sin`."""
    _, _, tokens, width = _value(node).shape
    match [_parts(term, "mul") for term in _parts(node, "add")]:
        case [(x, fx.Node() as cos), (turned, fx.Node() as sin)]:
            pass
        case _:
            return None
    match _parts(turned, "cat"):
        case ([negated, first], 3 | -1):
            halves = _parts(first, "slice"), _parts(_first(negated, "neg"), "slice")
        case _:
            return None
    match halves:
        case ((one, 3 | -1, 0, int(middle)), (other, 3 | -1, int(start), int(end))):
            is_halved = one is other is x and 2 * middle == 2 * start == width <= end
            fits = all(is_same_shape(_value(t).shape, (1, 1, tokens, width)) for t in (cos, sin))
            return (x, cos, sin) if is_halved and fits else None
    return None


def _is_causal(mask: Tensor, past: int, new: int) -> bool:
    causal = torch.arange(past + new) <= torch.arange(past, past + new)[:, None]
    if mask.dtype is torch.bool:
        return bool((mask == causal).all())
    return bool(torch.where(causal, mask == 0, mask <= torch.finfo(mask.dtype).min).all())


def _repeats(table: Tensor, *_: int) -> bool:
    """The kernel takes one angle for each pair, so both halves must have the same ones."""
    return table.dtype is torch.float32 and torch.equal(*table.chunk(2, -1))


def _as_rows(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2)


def _as_heads(x: Tensor, heads: int) -> Any:
    return x.unflatten(2, (heads, -1)).transpose(1, 2)


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, heads: int) -> Any:
    """The tables have a row for each new token, so the positions in them start at 0."""
    tables = [table[0, 0, :, : table.shape[-1] // 2] for table in (cos, sin)]
    return torch.onnx.ops.symbolic(
        "com.microsoft::RotaryEmbedding",
        (x, torch.zeros(1, dtype=torch.int64), *tables),
        {"num_heads": heads},
        dtype=x.dtype,
        shape=x.shape,
        version=1,
    )


def _grouped_attention(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    past_keys: Tensor,
    past_values: Tensor,
    heads: int,
    scale: float | None,
) -> Any:
    rows, groups, past, width = past_keys.shape
    total = torch.full((1,), past + query.shape[1], dtype=torch.int32)
    longer = (rows, groups, past + query.shape[1], width)
    return torch.onnx.ops.symbolic_multi_out(
        f"com.microsoft::{_ATTENTION}",
        (query, keys, values, past_keys, past_values, total - 1, total.squeeze(0)),
        {"num_heads": heads, "kv_num_heads": groups, "scale": float(scale or width**-0.5)},
        dtypes=[query.dtype] * 3,
        shapes=[query.shape, longer, longer],
        version=1,
    )


def allow_cache_in_place(graph: ir.Graph) -> list[tuple[str, str]]:
    """Add an optional input that says how much of the cache is filled, if that is all it takes.

    Without that input, the cache's shape gives its length, and each call returns a longer copy.
    With it, the cache is a buffer with room to spare, which the kernel appends to. Returns each
    cache input's name with that of its output.
    """
    kernels = [node for node in graph if node.op_type == _ATTENTION]
    pairs: list[Any] = [
        (node.inputs[3 + n], node.outputs[1 + n]) for node in kernels for n in (0, 1)
    ]
    if not pairs or any(longer.uses() or not longer.is_graph_output() for _, longer in pairs):
        return []
    lengths = [node for past, _ in pairs for node in past.consumers() if node not in kernels]
    for node in lengths:
        axes = [node.attributes.get_int(name) for name in ("start", "end")]
        if node.op_type != "Shape" or axes != [2, 3]:
            return []
    cache = {past for past, _ in pairs}
    length = str(pairs[0][0].shape[2])
    others = (own for own in graph.inputs if own not in cache)
    if any(own.name == PAST_LENGTH or length in map(str, own.shape or ()) for own in others):
        return []  # Another input is as long as the cache, and its shape may be read in its place.
    given = ir.val(PAST_LENGTH, const_value=ir.tensor([-1], ir.DataType.INT64, PAST_LENGTH))
    graph.inputs.append(given)
    graph.register_initializer(given)
    for node in lengths:
        (size,) = node.outputs
        is_unsaid = ir.node("Less", [given, _zero(graph, node)])
        chosen = ir.node("Where", [is_unsaid.outputs[0], given, given])
        size.replace_all_uses_with(chosen.outputs[0])
        chosen.replace_input_with(1, size)
        graph.insert_after(node, [is_unsaid, chosen])
    return [(past.name, longer.name) for past, longer in pairs]


def _zero(graph: ir.Graph, before: ir.Node) -> ir.Value:
    node = ir.node("Constant", [], {"value_int": 0})
    graph.insert_before(before, node)
    return node.outputs[0]
