"""Traceable forms of the functions that export can't follow, and fake kernels for custom ones."""

import copy
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from fractions import Fraction
from functools import partial
from typing import Any

import numpy as np
import torch

from pt2kit._export.repair import control_flow, recurrent
from pt2kit._runtime.bridge.frames import file_of, is_plumbing
from pt2kit._torch import live_graph, tracing
from pt2kit._torch.containers import Args, Kwargs, flatten, unflatten
from pt2kit._torch.traced_numpy import TracedArray, numpy_on_tensors
from pt2kit._torch.tracing import SYMBOLIC

NUMPY = "NumPy's functions became torch's."
_BY_SIZE = "use_mm_for_euclid_dist_if_necessary"
_BOUNDS = "The numbers in the index stay symbolic."
_SCAN = "The steps of the sequence became a scan."
_PACKING: dict[str, Callable[..., Any]] = {
    "_pack_padded_sequence": recurrent.packed,
    "_pad_packed_sequence": recurrent.padded,
}
TraceableForm = tuple[Callable[..., Any], str]
Sizes = list[Any]
Rule = Callable[[Sizes], Any]


def traceable_form(name: str, args: Args, kwargs: Kwargs) -> TraceableForm | None:
    """What to call in the place of the function of this name, and a sentence that says so."""
    first = args[0] if args else None
    if name == ".data":
        return torch.Tensor.detach, "`.data` became `.detach()`."
    if name == ".data =":
        return _assign, "The assignment to `.data` became a write in place."
    if name == "numpy" and live_graph.is_traced(first):
        return (lambda tensor, **_: TracedArray(tensor)), NUMPY
    if name == "__format__" and live_graph.is_traced(first):
        return (lambda *_: "?"), "The tensor is not formatted while tracing."
    if name == "__deepcopy__" and live_graph.is_traced(first):
        return (lambda tensor, _: tensor.detach().clone()), "The deep copy became `.clone()`."
    is_of_list = name in ("tensor", "as_tensor") and isinstance(first, list | tuple)
    if is_of_list and any(map(live_graph.is_traced, flatten(first)[0])):
        return _stacked, "The list of tensors is joined with torch.stack."
    if is_of_list and any(isinstance(leaf, torch.SymInt) for leaf in flatten(first)[0]):
        return _stacked, "The list of sizes is joined with torch.stack."
    if form := _form_for_symbols(name, args, kwargs):
        return form
    if name == "linspace":
        steps = args[2] if len(args) > 2 else kwargs.get("steps")
        if isinstance(steps, (torch.Tensor, *SYMBOLIC)):
            return _linspace, "linspace became arithmetic on torch.arange."
    return None


def _form_for_symbols(name: str, args: Sequence[Any], kwargs: Kwargs) -> TraceableForm | None:
    """For the operators that would fix or limit a dynamic size or an index."""
    if name in recurrent.CELLS and len(args) == 9:
        if not isinstance(args[3], bool):
            return partial(recurrent.over_packed, recurrent.CELLS[name]), _SCAN
        if isinstance(args[0].shape[1 if args[8] else 0], torch.SymInt):
            return partial(recurrent.recurrent, recurrent.CELLS[name]), _SCAN
    if name in _PACKING:
        return _PACKING[name], "A mask does the packing, for any lengths."
    if name in ("zeros", "ones", "empty") and any(map(is_count, flatten(args)[0])):
        return partial(_sized, getattr(torch, name)), "The size stays symbolic."
    if name == "cdist" and len(args) >= 2 and args[3:] in ((), (_BY_SIZE,)):
        is_dynamic = any(isinstance(each.shape[-2], torch.SymInt) for each in args[:2])
        if is_dynamic and kwargs.get("compute_mode", _BY_SIZE) == _BY_SIZE:
            return _cdist, "cdist chooses its method when the program runs."
    if name == "__getitem__" and _is_window(args[1], is_write=False):
        return _window, _BOUNDS
    if name == "__setitem__" and _is_window(args[1], is_write=True):
        return _write_window, _BOUNDS
    if name == "__getitem__" and not live_graph.is_traced(args[0]):
        index = args[1]
        if live_graph.is_traced(index) and index.dim() == 0 and index.dtype is torch.int64:
            return (lambda table, index: table[index[None]][0]), "The index stays a tensor."
    return None


