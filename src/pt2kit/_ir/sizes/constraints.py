"""Dynamic sizes: what the inputs make of each symbol, and whether the program allows that."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias

from msgspec import structs

from pt2kit._errors import Error, InputError, did_you_mean, unsupported
from pt2kit._ir.program import Program
from pt2kit._ir.sizes import expressions
from pt2kit._ir.sizes.expressions import ENUM_MEMBER
from pt2kit._ir.sizes.symbolic import (
    InputProperty,
    Number,
    Symbol,
    Term,
    evaluate,
    leaves,
    substitute,
    symbols,
    to_python,
)
from pt2kit._ir.spec import Spec, contiguous_strides, shape_text
from pt2kit._ir.tree import BUILT_IN, NAMED_TUPLE, EnumKey, Key, Tree, literal_key
from pt2kit._ir.weights import Role

Sizes = dict[str, Number]
_SEARCH_STEPS = 2000
# Sizes by "input:axis", or by the pair of the two. The keys of a mapping are invariant.
DimKey: TypeAlias = str | tuple[str, int]
Dims: TypeAlias = Mapping[str, int] | Mapping[tuple[str, int], int] | Mapping[DimKey, int]


class Constraints:
    """The shapes, ranges and guards that a program's inputs must satisfy."""

    def __init__(self, program: Program) -> None:
        self.names = list(program.user_inputs)
        self.specs = [port.spec for port in program.inputs]
        self.ranges = [(expressions.parse(key), *bounds) for key, bounds in program.ranges.items()]
        self.guards = [expressions.parse(guard) for guard in program.guards]
        self._positions = {
            leaf.path: input_position(program, leaf.path)
            for guard in self.guards
            for leaf in leaves(guard)
            if isinstance(leaf, InputProperty)
        }
        # Plain symbols come first, so that a derived size is checked and not solved.
        self.dims = sorted(
            (
                (position, axis, term)
                for position, spec in enumerate(self.specs)
                for axis, term in enumerate(_terms(spec))
            ),
            key=lambda dim: not isinstance(dim[2], int | Symbol),
        )

    @staticmethod
    def of(program: Program) -> "Constraints":
        return program.memo("constraints", lambda: Constraints(program))

    def check(self, given: Sequence[Spec]) -> Sizes:
        """The symbols' values for these inputs. Raises if the program can't take them."""
        sizes: Sizes = {}
        sources: dict[str, tuple[int, int]] = {}
        for position, (spec, actual) in enumerate(zip(self.specs, given, strict=True)):
            if len(spec.shape) != len(actual.shape):
                raise self._wrong_rank(position, actual)
        for position, axis, term in self.dims:
            size = _terms(given[position])[axis]
            if size == (sizes.get(term.name) if isinstance(term, Symbol) else term):
                continue
            assert isinstance(size, int | float)
            before = set(sizes)
            if not _unify(term, size, sizes):
                raise self._wrong_size(position, axis, term, given, sizes, sources)
            sources.update(dict.fromkeys(sizes.keys() - before, (position, axis)))
        for term, low, high in self.ranges:
            size = evaluate(term, sizes)
            # Export assumes that sizes are at least 2 while it traces, without meaning it.
            low = low if low is not None and low > 2 else None
            if isinstance(size, int) and not _within(size, low, high):
                raise self._out_of_range(term, size, low, high, sources)
        for guard in self.guards:
            if not substitute(guard, lambda leaf: self._property(leaf, given, sizes)):
                raise self._failed_guard(guard, given, sizes)
        return sizes

    def example_sizes(self) -> Sizes:
        """The sizes seen at export."""
        sizes: Sizes = {}
        for position, axis, term in self.dims:
            example = self.specs[position].example
            if axis < len(example) and (size := example[axis]) is not None:
                _unify(term, size, sizes)
        for _, _, term in self.dims:
            for name in symbols(term) - sizes.keys():
                lows = [low for key, low, _ in self.ranges if str(key) == name and low]
                sizes[name] = max([2, *lows])
        return sizes

    def solve(self, dims: Dims | None = None) -> Sizes:
        """Valid values for every symbol, given some sizes as `{"input_ids:0": 4}`.

        The others stay as they were at export, unless a guard ties them to one that was given.
        """
        fixed: Sizes = {}
        for key, size in (dims or {}).items():
            position, axis = self._dimension(key, size)
            term = _terms(self.specs[position])[axis]
            if not _unify(term, size, fixed):
                raise InputError(
                    f"{self._place(position, axis)} can't be {size}: "
                    f"it is {evaluate(term, fixed)} in this program"
                )
        sizes = self.completed(fixed, self.example_sizes())
        self.check(self.specs_at(sizes))
        return sizes

    def completed(self, fixed: Sizes, others: Sizes) -> Sizes:
        """Both together, with those of the `others` changed that a guard ties to a fixed one."""
        sizes, settled = others | fixed, dict(fixed)
        for guard in map(self.over_symbols, self.guards):
            self._repair(guard, sizes, settled)
        return sizes

    def specs_at(self, sizes: Sizes) -> list[Spec]:
        specs = [spec.at(sizes) for spec in self.specs]
        for name, spec in zip(self.names, specs, strict=True):
            if not all(type(size) is int and 0 <= size < 2**62 for size in spec.shape):
                raise InputError(
                    f"the input {name!r} would have the shape {shape_text(spec.shape)}",
                    "Give other sizes, or the inputs themselves.",
                )
        return [
            spec
            if spec.is_static
            else structs.replace(spec, stride=contiguous_strides(spec.sizes), storage_offset=0)
            for spec in specs
        ]

    def key(self, text: object) -> tuple[str, int]:
        """The input and the axis that `input:axis` names."""
        position, axis = self._dimension(text, 0)
        return self.names[position], axis

    def term(self, key: object) -> Term:
        position, axis = self._dimension(key, 0)
        return _terms(self.specs[position])[axis]

    def position(self, leaf: InputProperty) -> int:
        """Which of the user inputs a guard reads."""
        position = self._positions[leaf.path]
        if position is None:
            raise unsupported(
                f"a guard on {leaf}, since the file doesn't show which input that is",
                "Export with strict=True, or pass that tensor as an argument of its own.",
            )
        return position

    def guards_by_position(self) -> tuple[str, ...]:
        """The guards in a form that holds whatever the inputs and their containers are named."""

        def placed(leaf: Symbol | InputProperty) -> Term:
            if isinstance(leaf, Symbol):
                return leaf
            return structs.replace(leaf, path=(BY_POSITION, self.position(leaf)))

        return tuple(to_python(substitute(guard, placed)) for guard in self.guards)

    def over_symbols(self, guard: Term) -> Term:
        """A guard in terms of the symbols, in place of the inputs."""
        return substitute(guard, lambda leaf: self._property(leaf, self.specs, {}))

    def readable(self, guard: Term) -> str:
        def named(leaf: Symbol | InputProperty) -> Symbol | InputProperty:
            if isinstance(leaf, Symbol) or self._positions[leaf.path] is None:
                return leaf
            part = {"size": ".shape", "value": ""}.get(leaf.kind, f".{leaf.kind}()")
            axis = "" if leaf.axis is None else f"[{leaf.axis}]"
            return Symbol(self.names[self.position(leaf)] + part + axis)

        return str(substitute(guard, named))

    def _repair(self, guard: Term, sizes: Sizes, fixed: Sizes) -> None:
        if evaluate(guard, sizes):
            return
        for name in sorted(symbols(guard) & sizes.keys() - fixed.keys()):
            for size in (*fixed.values(), *range(1, _SEARCH_STEPS)):
                if evaluate(guard, sizes | {name: size}):
                    sizes[name] = fixed[name] = size
                    return

    def _dimension(self, key: object, size: object) -> tuple[int, int]:
        name, axis = key if isinstance(key, tuple) else str(key).rpartition(":")[::2]
        if key in self.names and self.specs[self.names.index(key)].kind != "tensor":
            name, axis = key, 0
        if not name or not str(axis).removeprefix("-").isdecimal():
            raise InputError(f"can't read the size {key!r}", "Write INPUT:AXIS, as in 'x:0'.")
        if type(size) is not int or size < 0:
            raise InputError(f"the size {key!r} must be a whole number, not {size!r}")
        if name not in self.names:
            hint = did_you_mean(name, self.names) or f"The inputs are {', '.join(self.names)}."
            raise InputError(f"the program has no input {name!r}", hint)
        position = self.names.index(name)
        rank = len(_terms(self.specs[position]))
        if not -rank <= int(axis) < rank:
            raise InputError(f"the input {name!r} is {self.specs[position]}, with no axis {axis}")
        return position, int(axis) % rank

    def _property(self, leaf: Symbol | InputProperty, given: Sequence[Spec], sizes: Sizes) -> Term:
        if isinstance(leaf, InputProperty):
            spec = given[self.position(leaf)]
            values = {"size": spec.shape, "stride": spec.stride}.get(leaf.kind, ())
            if leaf.axis is not None and leaf.axis < len(values):
                return values[leaf.axis]
            if leaf.kind == "storage_offset":
                return spec.storage_offset
            if leaf.kind == "value" and spec.kind in ("int", "float", "bool"):
                return spec.value  # type: ignore[no-any-return]
        raise unsupported(f"a guard on {leaf}, which is no size, stride or number of an input")

    def _place(self, position: int, axis: int) -> str:
        name = f"input {self.names[position]!r}"
        return f"axis {axis} of {name}" if self.specs[position].kind == "tensor" else name

    def _wrong_rank(self, position: int, actual: Spec) -> Error:
        spec = self.specs[position]
        fits = len(actual.shape) == len(spec.shape) - 1 and all(
            not isinstance(want, int) or want == got
            for want, got in zip(spec.shape[1:], actual.shape, strict=True)
        )
        return InputError(
            f"input {self.names[position]!r} must have shape {shape_text(spec.shape)}, "
            f"but has {shape_text(actual.shape)}",
            "The batch dimension is missing: add a first axis, as in x[None]." if fits else "",
        )

    def _wrong_size(
        self,
        position: int,
        axis: int,
        term: Term,
        given: Sequence[Spec],
        sizes: Sizes,
        sources: dict[str, tuple[int, int]],
    ) -> Error:
        """The error for an axis that doesn't fit. `sources` has the axis that set each symbol."""
        spec, actual = self.specs[position], given[position]
        if isinstance(term, int):
            return InputError(
                f"input {self.names[position]!r} must have shape {shape_text(spec.shape)}, "
                f"but has {shape_text(actual.shape)}",
                f"Axis {axis} was fixed at {term} by export. To change it, use `pt2 edit resize`, "
                "or export with dynamic_shapes.",
            )
        ties = [
            f"{name} = {sizes[name]} from {self._place(*sources[name])}"
            for name in sorted(symbols(term) & sources.keys())
        ]
        wanted = evaluate(term, sizes) if ties else f"of the form {term}"
        return InputError(
            f"{self._place(position, axis)} must be {wanted}, but is {_terms(actual)[axis]}",
            f"Its size is {term}, with {' and '.join(ties)}." if ties else "",
        )

    def _out_of_range(
        self,
        term: Term,
        size: int,
        low: int | None,
        high: int | None,
        sources: dict[str, tuple[int, int]],
    ) -> Error:
        dims = [(position, axis) for position, axis, own in self.dims if str(own) == str(term)]
        dims += [sources[name] for name in sorted(symbols(term))]
        place = self._place(*dims[0]) if dims else str(term)
        bound = f"at least {low}" if low is not None and size < low else f"at most {high}"
        return InputError(
            f"{place} must be {bound}, but is {size}", "That is the range that it was exported for."
        )

    def _failed_guard(self, guard: Term, given: Sequence[Spec], sizes: Sizes) -> Error:
        reads = [leaf for leaf in dict.fromkeys(leaves(guard)) if isinstance(leaf, InputProperty)]
        values = [
            f"{self.readable(leaf)} is {self._property(leaf, given, sizes)}" for leaf in reads
        ]
        return InputError(
            f"the inputs break the guard {self.readable(guard)}: {' and '.join(values)}",
            "Export recorded only the path that the model takes when this holds.",
        )


