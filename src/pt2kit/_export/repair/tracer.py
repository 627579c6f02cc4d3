"""An export that gets past each fault in a way that keeps the program right.

A function that can't be traced is swapped for one that can. Where Python needs a value, it gets
the example's, and the program gets a test that refuses any input with another.
"""

import linecache
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache, partial
from operator import attrgetter
from typing import Any, TypeVar

import sympy  # type: ignore[import-untyped]
import torch
from msgspec import Struct
from torch.fx import Node
from torch.fx.node import map_arg

from pt2kit._export.check.case import Case
from pt2kit._export.check.guards import Cut, SizeSymbols
from pt2kit._export.diagnose.container_types import own_output_types
from pt2kit._export.eager.values import is_dense
from pt2kit._export.eager.walker import SeenCall, SeenStep, StepKey, Walker
from pt2kit._export.repair import operators
from pt2kit._export.repair import rewrites as sites
from pt2kit._export.repair.control_flow import DynamicList
from pt2kit._export.repair.operators import inferred_kernel, is_count
from pt2kit._export.repair.plain_containers import plain, restored
from pt2kit._export.repair.rewrites import AskingSite, FixPlan
from pt2kit._export.repair.state import KeptState, first_or_later, first_or_later_arm
from pt2kit._runtime.bridge.frames import Place, parsed
from pt2kit._torch import live_graph, subgraphs, tracing
from pt2kit._torch.containers import Args, Kwargs, flatten, unflatten
from pt2kit._torch.memory import storage_id
from pt2kit._torch.pytree import tree_map
from pt2kit._torch.traced_numpy import TracedArray

_TRUTHS: dict[str, Callable[..., Any]] = {
    "__bool__": lambda tensor: tensor,
    "is_nonzero": lambda tensor: tensor,
    "equal": lambda a, b: (a == b).all() if a.shape == b.shape else torch.tensor(False),
    "allclose": lambda *args, **kwargs: torch.isclose(*args, **kwargs).all(),
    "__contains__": lambda tensor, item: (tensor == item).any(),
}
_NUMBERS: dict[str, type[float]] = {"__int__": int, "__index__": int, "__float__": float}
_REFUSAL = "Guard failed: this program holds only if"
_READS = ("__bool__", "__format__", "item", *_NUMBERS)
# A float that comes from the weights alone is a constant, whose last bits depend on the kernel.
_LAST_BITS = 1e-6
Result = TypeVar("Result")


class Assumption(Struct, frozen=True):
    """An answer that the program tests at run time. It `is_free` if no valid input can fail."""

    site: AskingSite
    place: Place
    condition: str
    is_free: bool = False
    cut: Cut | None = None
    by_operator: bool = False
    size_guard: tracing.SizeGuard | None = None