def is_count(leaf: object) -> bool:
    return live_graph.is_traced(leaf) and leaf.dim() == 0 and not leaf.is_floating_point()


def _sized(make: Callable[..., torch.Tensor], *sizes: object, **options: object) -> torch.Tensor:
    return make([size.item() if is_count(size) else size for size in flatten(sizes)[0]], **options)


def _is_window(index: object, *, is_write: bool) -> bool:
    """Whether an index has only slices and numbers, and one of them that torch can't trace.

    That is a tensor for a bound or, in a write along several axes, a symbolic number.
    """
    parts = index if isinstance(index, tuple) else (index,)
    if not all(part is ... or type(part) in (slice, int, torch.SymInt) for part in parts):
        return False
    slices = [part for part in parts if isinstance(part, slice)]
    if any(part.step is not None for part in slices):
        return False
    if is_write and len(parts) > 1 and any(isinstance(part, torch.SymInt) for part in parts):
        return True
    return any(live_graph.is_traced(end) for part in slices for end in (part.start, part.stop))


def _window(tensor: torch.Tensor, index: object) -> torch.Tensor:
    """`tensor[index]`. Python's own indexing would need the bounds as ints."""
    parts, axis = index if isinstance(index, tuple) else (index,), 0
    for place, part in enumerate(parts):
        if part is ...:
            axis = tensor.dim() - len(parts[place + 1 :])
        elif not isinstance(part, slice):
            tensor = tensor.select(axis, part)
        else:
            ends = (part.start, part.stop)
            start, stop = (end.item() if isinstance(end, torch.Tensor) else end for end in ends)
            tensor = torch.ops.aten.slice.Tensor(tensor, axis, start, stop)
            axis += 1
    return tensor


def _write_window(tensor: torch.Tensor, index: object, value: torch.Tensor | float) -> None:
    """After a write to a view, autograd would make the view again, with sizes that no node has."""
    places = _window(torch.arange(tensor.numel(), device=tensor.device).view(tensor.shape), index)
    if not isinstance(value, torch.Tensor):
        value = tensor.new_full((), value)
    new = tensor.flatten().index_put((places,), value.to(tensor.dtype).expand(places.shape))
    tensor.copy_(new.view(tensor.shape))


def from_the_start(index: object, tensor: torch.Tensor) -> object:
    """The same row, by an index that is known not to be negative. A loop can't hold another."""
    if not isinstance(index, torch.SymInt) or tracing.known_truth(index >= 0):
        return index
    signed = torch.scalar_tensor(index, dtype=torch.int64)  # type: ignore[arg-type]
    row = torch.where(signed < 0, signed + tensor.shape[0], signed).item()
    tracing.assume(row >= 0)
    return row


def _assign(tensor: torch.Tensor, new: torch.Tensor) -> None:
    if tensor.shape != new.shape or tensor.dtype != new.dtype:
        raise ValueError("the assignment to .data changes the tensor's shape or dtype")
    tensor.detach().copy_(new.detach())


def _stacked(
    data: object, dtype: torch.dtype | None = None, device: torch.device | None = None, **_: object
) -> torch.Tensor:
    def join(item: Any) -> torch.Tensor:
        if isinstance(item, list | tuple):
            return torch.stack([join(inner) for inner in item])
        return item.detach().reshape(()) if isinstance(item, torch.Tensor) else torch.full((), item)

    return join(data).to(device=device, dtype=dtype)


def _cdist(x1: torch.Tensor, x2: torch.Tensor, p: float = 2, *_: str, **__: str) -> torch.Tensor:
    return live_graph.distances(x1, x2, p)


def joined(name: str, tensors: control_flow.DynamicList, dim: int = 0) -> torch.Tensor:
    if name not in ("cat", "concat", "concatenate", "stack"):
        raise TypeError(f"{name}() can't take a list of a dynamic length")
    return tensors.joined(name, dim)