def _terms(spec: Spec) -> tuple[Term, ...]:
    """A tensor's sizes, or the value of an integer input."""
    return (spec.value,) if spec.kind == "int" and spec.value is not None else spec.shape


def _within(size: int, low: int | None, high: int | None) -> bool:
    return (low is None or size >= low) and (high is None or size <= high)


def _unify(term: Term, size: Number, sizes: Sizes) -> bool:
    """Whether the term can equal the size. Solves for one unknown in a linear term."""
    if isinstance(term, Symbol) and type(size) is int:
        return sizes.setdefault(term.name, size) == size
    known = evaluate(term, sizes)
    unknown = symbols(known)
    if len(unknown) != 1:
        return bool(unknown) or known == size
    (name,) = unknown
    at_1, at_2, at_3 = (evaluate(known, {name: trial}) for trial in (1, 2, 3))
    if not (isinstance(at_1, int) and isinstance(at_2, int)):
        return True
    slope = at_2 - at_1
    if slope == 0 or at_3 != at_2 + slope:
        return True
    steps, remainder = divmod(size - at_1, slope)
    if remainder == 0:
        sizes[name] = steps + 1
    return remainder == 0


# Which input a guard means by a path such as `L['batch'].mask`.
#
# A guard follows `forward`'s signature and each container's own way of naming its children. The
# file's call structure has only the call, and for a registered class it may have no names at all.