class RepairingTracer(Walker):
    """`swaps` are the exact changes that the trace made by itself, each with its place.

    `causes` are those of the faults that the check found. The trace is `stuck` where Python needed
    a value inside a branch or a loop of the graph, in which no guard can stand.
    """

    def __init__(
        self, case: Case, kept: list[KeptState], plan: FixPlan, undo: ExitStack, causes: set[str]
    ) -> None:
        super().__init__(case.subject.model, case.subject.origin)
        self.assumptions: list[Assumption] = []
        self.swaps: dict[tuple[Place, str], None] = {}
        self.refusals: dict[str, str] = {}
        self.stuck: AskingSite | None = None
        self.waived: list[Cut] = []
        self._case, self._kept, self._plan, self._undo = case, kept, plan, undo
        # These modules are traced as on their first call, and as on a later one.
        self._starting = {each.change.cell.owner for each in kept if each.is_set_once}
        self._weights = _weights(case.subject.model)
        self._example = case.eager.inputs.copied()
        self._given = flatten(plain(self._example))[0]
        self._tree = cache(parsed)
        self._is_asking = False
        self._zeroes_padding = "fast-path" in causes
        self._retraces = not causes.isdisjoint(("aliased-result", "in-control-flow"))

    def module_call(
        self, call: SeenCall, run: Callable[..., object], args: Args, kwargs: Kwargs
    ) -> object:
        if call.parent:
            return self._call(call, run, args, kwargs)
        kwargs = {name: kwargs[name] for name in self._example[1]}
        with self.aside():
            self._start(args, kwargs)
            args, kwargs = restored(self._example, (args, kwargs))
            leaves = flatten((args, kwargs))[0]
            lengths = {size: self._case.given_lengths(size) for size in self._case.sizes}
            self._sizes = SizeSymbols(leaves, lengths)
            for size in self._plan.at_least_two:
                length = leaves[size.axes[0].leaf].shape[size.axes[0].axis]
                live_graph.require(torch.full((), length) >= 2, _refusal(f"{size.name} >= 2"))
        conversions = operators.conversions(self._swapped, retraces=self._retraces)
        with tracing.around_guards(self._answer), conversions:
            carried = [kept for kept in self._kept if kept.change.cell.owner not in self._starting]
            for kept in carried:
                kept.load()
            output = self._call(call, run, args, kwargs)
            for kept in carried:
                kept.store(kept.read())
        for kept in self._kept:
            kept.write(kept.change.before)
        with self.aside():
            return plain(output, opened=own_output_types(self._case.eager))

    def _start(self, args: Args, kwargs: Kwargs) -> None:
        self._values = ExampleValues(self._undo.enter_context(ThreadPoolExecutor(1)))
        self._symbols = tracing.Symbols()
        for traced, real in zip(flatten((args, kwargs))[0], self._given, strict=True):
            self._values.give(traced, real, varies=True)
        written = {id(cell.tensor) for cell in self._case.eager.written}
        for name, traced in _weights(self._case.subject.model).items():
            real = self._weights[name]
            is_fixed = isinstance(real, torch.nn.Parameter) and id(real) not in written
            self._values.give(traced, real, varies=not is_fixed)

    def _call(
        self, call: SeenCall, run: Callable[..., object], args: Args, kwargs: Kwargs
    ) -> object:
        if self._zeroes_padding and isinstance(call.module, torch.nn.TransformerEncoder):
            self.swaps[call.site, "The program gives zeros at padding, as the fast path does."] = (
                None
            )
            return operators.as_fast_path(call.module, run, args, kwargs)
        if call.id[0] not in self._starting:
            return run(*args, **kwargs)
        own = [kept for kept in self._kept if kept.change.cell.owner == call.id[0]]
        pick = first_or_later_arm if self._plan.branches_on_first_call else first_or_later
        return pick(own, partial(run, *args, **kwargs))

    def operator(
        self,
        step: SeenStep,
        key: StepKey,
        function: Callable[..., object],
        args: Any,
        kwargs: Any,
    ) -> object:
        leaves, structure = flatten((args, kwargs))
        if any(isinstance(leaf, TracedArray) for leaf in leaves):
            leaves = [leaf.tensor if isinstance(leaf, TracedArray) else leaf for leaf in leaves]
            args, kwargs = unflatten(leaves, structure)
        if any(isinstance(leaf, DynamicList) for leaf in leaves):
            return operators.joined(step.name, *args, **kwargs)
        is_read = step.name in _READS and live_graph.is_traced(args[0])
        if is_read and (constant := live_graph.constant_of(args[0])) is not None:
            return self._values.run(partial(function, constant, *args[1:]))
        if is_read and step.name == "item" and self._values.is_in_block():
            args = (args[0].clone(),)  # Torch doesn't record the read of an outer tensor itself.
        if self._retraces and step.name in ("__getitem__", "__setitem__"):
            args = (args[0], operators.from_the_start(args[1], args[0]), *args[2:])
        if step.name == "grad":
            self._swapped("The derivative is traced into the graph.")
            return self._gradients(*args, **kwargs)
        if any(map(live_graph.is_traced, leaves)):
            if step.name in _TRUTHS:
                return self._pinned(_TRUTHS[step.name](*args, **kwargs), bool)
            if step.name in _NUMBERS:
                return self._pinned(args[0], _NUMBERS[step.name])
        if form := operators.traceable_form(step.name, args, kwargs):
            function, sentence = form
            self._swapped(sentence)
        try:
            result = function(*args, **kwargs)
            self._note_symbols(result, step.place)
            return result
        except Exception as error:
            retry = self._second_try(function, args, kwargs, error)
            if retry is None:
                raise
        return retry()

    def _note_symbols(self, result: object, place: Place) -> None:
        """Torch may test a count that comes from data by itself, so each gets its line."""
        for leaf in flatten(result)[0]:
            for number in leaf.shape if live_graph.is_traced(leaf) else [leaf]:
                symbol = tracing.expression_of(number)
                if symbol is not None and symbol.is_Symbol and str(symbol) not in self.refusals:
                    code = linecache.getline(place.file, place.line).strip()
                    self.refusals[str(symbol)] = (
                        f"Guard failed: {symbol}, a number that `{code}` computes "
                        f"({os.path.basename(place.file)}:{place.line}), doesn't fit later code"
                    )

    def _gradients(
        self,
        outputs: subgraphs.Tensors,
        inputs: subgraphs.Tensors,
        grad_outputs: object = None,
        **options: object,
    ) -> object:
        if options.get("is_grads_batched"):
            raise ValueError("a batch of derivatives can't be traced")
        weights = [None] * len(outputs) if grad_outputs is None else flatten(grad_outputs)[0]
        return tuple(subgraphs.gradients(outputs, inputs, weights, self._values.run))

    def _second_try(
        self, function: Callable[..., object], args: Args, kwargs: Kwargs, error: Exception
    ) -> Callable[[], object] | None:
        """Infer a missing fake kernel, or pin the counts that an operator was given as tensors."""
        leaves, structure = flatten((args, kwargs))
        name = tracing.custom_operator(function)
        is_about_data = isinstance(error, (*tracing.NEEDS_DATA, TypeError))
        if not name and not (is_about_data and any(map(is_count, leaves))):
            return None
        tracing.drop_unfinished_node()
        self._symbols.forget_pending()
        if name:
            operator = live_graph.overload_of(function)
            real = tree_map(self._values.real, (args, kwargs))
            kernel = self._values.run(partial(inferred_kernel, operator, *real))
            self._undo.enter_context(live_graph.fake_kernel(operator, kernel))
            self._swapped(f"A fake kernel for {name} was inferred from real runs.")
        else:
            leaves = [self._pinned(leaf, int) if is_count(leaf) else leaf for leaf in leaves]
            args, kwargs = unflatten(leaves, structure)
        return partial(function, *args, **kwargs)

    def _swapped(self, sentence: str) -> None:
        self.swaps[self.here(), sentence] = None

    def _pinned(self, tensor: torch.Tensor, convert: type[float]) -> float:
        """The example's value of a one-element tensor, which the program will insist on."""
        site = sites.asking_site("truth" if convert is bool else "number", "tensor")
        if self._values.is_in_block():
            self.stuck = site
            raise ValueError("a tensor's value is needed inside a branch or a loop")
        real = self._values.real(tensor)
        value = self._values.run(lambda: convert(real))
        condition = self._condition(site, value)
        varies = self._values.varies(tensor)
        is_free = not varies or sites.only_validates(self._tree(site.file), site)
        self.assumptions.append(Assumption(site, self.here(), condition, is_free))
        live_graph.require(_has_value(tensor, value, varies), _refusal(condition, site))
        return value

    def _condition(self, site: AskingSite, value: object) -> str:
        text = sites.asked_text(self._tree(site.file), site)
        if site.asks == "truth":
            return f"`{text}` comes out as it did for the example"
        return f"the number in `{text}` is {value}"

    def _answer(self, ask: Callable[[], object], expression: sympy.Basic) -> object:
        if self._is_asking or not getattr(expression, "free_symbols", None):
            return ask()
        self._is_asking = True
        try:
            if self._symbols.is_ignoring_guards():
                return ask()
            if expression.free_symbols <= self._sizes.example.keys():
                return self._about_sizes(ask, expression)
            return self._about_data(ask, expression)
        finally:
            self._is_asking = False

    def _about_sizes(self, ask: Callable[[], object], expression: sympy.Basic) -> object:
        may_waive = self._plan.allows_one and self.in_operator
        if may_waive and (cut := self._sizes.cut(expression)) and cut.excludes_one:
            self.waived.append(cut)
            return cut.answer
        return self._asked(ask, expression)

    def _asked(self, ask: Callable[[], object], expression: sympy.Basic | None) -> object:
        """Torch's answer. If that put a guard on the sizes, it is noted with its line."""
        before, ranges = self._symbols.guard_count(), self._symbols.ranges(self._sizes.example)
        answer = ask()
        if self._symbols.guard_count() == before:
            return answer
        guard = self._symbols.last_size_guard(ranges)
        if cut := self._sizes.cut(guard.fact if expression is None else expression):
            site = sites.asking_site("number" if cut.answer.is_Number else "truth", "size")
            assumption = Assumption(
                site=site,
                place=self.here(),
                condition=cut.condition,
                is_free=not self.in_operator and sites.only_validates(self._tree(site.file), site),
                cut=cut,
                by_operator=self.in_operator,
                size_guard=guard,
            )
            self.assumptions.append(assumption)
        return answer

    def _about_data(self, ask: Callable[[], object], expression: sympy.Basic) -> object:
        """Torch's own answer if it has one, and else the example's, with a test at run time."""
        is_whole = all(symbol.is_integer for symbol in expression.free_symbols)
        try:
            assumed = self._asked(ask, None)  # Its counts may be known to equal sizes.
            if not (self._plan.trusts_no_guess and is_whole):
                return assumed
            answer = expression.xreplace(self._values.symbols() | self._sizes.example)
            if answer.free_symbols or answer == assumed:
                return assumed
        except tracing.NEEDS_DATA:
            if self._values.is_in_block():  # The example may not even run it.
                if not self.in_operator:
                    asks_truth = isinstance(
                        expression, sympy.logic.boolalg.BooleanFunction | sympy.Rel
                    )
                    self.stuck = sites.asking_site("truth" if asks_truth else "number", "symbol")
                raise
            answer = expression.xreplace(self._values.symbols() | self._sizes.example)
            if answer.free_symbols or (self.in_operator and not is_whole):
                raise
        site = sites.asking_site("number" if answer.is_Number else "truth", "symbol")
        condition = self._condition(site, answer)
        varies = not expression.free_symbols.isdisjoint(self._values.varying_symbols)
        fact = _fact(expression, answer, varies)
        is_free = not varies or (
            not self.in_operator and sites.only_validates(self._tree(site.file), site)
        )
        self.assumptions.append(
            Assumption(site, self.here(), condition, is_free, by_operator=self.in_operator)
        )
        # Torch can't load a count that it knows to be 0 or 1, so it isn't told.
        if is_whole and not (answer.is_Number and answer in (0, 1) and not self.in_operator):
            for name in map(str, expression.free_symbols):
                earlier = self.refusals.get(name, "")
                if not earlier.startswith(_REFUSAL):  # Later questions follow from the first.
                    self.refusals[name] = _refusal(condition, site)
            live_graph.require_of_symbols(fact, _refusal(condition, site))
        else:  # Torch would leave a condition on a float out of the program.
            with self.aside():
                truth = live_graph.traced_truth(fact, self._values.traced_numbers)
                live_graph.require(truth, _refusal(condition, site))
        return answer