def as_fast_path(
    encoder: torch.nn.TransformerEncoder, run: Callable[..., object], args: Args, kwargs: Kwargs
) -> object:
    """The fast path drops padding that only ends rows, and puts zeros there before the norm."""
    given: dict[str, Any] = (
        dict(zip(("src", "mask", "src_key_padding_mask"), args, strict=False)) | kwargs
    )
    padding = given.get("src_key_padding_mask")
    is_slow = padding is None or given.get("mask") is not None or given["src"].dim() != 3
    if is_slow or not encoder.use_nested_tensor:
        return run(*args, **kwargs)
    is_padding = given["src_key_padding_mask"] != 0
    ends_rows = (is_padding == (is_padding.cumsum(1) > 0)).all()

    def zeroed(_: object, __: object, output: torch.Tensor) -> torch.Tensor:
        return output.masked_fill((is_padding & ends_rows)[..., None], 0)

    with encoder.layers[-1].register_forward_hook(zeroed):
        return run(*args, **kwargs)


def _linspace(
    start: float,
    end: float,
    steps: torch.Tensor | int,
    *,
    dtype: torch.dtype | None = None,
    device: torch.device | None = None,
) -> torch.Tensor:
    count = steps.item() if isinstance(steps, torch.Tensor) else steps
    places = torch.arange(count, dtype=torch.float64, device=device)
    gaps = (torch.scalar_tensor(count, dtype=torch.float64, device=device) - 1).clamp(min=1)
    values: torch.Tensor = start + (end - start) * (places / gaps)
    return values.to(dtype or torch.get_default_dtype())


@contextmanager
def conversions(note: Callable[[str], None], *, retraces: bool) -> Iterator[None]:
    """Stand in for the functions that don't ask their operand first, as torch's others do.

    With `retraces`, the model's own torch.cond and torch.while_loop are traced without dynamo.
    """

    def from_numpy(array: object) -> object:
        return array.tensor if isinstance(array, TracedArray) else originals["from_numpy"](array)

    def as_array(name: str) -> Callable[..., object]:
        def convert(*args: object, **kwargs: object) -> object:
            value = args[0] if args else None
            if not (isinstance(value, TracedArray) or live_graph.is_traced(value)):
                return originals[name](*args, **kwargs)
            note(NUMPY)
            array: Any = TracedArray(value) if isinstance(value, torch.Tensor) else value
            dtype = args[1] if len(args) > 1 else kwargs.get("dtype")
            array = array if dtype is None else array.astype(dtype)
            return array.copy() if name == "array" else array

        return convert

    def shallow_copy(value: object) -> object:
        if not live_graph.is_traced(value):
            return originals["copy"](value)
        note("The shallow copy became `.detach()`.")
        return value.detach()

    def apply(
        module: torch.nn.Module,
        function: Callable[[torch.Tensor], torch.Tensor],
        recurse: bool = True,
    ) -> torch.nn.Module:
        for old in (*module.parameters(recurse), *module.buffers(recurse)):
            new = function(old)
            if (new.dtype, new.device) != (old.dtype, old.device):
                raise ValueError("forward converts a module's weights")
        note("The conversion of the module changes nothing, and is left out.")
        return module

    def is_causal(mask: object, is_causal: bool | None = None, size: object = None) -> bool:
        if is_causal is None and mask is not None:
            note("The mask is applied as it is, with no test of whether it is causal.")
        return is_causal is True

    def checked(kind: type[torch.nn.RNNBase]) -> Callable[..., None]:
        """The test of a first state against packed sequences would fix their number."""
        original: Callable[..., None] = kind.check_forward_args

        def check(layer: object, x: torch.Tensor, state: object, batch_sizes: object) -> None:
            if batch_sizes is None:
                original(layer, x, state, batch_sizes)

        return check

    def hashed(number: torch.SymInt) -> object:
        """A key of the model's own dict or set is the example's number, with a guard."""
        if is_plumbing(file_of(sys._getframe(1))):
            return originals["__hash__"](number)
        return hash(int(number))

    def retraced(name: str, own: Callable[..., object]) -> Callable[..., object]:
        def call(*args: object, **kwargs: object) -> object:
            note(f"The functions of torch.{name} are traced as they run, and results are copied.")
            return own(*args, **kwargs)

        return call

    stand_ins = [
        (torch.nn.Module, "_apply", apply),
        (torch.nn.modules.transformer, "_detect_is_causal_mask", is_causal),
        (torch, "from_numpy", from_numpy),
        (np, "asarray", as_array("asarray")),
        (np, "array", as_array("array")),
        (copy, "copy", shallow_copy),
        (torch.SymInt, "__hash__", hashed),
        (torch.nn.RNNBase, "check_forward_args", checked(torch.nn.RNNBase)),
        (torch.nn.LSTM, "check_forward_args", checked(torch.nn.LSTM)),
    ]
    if retraces:
        stand_ins.append((torch, "cond", retraced("cond", control_flow.cond)))
        stand_ins.append((torch, "while_loop", retraced("while_loop", control_flow.while_loop)))
    originals = {name: getattr(home, name) for home, name, _ in stand_ins}
    with numpy_on_tensors(lambda: note(NUMPY)), ExitStack() as undo:
        for home, name, function in stand_ins:
            undo.callback(setattr, home, name, getattr(home, name))
            setattr(home, name, function)
        yield