BY_POSITION = "flat_args"  # Strict export writes `L['flat_args'][2]` for the third input.
Path = tuple[Key, ...]


def input_position(program: Program, path: Path) -> int | None:
    """The input's place among the user inputs, or None if the file doesn't settle it."""
    root, rest = path[0], path[1:]
    arguments = list(program.arguments)
    spellings = [path]
    if rest:
        is_index = isinstance(rest[0], int) and rest[0] >= 0
        if root == BY_POSITION and is_index and rest[0] < len(program.input_paths):
            return int(rest[0])
        spellings += [(f"{root}_{rest[0]}", *rest[1:]), rest]  # *args, **kwargs
        if is_index and rest[0] < len(arguments):
            spellings.append((arguments[rest[0]], *rest[1:]))
    for argument, *steps in spellings:
        if argument in program.arguments:
            reached = _leaves(program.arguments[argument], tuple(steps), (argument,))
            if positions := [program.input_paths.index(leaf) for leaf in reached]:
                return _settled(program, positions, (argument, *steps))
    return None


def _leaves(tree: Tree, steps: Path, taken: Path) -> Iterator[Path]:
    """Every leaf that the steps may lead to. An unknown name in a class may be any child's."""
    if tree.type is None or not steps:
        if tree.type is None and not steps:
            yield taken
        return
    step, children = steps[0], list(tree.items())
    options = [(key, child) for key, child in children if key == step]
    options = options or [(key, child) for key, child in children if _spells(step, key)]
    if not options and (tree.type == NAMED_TUPLE or tree.type not in BUILT_IN):
        is_index = isinstance(step, int) and 0 <= step < len(children)
        options = [children[step]] if is_index else children
    for key, child in options:
        yield from _leaves(child, steps[1:], (*taken, key))


