"""Finds the numbers that export may have folded a fixed size into, as in `x / len(x)`.

No run can show these, since the original holds the same number. The evidence is the node's source
line, and then the number's value:

1. A number that the line spells out is the model's own, and so is one of the module's attributes.
2. A number that the line computes from the size is folded.
3. Any other comes from a variable or a helper function. It counts as folded if it is what a simple
   formula makes of the size, and nothing else in the graph explains it.
"""

import math
import re
from collections.abc import Collection, Iterator, Sequence
from itertools import groupby

from msgspec import Struct

from pt2kit._ir.calls.call_tree import Call
from pt2kit._ir.graph.flow import Step
from pt2kit._ir.graph.nodes import SourceLine, frames, innermost_frame
from pt2kit._ir.program import Program
from pt2kit._runtime.axes import rules
from pt2kit._runtime.axes.rules import Effect, Position
from pt2kit._runtime.axes.source_lines import ARITHMETIC, INDEX, Basis, LineReader, LineTerms, Term
from pt2kit._runtime.axes.tracking import Tracked
from pt2kit._runtime.executor.plan import memory_of

_TORCH_LAYER = re.compile(r"[/\\]torch[/\\]nn[/\\]modules[/\\](?!container)")
_SCALING = ("mul", "div", "true_divide", "floor_divide", "pow")
_OPERATORS = (*_SCALING, *"add sub rsub remainder eq ne lt le gt ge".split())
_COUNTERS = ("arange", "linspace", "logspace", "eye", "hann_window", "hamming_window")
_REPEATS = ("expand", "broadcast_to", "repeat", "tile")
_PRODUCTS = ("matmul", "bmm", "mm", "baddbmm", "einsum", "linear")
# The arguments whose numbers enter the result's values, and those that say which part is taken.
_VALUES = frozenset(
    """self other exponent value fill_value s min max min_val max_val threshold alpha beta weight
    scale start end step""".split()
)
_BOUNDS = frozenset(
    """start end step length index split_size split_sizes chunks sections pad k shifts diagonal
    repeats num_classes kernel_size output_size""".split()
)
_GELU_COEFFICIENT = 0.044715
_MOST_LISTED = 8  # elements of a `torch.tensor([...])` that are looked at


class Folded(Struct, frozen=True):
    """`problem` is a clause that "in %step" can follow."""

    step: Step
    problem: str


class _Number(Struct, frozen=True):
    """It is an `extent` if it gives the size of that axis of a new constant."""

    step: Step
    argument: str
    value: float
    extent: int | None = None


def folded_sizes(
    program: Program, tracked: Tracked, size: int, freed: Collection[int] | None = None
) -> dict[str, Folded]:
    """For each value that may be wrong at another size, the step at fault.

    The followed axis is a batch, unless `freed` has the steps whose lengths are made dynamic.
    """
    flow, memory = program.flow, memory_of(program)
    found = {fault.step.index: fault for fault in _Search(program, tracked, size, freed).faults()}
    spoilt: dict[str, Folded] = {}
    for step in flow.steps if found else ():
        inherited = (spoilt[name] for name in step.reads if name in spoilt)
        if fault := next(inherited, None) or found.get(step.index):
            written = {memory.group(name) for name in memory.writes.get(step.index, ())}
            aliases = [name for name in flow.values if written and memory.group(name) in written]
            spoilt |= dict.fromkeys((*step.defines, *aliases), fault)
    return spoilt