def inferred_kernel(
    operator: Callable[..., object], args: Args, kwargs: Kwargs
) -> Callable[..., object]:
    """Run the operator on these real operands, on other values and at other sizes.

    Each size of a result gets the first rule that fits all runs: a constant, or one of the
    operands' sizes or integers, scaled or shifted. If none fits, the size depends on data.
    """
    leaves, structure = flatten((args, kwargs))
    runs: list[tuple[Sizes, list[Any]]] = []
    for operands in _variations(leaves):
        given, named = unflatten([_own(leaf) for leaf in operands], structure)
        try:
            results, layout = flatten(operator(*given, **named))
        except Exception:
            if not runs:
                raise
            continue  # The operator need not take what we made up.
        runs.append((_sizes(operands), results))
    example = runs[0][1]
    # One rule for each axis of each result, which must explain its size in every run.
    rules = []
    for index, result in enumerate(example):
        rank = result.dim() if isinstance(result, torch.Tensor) else 0
        own = []
        for axis in range(rank):
            own.append(_rule([(sizes, results[index].shape[axis]) for sizes, results in runs]))
        rules.append(own)

    def kernel(*args: object, **kwargs: object) -> object:
        sizes = _sizes(flatten((args, kwargs))[0])
        made = [
            torch.empty([rule(sizes) for rule in own], dtype=real.dtype, device=real.device)
            if isinstance(real, torch.Tensor)
            else real
            for real, own in zip(example, rules, strict=True)
        ]
        return unflatten(made, layout)

    return kernel


def _own(leaf: object) -> object:
    return leaf.detach().clone() if isinstance(leaf, torch.Tensor) else leaf


def _sizes(leaves: list[object]) -> Sizes:
    """Every size of the tensors, and then the integers."""
    shapes = [size for leaf in leaves if isinstance(leaf, torch.Tensor) for size in leaf.shape]
    return shapes + [leaf for leaf in leaves if type(leaf) in (int, torch.SymInt)]


def _variations(leaves: list[object]) -> Iterator[list[object]]:
    def each(change: Callable[[torch.Tensor], torch.Tensor]) -> list[object]:
        return [change(leaf) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]

    yield leaves
    yield each(torch.zeros_like)
    yield each(lambda t: t.abs() * 30 + 1 if t.is_floating_point() else t)
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    for length in {size for tensor in tensors for size in tensor.shape if size}:
        for new in (length + 1, 2 * length, 3 * length):
            yield each(lambda t: _stretched(t, length, new, range(t.dim())))  # noqa: B023
            yield each(lambda t: _stretched(t, length, new, range(t.dim())[:1]))  # noqa: B023
    for index, leaf in enumerate(leaves):
        if type(leaf) is int:
            yield [*leaves[:index], leaf + 1, *leaves[index + 1 :]]


def _stretched(tensor: torch.Tensor, length: int, new: int, axes: range) -> torch.Tensor:
    for axis in axes:
        if tensor.shape[axis] == length:
            tensor = tensor.index_select(axis, torch.arange(new, device=tensor.device) % length)
    return tensor


def _rule(seen: list[tuple[Sizes, int]]) -> Rule:
    first, length = seen[0]
    rules: list[Rule] = [_linear(index, Fraction(1), 0) for index in range(len(first))]
    rules.append(lambda _: length)
    for index, size in enumerate(first):
        rules.append(_linear(index, Fraction(1), length - size))
        rules.append(_linear(index, Fraction(length, size or 1), 0))
    for rule in rules:
        if all(rule(sizes) == result for sizes, result in seen):
            return rule
    return lambda _: torch.library.get_ctx().new_dynamic_size()


def _linear(index: int, scale: Fraction, shift: int) -> Rule:
    return lambda sizes: sizes[index] * scale.numerator // scale.denominator + shift