def _fact(expression: sympy.Basic, answer: sympy.Basic, varies: bool) -> sympy.Basic:
    if answer.is_Float:
        margin = 0 if varies else abs(answer) * _LAST_BITS
        return (expression >= answer - margin) & (expression <= answer + margin)
    if answer.is_Number:
        return sympy.Eq(expression, answer)
    return expression if answer else sympy.Not(expression)


def _weights(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    return dict(model.named_parameters()) | dict(model.named_buffers())


def _has_value(tensor: torch.Tensor, value: float, varies: bool) -> torch.Tensor:
    if type(value) is bool:
        return tensor != 0 if value else tensor == 0
    if type(value) is int:
        return (tensor.trunc() if tensor.is_floating_point() else tensor) == value
    return tensor == value if varies else (tensor - value).abs() <= abs(value) * _LAST_BITS


def _refusal(condition: str, site: AskingSite | None = None) -> str:
    where = f" ({os.path.basename(site.file)}:{site.line})" if site else ""
    return f"{_REFUSAL} {condition}{where}"


class ExampleValues:
    """Nothing runs until a value is asked for, and each node runs once.

    The nodes run in a thread of their own, since tracing is a state of the thread.
    """

    def __init__(self, worker: ThreadPoolExecutor) -> None:
        self._worker = worker
        self._tracer = live_graph.tracer()
        self._given: dict[Node, tuple[torch.Tensor, bool]] = {}
        self._values: dict[Node, Any] = {}
        self._symbols: dict[Any, Any] = {}
        self.traced_numbers: dict[Any, Any] = {}
        self.varying_symbols: set[Any] = set()
        self._varying: set[Node] = set()
        self._varying_memory: set[int] = set()

    def give(self, traced: object, real: torch.Tensor, *, varies: bool) -> None:
        """Pair an input of the graph with its value. One that `varies` isn't a fixed weight."""
        if isinstance(traced, torch.Tensor) and (node := live_graph.node_of(traced, self._tracer)):
            self._given[node] = real, varies

    def is_in_block(self) -> bool:
        """Whether a branch or a loop is being traced, whose tensors have no values."""
        return live_graph.tracer() not in (self._tracer, None)

    def real(self, value: Any) -> Any:
        """The example's value of a traced tensor or number. Anything else as it is."""
        if isinstance(value, tracing.SYMBOLIC):
            number = tracing.expression_of(value).xreplace(self.symbols())
            return float(number) if isinstance(value, torch.SymFloat) else int(number)
        if not live_graph.is_traced(value):
            return value
        node = live_graph.node_of(value, self._tracer)
        self.run(self._catch_up)
        return self._values[node] if node else live_graph.constant_of(value)

    def varies(self, tensor: torch.Tensor) -> bool:
        """Whether an input, the model's state or a random draw has a part in the tensor."""
        node = live_graph.node_of(tensor, self._tracer)
        self.run(self._catch_up)
        return node is not None and self.run(lambda: self._varies(node)) is True

    def symbols(self) -> dict[sympy.Symbol, sympy.Number]:
        self.run(self._catch_up)
        return self._symbols

    def run(self, function: Callable[[], Result]) -> Result:
        """Call a function on real tensors, out of the tracer's sight."""
        return self._worker.submit(function).result()

    def _catch_up(self) -> None:
        for node in self._tracer.graph.nodes:
            if node in self._values:
                continue
            is_last = node.next.op == "root"
            if is_last and node.op == "call_function" and "val" not in node.meta:
                return  # The operator that is asking.
            value = self._values[node] = self._computed(node)
            known = set(self._symbols)
            self._bind(node.meta.get("val"), value)
            is_given = self._given.get(node, (None, False))[1]
            if (
                is_given
                or live_graph.draws_at(node)
                or any(map(self._varies, node.all_input_nodes))
            ):
                self._varying.add(node)
                self._varying_memory.update(_memory(value))
                self.varying_symbols.update(self._symbols.keys() - known)

    def _computed(self, node: Node) -> object:
        if node in self._given:
            real, varies = self._given[node]
            return real.detach().clone() if varies else real.detach()
        if node.op == "placeholder":
            value = node.meta.get("val")
            return None if isinstance(value, torch.Tensor) else tracing.example_value(value)
        if node.op == "get_attr":
            value = live_graph.constant_of(attrgetter(str(node.target))(self._tracer.root))
            return value.detach().clone() if isinstance(value, torch.Tensor) else value
        args, kwargs = map_arg((node.args, node.kwargs), self._values.__getitem__)
        assert callable(node.target)
        return node.target(*args, **kwargs)

    def _varies(self, node: Node) -> bool:
        """Memory counts too, since a write through a view is no edge of the graph."""
        memory = _memory(self._values[node])
        return node in self._varying or not self._varying_memory.isdisjoint(memory)

    def _bind(self, traced: object, real: object) -> None:
        for ours, theirs in zip(flatten(traced)[0], flatten(real)[0], strict=False):
            pairs = [(ours, theirs)]
            if isinstance(ours, torch.Tensor) and isinstance(theirs, torch.Tensor):
                pairs = list(zip(ours.shape, theirs.shape, strict=False))
            for number, value in pairs:
                symbol = tracing.expression_of(number)
                if isinstance(symbol, sympy.Eq) and symbol.rhs == 1:  # How a bool is kept.
                    symbol = symbol.lhs
                if symbol is not None and symbol.is_Symbol and isinstance(value, int | float):
                    exact = sympy.Float(value) if type(value) is float else sympy.Integer(+value)
                    self._symbols.setdefault(symbol, exact)
                    self.traced_numbers.setdefault(symbol, number)


def _memory(value: object) -> list[int]:
    return [storage_id(leaf) for leaf in flatten(value)[0] if is_dense(leaf) and leaf.numel()]