class _Search:
    def __init__(
        self, program: Program, tracked: Tracked, size: int, freed: Collection[int] | None
    ) -> None:
        self._program = program
        self._flow = program.flow
        self._tracked = tracked
        self._links = tracked.links
        self._size = size
        self._is_batch = freed is None
        self._freed = freed or ()
        self._readers: dict[str, LineReader] = {}
        self._data = self._values_used_as_data()

    def faults(self) -> Iterator[Folded]:
        owners = self._program.calls.owners

        traces = {step.node.metadata.get("stack_trace", "") for step in self._flow.steps}
        sources = {trace: _source_of(trace) for trace in traces}

        def place(step: Step) -> tuple[SourceLine | None, Call]:
            return sources[step.node.metadata.get("stack_trace", "")], owners[step.index]

        for (source, owner), group in groupby(self._flow.steps, place):
            if source and _TORCH_LAYER.search(source.file):
                continue  # Torch's own layers compute nothing from a batch or a length.
            steps = [step for step in group if step.defines and not step.control]
            code = source.code if source else ""
            line = self._reader(owner).read(code)
            if line.tests_size:
                yield from (Folded(step, "the model tests the size") for step in steps)
            if self._is_batch:
                yield from self._dropped_slices(steps, line)
                yield from self._fixed_reshapes(steps, line)
            yield from self._numbers_at_fault(steps, line, has_source=bool(code))

    def _reader(self, owner: Call) -> LineReader:
        if owner.address not in self._readers:
            axes: dict[int, int | None] = {}
            for name in {name for step in owner.steps for name in step.reads}:
                mark = self._tracked.marks.get(name)
                for position in mark.positions if mark else ():
                    for axis in (position.axis, position.axis - len(self._links.shape(name))):
                        is_merged = not position.is_whole or axes.get(axis, 1) is None
                        axes[axis] = None if is_merged else self._size
            below = (name for name in self._program.weights if name.startswith(owner.path))
            tensors = {name.rpartition(".")[2] for name in below}
            self._readers[owner.address] = LineReader(axes, tensors)
        return self._readers[owner.address]

    def _dropped_slices(self, steps: Sequence[Step], line: LineTerms) -> Iterator[Folded]:
        """In an index of several parts, export leaves out a slice that happened to take all."""
        for step in steps:
            mark = self._tracked.marks.get(step.reads[0]) if step.reads else None
            if _function_of(step) != "__getitem__" or not mark or not mark.positions:
                continue
            axis, rank = mark.positions[0].axis, len(self._links.shape(step.reads[0]))
            # A helper that does nothing else, and whose result is used further, picks positions.
            is_picker = len(steps) == 1 and step.name not in self._flow.outputs
            is_unseen = step.node.op == "alias" and INDEX not in line.operands and not is_picker
            if is_unseen or not line.bounded_axes.isdisjoint((axis, axis - rank)):
                yield Folded(step, "a slice may take only the first rows")

    def _fixed_reshapes(self, steps: Sequence[Step], line: LineTerms) -> Iterator[Folded]:
        """In the model, `x.view(1, -1)` puts further rows on the open axis, if they fit there."""
        for step in steps:
            mark = self._tracked.marks.get(step.name)
            sizes = step.node.argument("size", step.node.argument("shape"))
            if step.node.op not in rules.RESHAPES or not mark or -1 not in (sizes or ()):
                continue
            terms = line.operands.get(_operation_of(step, line), ())
            is_spelt = len(terms) == len(sizes) and all(t.basis <= Basis.SETTING for t in terms)
            open_axis = sizes.index(-1)
            is_elsewhere = all(position.axis != open_axis for position in mark.positions)
            if is_spelt and is_elsewhere and self._fate(step.name, open_axis) != "pinned":
                yield Folded(step, "further rows would run together")

    def _numbers_at_fault(
        self, steps: Sequence[Step], line: LineTerms, *, has_source: bool
    ) -> Iterator[Folded]:
        """Of the steps that one line made. Each term of the line accounts for one number."""
        unused = {operation: list(terms) for operation, terms in line.operands.items()}
        # With more operators than nodes, Python has worked some out, as in `x * (2 * n)`.
        is_compound = line.operators > sum(rules.bare_name(s.node) in _OPERATORS for s in steps)
        names_size = any(t.basis is Basis.SIZE for terms in unused.values() for t in terms)
        unwritten: dict[str, list[_Number]] = {}
        for number in (number for step in steps for number in self._numbers(step)):
            operation = _operation_of(number.step, line)
            is_trusted = not (is_compound and operation == ARITHMETIC)
            written = _term_for(number, unused.get(operation, []), Basis.NUMBER)
            if written and is_trusted:
                unused[operation].remove(written)
            else:
                unwritten.setdefault(operation, []).append(number)
        for operation, numbers in unwritten.items():
            terms = unused.get(operation, [])
            sizes = [term for term in terms if term.basis is Basis.SIZE]
            is_part = is_compound and operation == ARITHMETIC
            is_unsettled = any(term.value is None or is_part for term in sizes)
            # A size that doesn't give the number is another's, as in `sum(parts) / len(parts)`.
            settings = len(sizes) + sum(term.basis is Basis.SETTING for term in terms)
            # A variable that the line shows is likelier to be a size than a helper's number is.
            is_strict = bool(terms) or names_size or not has_source
            is_explained = not is_part and settings >= sum(n.value != 0 for n in numbers) > 0
            for number in numbers:
                text = f"the number {number.value:.4g}"
                if is_unsettled or _term_for(number, sizes, Basis.SIZE):
                    if number.extent is None or self._depends_on_extent(number):
                        yield Folded(number.step, f"export folded the size into {text}")
                elif not is_explained and self._is_suspect(number, steps, is_strict):
                    yield Folded(number.step, f"export may have folded the size into {text}")

    def _numbers(self, step: Step) -> Iterator[_Number]:
        op = rules.bare_name(step.node)
        is_made = rules.is_fill(op) or op in _COUNTERS
        if is_made or (op in _REPEATS and step.reads[0] not in self._tracked.marks):
            yield from self._extents(step, op)
        if "attention" in _function_of(step) and "attention" not in op:
            return  # These are a decomposition's numbers.
        for argument in step.node.arguments:
            name, value = argument.name, argument.value
            if name in _VALUES | _BOUNDS and not self._follows_axis(step, name):
                for item in value if type(value) is tuple else (value,):
                    if type(item) in (int, float) and abs(item) < rules.OPEN_END:
                        yield _Number(step, name, item)
        for name in step.reads:
            weight = self._program.weight_inputs.get(name, "")
            if "lifted_tensor" in weight and math.prod(self._links.shape(name)) <= _MOST_LISTED:
                stored = self._program.weights[weight]
                listed = stored.tensor().flatten().tolist() if stored.has_data else []
                yield from (_Number(step, "value", n) for n in listed if type(n) in (int, float))

    def _follows_axis(self, step: Step, argument: str) -> bool:
        """Whether the argument is known to be the size, and so is freed or seen as an extent."""
        if argument == "repeats":
            return step.name in self._tracked.implied or step.index in self._freed
        if argument not in ("end", "length"):
            return False
        mark = self._tracked.marks.get(step.name)
        if self._is_batch and mark and not mark.mixed:
            return step.node.argument("dim") in [position.axis for position in mark.positions]
        return step.node.op == "arange" or step.index in self._freed

    def _extents(self, step: Step, op: str) -> Iterator[_Number]:
        """The sizes that a new constant was given, unless it is known to follow the axis."""
        tracked = self._tracked
        follows = step.name in tracked.marks or step.index in self._freed
        implied = tracked.implied.get(step.name)
        is_lined_up = implied is not None and op not in _COUNTERS and self._size > 1
        if follows or is_lined_up or op.endswith("_like") or not self._flow.is_tensor(step.name):
            return
        shape = self._links.shape(step.name)
        before = self._links.shape(step.reads[0]) if op in _REPEATS else ()
        given = step.node.argument("size", shape)
        for axis in [implied.axis] if implied else range(len(shape)):
            from_end = axis - len(shape)
            is_new = -from_end > len(before) or before[from_end] == 1
            if is_new and given[from_end] != -1:
                yield _Number(step, "size", shape[axis], axis)

    def _is_suspect(self, number: _Number, steps: Sequence[Step], is_strict: bool) -> bool:
        size, step, value = self._size, number.step, abs(number.value)
        op = rules.bare_name(step.node)
        if number.extent is not None:
            sizes = (size, size + 1, size - 1, 2 * size) if size > 2 else (size,)
            return value in sizes and self._depends_on_extent(number)
        if number.argument in _BOUNDS and op not in _COUNTERS:
            return self._is_suspect_bound(number, is_strict)
        if not is_strict and self._is_usual(number, steps):
            return False
        if value in (0, 1):
            return size <= value + 1 and self._is_suspect_unit(number)
        formulas = self._formulas(number, steps, is_strict)
        is_match = any(_are_alike(value, n) or _are_alike(value * n, 1) for n in formulas)
        return is_match and not self._scales_attention(number)

    def _is_suspect_unit(self, number: _Number) -> bool:
        """0 and 1 are everywhere, in indices, masks and bounds. They count only in arithmetic."""
        step, op = number.step, rules.bare_name(number.step.node)
        if op in _SCALING:
            return number.value != -1
        if _function_of(step) == "tensor":
            return number.value == 1
        if "float" not in self._links.spec(step.name).dtype:
            return False
        if op == "add" and number.value == 0:  # A sum starts from 0, and goes on adding tensors.
            owners = self._program.calls.owners
            users = [
                u for u in self._flow.users[step.name] if owners[u.index] is owners[step.index]
            ]
            return not any(rules.bare_name(u.node) == op and len(u.reads) == 2 for u in users)
        is_sum = op in ("add", "sub", "rsub") and number.argument == "other"
        return is_sum or ("full" in op and number.value == 1)

    def _formulas(self, number: _Number, steps: Sequence[Step], is_strict: bool) -> list[float]:
        """What models compute from a size. A helper has many numbers, so it is held to fewer."""
        n, marks = self._size, self._tracked.marks
        formulas: list[float] = [n]
        if is_strict or (n > 1 and (number.step.name in marks or not self._is_batch)):
            formulas += [n - 1, n + 1, 2 * n]
            if isinstance(number.value, float):
                formulas += [n / 2, (n - 1) / n, math.sqrt(n), math.sqrt(n - 1), math.log(n)]
        if is_strict:
            formulas += [n // 2, 2 * n - 1, 2 * n + 1, 3 * n, 4 * n, n * n, n * (n + 1) / 2]
            formulas += [math.sqrt(n + 1), math.log(n + 1), math.log2(n)]
        if rules.bare_name(number.step.node) == "div":  # A mean that is written by hand.
            for name in (name for step in steps for name in step.reads if name in marks):
                shape = self._links.shape(name)
                counts = [math.prod(shape), *(n * other for other in shape)]
                formulas += [count for count in counts if count not in shape]
        return formulas

    def _is_usual(self, number: _Number, steps: Sequence[Step]) -> bool:
        """Whether a helper function has a common reason for the number, which is not the size."""
        step, op = number.step, rules.bare_name(number.step.node)
        if number.argument == "exponent":
            return number.value in (2, 3, 0.5, -0.5)
        if number.value == 1 and (op == "rsub" or _function_of(step) == "__rdiv__"):
            return True
        is_offset = number.value == 1 and op in ("add", "sub")
        if is_offset and (self._size > 1 or isinstance(number.value, float)):
            return True
        is_gelu = any(s.node.op == "erf" or _GELU_COEFFICIENT in s.node.operands for s in steps)
        if is_gelu and any(_are_alike(number.value, own) for own in (0.5, 1, 2**0.5, 2**-0.5)):
            return True
        # A table of positions, such as the buckets of a relative bias, is the same for each row.
        is_table = step.name not in self._tracked.marks and step.name not in self._data
        return is_table and self._is_batch

    def _scales_attention(self, number: _Number) -> bool:
        """Whether it is the root of the width that a product of queries and keys sums over."""
        step = number.step
        if "attention" not in step.node.op:
            maker = self._flow.values[step.reads[0]].step if step.reads else None
            if maker is None or maker.node.op not in _PRODUCTS[:-1]:
                return False
            step = maker
        root = math.sqrt(self._links.shape(step.reads[0])[-1])
        return _are_alike(number.value, root) or _are_alike(number.value * root, 1)

    def _is_suspect_bound(self, number: _Number, is_strict: bool) -> bool:
        step, value = number.step, abs(number.value)
        if not step.reads or not self._flow.is_tensor(step.name):
            return False
        shape, result = self._links.shape(step.reads[0]), self._links.shape(step.name)
        dim = step.node.argument("dim", 0)
        axis = dim % len(shape) if type(dim) is int and shape else 0
        mark, implied = self._tracked.marks.get(step.name), self._tracked.implied.get(step.name)
        places = [*(mark.positions if mark else ()), *filter(None, [implied])]
        is_cut = step.node.op in ("slice", "narrow") and number.argument in ("end", "length")
        if is_cut and number.value > 0 and any(place.axis == axis for place in places):
            return True  # Nothing tells `x[:, :8]` from `x[:, :length // 2]`.
        if value < 2 or value not in (self._size, self._size - 1)[: 2 if is_strict else 1]:
            return False
        if not is_strict and self._is_one_of_several(number):
            return False
        return len(result) != len(shape) or self._fate(step.name, axis) != "pinned"

    def _is_one_of_several(self, number: _Number) -> bool:
        """Whether the bound parts a tensor into several pieces, or serves several axes."""
        step = number.step
        given = step.node.argument(number.argument)
        if type(given) is tuple:
            return len(given) > 1 and len(set(given)) == 1
        users = self._flow.users[step.reads[0]]
        return sum(user.node.op == step.node.op for user in users) > 1

    def _depends_on_extent(self, number: _Number) -> bool:
        """A fill that only broadcasts gives the same at any size. A counter never does."""
        fate = self._fate(number.step.name, number.extent or 0)
        if number.step.node.op in _COUNTERS:
            return fate != "pinned"
        return fate == "seen"

    def _fate(self, value: str, axis: int) -> str:
        """What becomes of an axis of a value.

        It is "pinned" if it has to fit another size, or indexes the rows. If not, it is "seen" if
        it is summed over, or returned with no rows, and else it is "hidden".
        """
        links, marks, fate = self._links, self._tracked.marks, "hidden"
        pending, seen = [(value, Position(axis))], set()
        while pending:
            name, position = claim = pending.pop()
            if claim in seen:
                continue
            seen.add(claim)
            if name in self._flow.outputs and name not in marks:
                fate = "seen"
            for step in self._flow.users[name]:
                if step.node.op.startswith("index") and links.is_counter(name):
                    return "pinned"
                if step.control or not step.defines or not links.is_known(step):
                    fate = "seen" if step.defines and step.name not in marks else fate
                    continue
                uses = links.uses(step)
                for use in (use for use in uses if use.value == name):
                    places, effect = links.forward(step, use, position, 0)
                    if use.shape[position.axis] > 1 and self._must_fit(step, name, places):
                        return "pinned"
                    if effect is not Effect.APART:
                        fate = "seen"
                    if self._size > 1 or step.name not in marks:
                        pending += [(step.name, place) for place in places]
        return fate

    def _must_fit(self, step: Step, value: str, places: Sequence[Position]) -> bool:
        """Whether the step lines an axis of the value up with one that the size doesn't give."""
        links, marks = self._links, self._tracked.marks
        own = marks[step.name].positions if step.name in marks else ()
        for use in links.uses(step):
            is_given = use.value in marks or use.value in self._program.weight_inputs
            if use.value == value or not is_given:
                continue
            if not places and step.node.op in _PRODUCTS and use.value not in marks:
                return True
            if any(at not in own and links.backward(step, use, at, 0) for at in places):
                return True
        return False

    def _values_used_as_data(self) -> set[str]:
        """Those that reach an output, and not only as a mask or as the indices of a look-up."""
        data, memory = set(self._flow.outputs), memory_of(self._program)
        groups = set(map(memory.group, data))
        for step in reversed(self._flow.steps):
            written = map(memory.group, memory.writes.get(step.index, ()))
            if data.intersection(step.defines) or groups.intersection(written):
                reads = step.reads[:1] if step.node.op == "embedding" else step.reads
                own = [name for name in reads if self._flow.spec(name).dtype != "bool"]
                data.update(own)
                groups.update(map(memory.group, own))
        return data


def _source_of(trace: str) -> SourceLine | None:
    """The line of the layer of torch's own that made a node, or else the model's."""
    for frame in frames(trace)[-1:]:
        if _TORCH_LAYER.search(frame.file):
            return frame
    return innermost_frame(trace)


def _function_of(step: Step) -> str:
    """The name of the function or method that the model called."""
    return step.node.metadata.get("torch_fn", "").rpartition(".")[2]


def _operation_of(step: Step, line: LineTerms) -> str:
    """The key of the line's terms that the step may have been given."""
    function, op = _function_of(step).removesuffix("_"), rules.bare_name(step.node)
    for name in (function, op):
        if name in line.operands and name != INDEX:
            return name
    if op in ("slice", "select"):
        return INDEX
    return ARITHMETIC if op in _OPERATORS or "setitem" in function else op


def _term_for(number: _Number, terms: Sequence[Term], basis: Basis) -> Term | None:
    for term in terms:
        if term.basis is basis and term.value is not None and _are_alike(term.value, number.value):
            return term
    return None


def _are_alike(first: float, second: float) -> bool:
    """Loosely, since a small epsilon may have been added."""
    return math.isclose(first, second, rel_tol=1e-4)
