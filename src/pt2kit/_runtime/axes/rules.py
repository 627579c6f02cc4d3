"""What each common operator does with an axis of one of its operands.

A rule says which axis of a result it becomes, and whether the slices along it stay apart. An
operator with no rule is tried out instead, in `trial`.
"""

import math
from collections.abc import Callable, Sequence
from enum import Enum
from typing import TypeAlias

from msgspec import Struct

from pt2kit._ir.graph.nodes import Node, source_line
from pt2kit._runtime.axes.source_lines import INDEX, Basis, LineReader, Term

Shape = tuple[int, ...]


class Position(Struct, frozen=True):
    """The tensor's `axis` is `outer * followed * inner`, merged in that order.

    The batch of a `[batch * heads, tokens]` tensor is `Position(0, inner=heads)`.
    """

    axis: int
    outer: int = 1
    inner: int = 1

    @property
    def is_whole(self) -> bool:
        return self.outer == self.inner == 1

    def on(self, axis: int) -> "Position":
        return Position(axis, self.outer, self.inner)

    def span(self, shape: Sequence[int]) -> int:
        """The followed axis's own size."""
        return shape[self.axis] // (self.outer * self.inner)


def after_reshape(position: Position, old: Shape, new: Shape, free: int | None) -> list[Position]:
    """Where the axis can lie after a reshape. `free` is the new axis that was given as -1.

    A reshape keeps the order of the elements, so the axis goes where as many lie before it as did.
    That is one place, or none if the axis was split. Only an axis of size 1 can have several.
    """
    span = position.span(old)
    before = math.prod(old[: position.axis]) * position.outer
    if not before or not span or 0 in new:
        return []
    found = []
    for axis, size in enumerate(new):
        outer, remainder = divmod(before, math.prod(new[:axis]))
        if outer and not remainder and size % (outer * span) == 0:
            found.append(Position(axis, outer, size // (outer * span)))
    whole = [place for place in found if place.is_whole]
    if len(whole) > 1:
        twins = [a for a, size in enumerate(old) if size == 1 and math.prod(old[:a]) == before]
        if len(twins) == len(whole) and position.axis in twins:
            return [whole[twins.index(position.axis)]]
    # A size of 1 just where the axis was is that axis, and not a new one beside a merger.
    found = whole or found
    return [place for place in found if place.axis == free] or found


class Effect(Enum):
    APART = "each slice of the result depends on that slice alone, in the same way for all"
    UNSURE = "the graph doesn't tell"
    MIXED = "a slice depends on others, or on its place among them"


class Use(Struct, frozen=True):
    """One tensor operand: the argument that holds it, and its place there if that is a list."""

    argument: str
    place: int
    value: str
    shape: Shape


class Question(Struct, frozen=True):
    """What becomes of `axis` of one operand, in the node's `result`th result, of `shape`?"""

    node: Node
    uses: Sequence[Use]
    use: Use
    axis: int
    result: int
    shape: Shape

    @property
    def rank(self) -> int:
        return len(self.use.shape)

    @property
    def from_end(self) -> int:
        """The axis as a negative index."""
        return self.axis - self.rank

    @property
    def is_first(self) -> bool:
        return self.use.argument == self.node.arguments[0].name

    def dims(self, default: int | None = None) -> list[int]:
        """The axes that the node's `dim` or `dims` names. Naming none means all."""
        given = self.node.argument("dim", self.node.argument("dims", default))
        dims = [given] if isinstance(given, int) else list(given or range(self.rank))
        return [dim % self.rank for dim in dims]

    def rank_of(self, argument: str) -> int:
        return next(len(use.shape) for use in self.uses if use.argument == argument)


Answer: TypeAlias = tuple[int | None, Effect]
Rule: TypeAlias = Callable[[Question], Answer]
_CONSUMED: Answer = (None, Effect.MIXED)
_RULES: dict[str, Rule] = {}
OPEN_END = 2**31 - 1  # A slice's open end is stored as a huge number.

RESHAPES = frozenset("view _unsafe_view reshape view_as reshape_as flatten unflatten ravel".split())
# These make a tensor whose slices are all alike, or all drawn alike.
FILLS = frozenset(
    """zeros ones empty full empty_strided empty_permuted _empty_dim_order scalar_tensor rand randn
    randint""".split()
)


def bare_name(node: Node) -> str:
    """The operator's name, without what makes it an in-place or a copying variant."""
    name = node.op
    if name.endswith("__"):
        return "__" + name[3:] if name.startswith("__i") and name != "__invert__" else name
    name = name.removesuffix("_")
    return name if name in _RULES else name.removesuffix("_copy")


def is_fill(name: str) -> bool:
    return name in FILLS or name.startswith("new_") or name.endswith("_like")


def reads_only_metadata(name: str, argument: str) -> bool:
    """Whether the operator looks at this operand's shape or dtype, and not at its values."""
    if name in ("expand_as", "view_as", "reshape_as", "type_as", "to"):
        return argument == "other"
    return is_fill(name) or name == "_assert_tensor_metadata"


def rule_for(node: Node, is_pointwise: bool) -> Rule | None:
    name = bare_name(node)
    if name in ("max", "min") and node.argument("other") is not None:
        return _broadcast
    if name.startswith(("upsample_", "_upsample_")) or name.endswith(_POOLS):
        return _spatial
    if "scaled_dot_product" in name and "backward" not in name:
        return _attention
    return _RULES.get(name, _broadcast if is_pointwise else None)


def _rule(names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


def _kept(axis: int, *, mixed: bool = False) -> Answer:
    return axis, Effect.MIXED if mixed else Effect.APART


@_rule("""
    to _to_copy type_as clone contiguous detach alias copy fill zero lift_fresh lift_fresh_copy
    _to_dim_order_copy _clone_dim_order expand expand_as broadcast_to repeat where masked_fill
    dropout native_dropout feature_dropout alpha_dropout feature_alpha_dropout bernoulli
    add sub rsub mul div floor_divide pow clamp clamp_min clamp_max __and__ __or__ __xor__
    relu relu6 gelu silu mish elu selu celu leaky_relu hardtanh hardswish hardsigmoid softplus
    threshold log_sigmoid sigmoid tanh quantize_per_tensor dequantize_per_tensor dequantize
    fake_quantize_per_tensor_affine _make_dual _unpack_dual _unwrap_for_grad
""")
def _broadcast(q: Question) -> Answer:
    return _kept(len(q.shape) + q.from_end)


@_rule("softmax _softmax _safe_softmax log_softmax _log_softmax cumsum cumprod flip roll")
@_rule("narrow slice_scatter scatter scatter_add scatter_reduce")
def _along(q: Question) -> Answer:
    return _kept(q.axis, mixed=q.axis in q.dims())


@_rule("sort argsort topk glu")
def _along_last(q: Question) -> Answer:
    return _kept(q.axis, mixed=q.axis in q.dims(-1))


@_rule("cat concat concatenate split split_with_sizes chunk unsafe_split unsafe_chunk tensor_split")
def _along_first(q: Question) -> Answer:
    return _kept(q.axis, mixed=q.axis in q.dims(0))


@_rule("slice")
def _slice(q: Question) -> Answer:
    """`x[:2]` mixes the slices even where there are only two. `x[:len(x)]` is told by its line."""
    node = q.node
    end = node.argument("end")
    is_cut = type(end) is int and end < OPEN_END
    if is_cut and end == q.use.shape[q.axis]:
        source = source_line(node)
        line = LineReader({q.axis: end, q.from_end: end}).read(source.code if source else "")
        is_cut = set(line.operands.get(INDEX, ())) != {Term(Basis.SIZE, end)}
    skips = bool(node.argument("start")) or node.argument("step", 1) != 1
    return _kept(q.axis, mixed=q.axis in q.dims(0) and (is_cut or skips))


@_rule("gather")
def _gather(q: Question) -> Answer:
    return _CONSUMED if q.is_first and q.axis in q.dims() else _kept(q.axis)


@_rule("index_select")
def _index_select(q: Question) -> Answer:
    if q.is_first:
        return _kept(q.axis, mixed=q.axis in q.dims())
    return _kept(q.node.argument("dim") % len(q.shape))


@_rule("""
    sum nansum mean nanmean prod amax amin max min argmax argmin any all var std var_mean std_mean
    logsumexp norm linalg_vector_norm count_nonzero median select item _local_scalar_dense
""")
def _reduction(q: Question) -> Answer:
    return _without(q, q.dims())


@_rule("unbind")
def _unbind(q: Question) -> Answer:
    return _without(q, q.dims(0))


@_rule("squeeze")
def _squeeze(q: Question) -> Answer:
    gone = [dim for dim in q.dims() if q.use.shape[dim] == 1]
    return (None, Effect.UNSURE) if q.axis in gone else _without(q, gone)


def _without(q: Question, dims: list[int]) -> Answer:
    if q.axis in dims:
        return _CONSUMED
    if len(q.shape) == q.rank:
        return _kept(q.axis)
    return _kept(q.axis - sum(dim < q.axis for dim in dims))


@_rule("unsqueeze stack")
def _new_axis(q: Question) -> Answer:
    return _kept(q.axis + (q.node.argument("dim", 0) % len(q.shape) <= q.axis))


@_rule("select_scatter")
def _select_scatter(q: Question) -> Answer:
    return _along(q) if q.is_first else _new_axis(q)


@_rule("permute")
def _permute(q: Question) -> Answer:
    return _kept(q.dims().index(q.axis))


@_rule("transpose swapaxes swapdims mT mH adjoint")
def _transpose(q: Question) -> Answer:
    first, second = (dim % q.rank for dim in q.node.operands[1:3] or (-2, -1))
    return _kept({first: second, second: first}.get(q.axis, q.axis))


@_rule("t numpy_T")
def _reverse(q: Question) -> Answer:
    return _kept(q.rank - 1 - q.axis)


@_rule("matmul mm bmm mv dot addmm baddbmm")
def _product(q: Question) -> Answer:
    left, right = q.uses[-2:]
    if q.use not in (left, right):
        return _broadcast(q)
    is_left = q.use == left
    if q.rank == 1 or q.from_end == (-1 if is_left else -2):
        return _CONSUMED
    other = right if is_left else left
    if len(other.shape) > 1:
        return _broadcast(q)
    return _kept(min(q.axis, len(q.shape) - 1))


@_rule("linear")
def _linear(q: Question) -> Answer:
    if q.use.argument == "bias":
        return _broadcast(q)
    if q.from_end == -1:
        return _CONSUMED
    return _kept(q.axis if q.is_first else len(q.shape) - 1)


@_rule("einsum")
def _einsum(q: Question) -> Answer:
    operands, arrow, result = q.node.argument("equation").replace(" ", "").partition("->")
    if not arrow:
        once = sorted(letter for letter in operands if operands.count(letter) == 1)
        result = "..." + "".join(filter(str.isalpha, once))

    def subscripts(text: str, rank: int) -> list[str | int]:
        head, _, tail = text.partition("...")
        return [*head, *range(len(head) + len(tail) - rank, 0), *tail]

    own = subscripts(operands.split(",")[q.use.place], q.rank)
    kept = subscripts(result, len(q.shape))
    if own[q.axis] not in kept:
        return _CONSUMED
    return _kept(kept.index(own[q.axis]), mixed=own.count(own[q.axis]) > 1)


@_rule("embedding")
def _embedding(q: Question) -> Answer:
    return _CONSUMED if q.is_first else _kept(q.axis)


@_rule("layer_norm native_layer_norm rms_norm _fused_rms_norm")
def _layer_norm(q: Question) -> Answer:
    if not q.is_first:
        return _broadcast(q)
    return _kept(q.axis, mixed=-q.from_end <= len(q.node.argument("normalized_shape")))


@_rule("batch_norm native_batch_norm cudnn_batch_norm _batch_norm_with_update")
@_rule("_native_batch_norm_legit _native_batch_norm_legit_functional")
@_rule("_native_batch_norm_legit_no_training _batch_norm_no_update")
def _batch_norm(q: Question) -> Answer:
    if q.result or not q.is_first:
        return _CONSUMED
    uses_batch = q.node.argument("training", "with_update" in q.node.op)
    return _kept(q.axis, mixed=bool(uses_batch) or q.axis == 1)


@_rule("group_norm native_group_norm instance_norm")
def _norm_of_each_row(q: Question) -> Answer:
    return _kept(q.axis, mixed=q.axis > 0) if q.is_first else _CONSUMED


@_rule("conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d")
@_rule("convolution _convolution")
def _convolution(q: Question) -> Answer:
    channels = q.rank - q.rank_of("weight") + 1
    if not q.is_first or q.axis == channels:
        return _CONSUMED
    return _kept(q.axis, mixed=q.axis > channels)


_POOLS = tuple(f"pool{n}d{suffix}" for n in "123" for suffix in ("", "_with_indices"))


def _spatial(q: Question) -> Answer:
    """The digit in the name says how many of the last axes are spatial."""
    count = next(int(char) for char in q.node.op if char.isdigit())
    return _kept(q.axis, mixed=-q.from_end <= count)


@_rule("pad constant_pad_nd reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d")
def _pad(q: Question) -> Answer:
    amounts = q.node.operands[1][-2 * q.from_end - 2 :][:2]
    return _kept(q.axis, mixed=any(amounts))


@_rule("tril triu")
def _triangle(q: Question) -> Answer:
    return _kept(q.axis, mixed=q.from_end >= -2)


def _attention(q: Question) -> Answer:
    if q.result:
        return _CONSUMED
    is_key_or_value = q.use.argument in ("key", "value")
    if q.from_end == -1 or (is_key_or_value and q.from_end == -2):
        return _CONSUMED
    is_ordered = q.from_end == -2 and bool(q.node.argument("is_causal"))
    return _kept(len(q.shape) + q.from_end, mixed=is_ordered)


@_rule("lstm gru rnn_tanh rnn_relu")
def _recurrent(q: Question) -> Answer:
    """The sequence has its batch on axis 0 or 1. The states always have it on axis 1."""
    if q.use.argument not in ("input", "hx") or q.axis == 2:
        return _CONSUMED
    batch = 0 if q.node.argument("batch_first") else 1
    if q.axis == (batch if q.is_first else 1):
        return _kept(1 if q.result else batch)
    return _kept(q.axis, mixed=True) if q.is_first and not q.result else _CONSUMED


@_rule("lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell")
def _cell(q: Question) -> Answer:
    is_batch = q.use.argument in ("input", "hx") and q.from_end == -2
    return _kept(0) if is_batch else _CONSUMED


def index_block(uses: Sequence[Use]) -> tuple[int, int, list[int]]:
    """For `x[indices]`: where the indices' axes start, how many there are, and x's others."""
    indices = [use for use in uses if use.argument == "indices"]
    places = [use.place for use in indices]
    are_adjacent = places == list(range(places[0], places[-1] + 1))
    rest = [axis for axis in range(len(uses[0].shape)) if axis not in places]
    return places[0] if are_adjacent else 0, max(len(use.shape) for use in indices), rest


@_rule("index _unsafe_index")
def _index(q: Question) -> Answer:
    start, rank, rest = index_block(q.uses)
    if len(q.shape) != rank + len(rest):
        return _CONSUMED  # An index is a mask.
    if not q.is_first:
        return _kept(start + rank + q.from_end)
    if q.axis not in rest:
        return _CONSUMED
    order = rest.index(q.axis)
    return _kept(order if order < start else order + rank)