def _spells(step: Key, key: Key) -> bool:
    """A key that is no literal reaches us as its `repr`, such as `<Side.LEFT: 1>`."""
    if isinstance(step, tuple) and isinstance(key, tuple) and len(step) == len(key):
        return all(a == b or _spells(a, b) for a, b in zip(step, key, strict=True))
    if not isinstance(step, str):
        return False
    if not (member := ENUM_MEMBER.fullmatch(step)):
        return step in (repr(key), literal_key(key))
    if isinstance(key, EnumKey):
        return (member["kind"], member["name"]) == (key.class_name, key.name)
    return repr(key) in (step, member["value"])  # An IntEnum is saved as its value.


def _settled(program: Program, positions: list[int], path: Path) -> int | None:
    """One of several inputs: any, if a guard can't tell them apart, or else by its name.

    Export names each input after its path, and numbers the names that would clash.
    """
    specs = [port.spec for port in program.inputs]
    if all(specs[position] == specs[positions[0]] for position in positions):
        return positions[0]
    names = [b.target for b in program.input_bindings if b.role is Role.USER_INPUT]
    wanted = re.sub(r"[^a-zA-Z0-9]", "_", "_".join(map(str, path))).lower()
    named = [p for p in positions if re.fullmatch(rf"{wanted}(_\d+)?", names[p])]
    return named[0] if len(named) == 1 else None
