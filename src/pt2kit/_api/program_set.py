"""Spreads a request over the programs of an archive."""

import dataclasses
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import (
    TYPE_CHECKING,
    Concatenate,
    ParamSpec,
    Protocol,
    TypeAlias,
    TypeVar,
    cast,
    overload,
)

from pt2kit._api.load import load, load_all
from pt2kit._archive.reader import DEFAULT_NAME
from pt2kit._archive.source import Loadable
from pt2kit._errors import Error, InputError, NotFoundError, did_you_mean, listing
from pt2kit._ir.graph.state import mutated_weights
from pt2kit._ir.program import Program
from pt2kit._ir.select import selection
from pt2kit._ir.select.addresses import parse_selector
from pt2kit._ir.select.selection import Selectors

if TYPE_CHECKING:
    from pt2kit._runtime.containers import Inputs


K = TypeVar("K")
T = TypeVar("T")
P = ParamSpec("P")
Loadables: TypeAlias = Loadable | Mapping[str, Loadable]
OneOrMore: TypeAlias = Program | dict[str, Program]


class _Edit(Protocol[P]):
    @overload
    def __call__(self, program: Loadable, *args: P.args, **kwargs: P.kwargs) -> Program: ...
    @overload
    def __call__(
        self, program: Mapping[str, Loadable], *args: P.args, **kwargs: P.kwargs
    ) -> dict[str, Program]: ...


def typed_by_source(edit: Callable[Concatenate[Loadables, P], OneOrMore]) -> _Edit[P]:
    """Tells a type checker that an edit gives a dict for a dict, and else one program.

    It can't see into a file, so typed code passes `load_all(path)` for an archive of several.
    """
    return cast(_Edit[P], edit)


class ProgramSet:
    """`all` has the source's programs by name, and `picked` the one that was named, or all."""

    def __init__(self, source: Loadables, name: str | None = None) -> None:
        if isinstance(source, Mapping):
            self.all = {own: _named(load(item), own) for own, item in source.items()}
        else:
            self.all = load_all(source)
        self._is_lone = len(self.all) == 1 and not isinstance(source, Mapping)
        if not self.all:
            raise InputError("the dict holds no program")
        if name is not None and name not in self.all:
            raise NotFoundError(
                f"there is no program {name!r}",
                f"{did_you_mean(name, self.all)}Choose from {listing(self.all)}.",
            )
        self.picked = self.all if name is None else {name: self.all[name]}

    def shares(
        self, wishes: Iterable[T], look_up: Callable[[Program, T], object]
    ) -> dict[str, list[T]]:
        """For each picked program, the wishes for which `look_up` raises no NotFoundError.

        A selector or a name may belong to one program only, but it must belong to some.
        """
        if len(self.picked) == 1:
            return {name: list(wishes) for name in self.picked}
        found: dict[str, list[T]] = {name: [] for name in self.picked}
        for wish in wishes:
            misses = []
            for name, program in self.picked.items():
                try:
                    look_up(program, wish)
                    found[name].append(wish)
                except NotFoundError as error:
                    misses.append(error)
            if len(misses) == len(self.picked):
                raise misses[0]
        return found

    def selectors(self, selectors: Selectors) -> dict[str, list[str]]:
        return self.shares(selection.as_tuple(selectors), look_up_selector)

    def sizes(self, dims: Mapping[K, T]) -> dict[str, dict[K, T]]:
        """The same for sizes, which are keyed `input:axis`."""

        def look_up(program: Program, key: K) -> None:
            name = key[0] if isinstance(key, tuple) else str(key).rpartition(":")[0] or key
            if name not in program.user_inputs:
                raise NotFoundError(f"no program has an input {name!r}")

        shares = self.shares(dims, look_up)
        return {name: {key: dims[key] for key in keys} for name, keys in shares.items()}

    def shared_state(self) -> set[Hashable]:
        """The storages that several programs hold and some write, such as a cache."""
        if len(self.all) == 1:
            return set()
        written = {p.weights[n].storage for p in self.all.values() for n in mutated_weights(p)}
        holders = [{weight.storage for weight in p.weights.values()} for p in self.all.values()]
        return {own for own in written if sum(own in held for held in holders) > 1}

    def shared_ports(self) -> set[str]:
        """The names that one program gives and another takes, such as an encoder's states."""
        pairs = itertools.permutations(self.all.values(), 2)
        return {name for a, b in pairs for name in a.user_outputs if name in b.user_inputs}

    def edited(self, edit: Callable[[Program], Program]) -> OneOrMore:
        """All the programs, with the picked ones edited. A lone program comes as itself."""
        result, shared = dict(self.all), self.shared_state()
        for name, program in self.picked.items():
            with self.naming(name):
                result[name] = edit(program)
                _require_still_shared(program, result[name], shared)
        return next(iter(result.values())) if self._is_lone else result

    @contextmanager
    def naming(self, name: str) -> Iterator[None]:
        """An error within the block says which program it is about."""
        try:
            yield
        except Error as error:
            if len(self.all) > 1:
                error.message = f"in the program {name!r}, {error.message}"
            raise


def look_up_selector(program: Program, text: str) -> object:
    selector = parse_selector(text)
    if selector.kind in selection.CALL_KINDS and "#" not in text:
        return selection.select_calls(program, selector)
    return selection.select(program, text)


def _named(program: Program, name: str) -> Program:
    return program if program.name == name else dataclasses.replace(program, name=name)


def _require_still_shared(old: Program, new: Program, shared: set[Hashable]) -> None:
    for name in old.weights.keys() & new.weights.keys() if shared else ():
        storage = old.weights[name].storage
        if storage in shared and new.weights[name].storage != storage:
            raise InputError(
                f"the edit would give it its own copy of {name!r}, which the programs share and "
                "write to",
                "Leave the module that holds it as it is, or pack the programs separately.",
            )


def programs_in(source: Loadables, trust: bool = False) -> dict[str, Program]:
    """By name, with the main one first."""
    if isinstance(source, Mapping):
        programs = {name: load(own, trust=trust) for name, own in source.items()}
    else:
        programs = load_all(source, trust=trust)
    return {name: programs[name] for name in sorted(programs, key=lambda n: n != DEFAULT_NAME)}


def taker(programs: Mapping[str, Program], inputs: "Inputs | None" = None) -> str:
    """The program that the user's inputs or dataset are for. The others run on their samples."""
    from pt2kit._data.decoder import ENCODER
    from pt2kit._runtime.inputs import flat_inputs

    if inputs is None or not inputs.is_given:
        return ENCODER if ENCODER in programs else next(iter(programs))
    for name, program in programs.items():
        try:
            flat_inputs(program, inputs)
        except InputError:
            continue
        return name
    return next(iter(programs))  # Its error says what doesn't fit.
