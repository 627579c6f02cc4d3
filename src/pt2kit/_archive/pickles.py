"""Reads a pickle into inert records. It imports nothing and calls nothing."""

from __future__ import annotations

import pickletools
import warnings
from typing import Any

from msgspec import Struct, field

from pt2kit._errors import damaged, unsupported


class Global(Struct, frozen=True):
    name: str


class Persistent(Struct, eq=False):
    """A reference to something outside the pickle: for torch, a storage."""

    id: Any


class Record(Struct, eq=False):
    """What real unpickling would have built by `maker(*args)`, then filled in.

    A dict is a record too, so that no key from the file is ever hashed.
    """

    maker: str
    args: tuple[Any, ...] = ()
    state: Any = None
    pairs: list[tuple[Any, Any]] = field(default_factory=list)
    items: list[Any] = field(default_factory=list)

    def fields(self) -> dict[Any, Any]:
        """The entries that have simple keys."""
        return {key: value for key, value in self.pairs if isinstance(key, str | int | float)}


DICT = "builtins.dict"
_LITERALS = frozenset(
    """INT BININT BININT1 BININT2 LONG LONG1 LONG4 FLOAT BINFLOAT STRING BINSTRING SHORT_BINSTRING
    UNICODE BINUNICODE SHORT_BINUNICODE BINUNICODE8 BINBYTES SHORT_BINBYTES BINBYTES8 BYTEARRAY8
    """.split()
)
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}


def read_pickle(data: bytes, names: list[str] | None = None) -> object:
    """The pickle's value. Each global is appended to `names` when met, also if reading fails."""
    machine = _Machine([] if names is None else names)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for opcode, argument, _ in pickletools.genops(data):
                machine.step(opcode.name, argument)
        return machine.stack.pop()
    except (ValueError, LookupError, TypeError, OverflowError) as error:
        raise damaged(f"a pickle can't be read: {str(error)[:200]}") from None


class _Machine:
    def __init__(self, names: list[str]) -> None:
        self.stack: list[Any] = []
        self._marks: list[list[Any]] = []
        self._memo: dict[int, Any] = {}
        self._names = names

    def step(self, opcode: str, argument: Any) -> None:
        if opcode in _LITERALS:
            self.stack.append(argument)
        elif opcode in _CONSTANTS:
            self.stack.append(_CONSTANTS[opcode])
        elif opcode in ("PUT", "BINPUT", "LONG_BINPUT", "MEMOIZE"):
            self._memo[len(self._memo) if argument is None else argument] = self.stack[-1]
        elif opcode == "MARK":
            self._marks.append(self.stack)
            self.stack = []
        elif opcode == "POP":
            self.stack.pop()
        elif opcode == "POP_MARK":
            self._marked()
        elif opcode not in ("PROTO", "FRAME", "STOP") and not self._fill(opcode):
            value = self._make(opcode, argument)
            self.stack.append(value)

    def _make(self, opcode: str, argument: Any) -> object:
        """The value that an opcode pushes. A call becomes a `Record` of it, and is never made."""
        match opcode:
            case "GET" | "BINGET" | "LONG_BINGET":
                return self._memo[argument]
            case "DUP":
                return self.stack[-1]
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                return tuple(self._take(int(opcode[-1])))
            case "TUPLE":
                return tuple(self._marked())
            case "EMPTY_LIST" | "EMPTY_SET":
                return []
            case "LIST" | "FROZENSET":
                return self._marked()
            case "EMPTY_DICT":
                return Record(DICT)
            case "DICT":
                return Record(DICT, pairs=_pairs(self._marked()))
            case "GLOBAL":
                return self._global(*argument.split(" ", 1))
            case "STACK_GLOBAL":
                return self._global(*self._take(2))
            case "BINPERSID":
                return Persistent(self.stack.pop())
            case "REDUCE" | "NEWOBJ":
                return _record(*self._take(2))
            case "NEWOBJ_EX":
                return _record(*self._take(3)[:2])
            case "INST":
                return _record(self._global(*argument.split(" ", 1)), tuple(self._marked()))
            case "OBJ":
                maker, *args = self._marked()
                return _record(maker, tuple(args))
        raise unsupported(f"the pickle opcode {opcode}")

    def _fill(self, opcode: str) -> bool:
        if opcode in ("APPEND", "APPENDS", "ADDITEMS"):
            items = self._take(1) if opcode == "APPEND" else self._marked()
            target = self.stack[-1]
            (target if type(target) is list else self._top().items).extend(items)
        elif opcode in ("SETITEM", "SETITEMS"):
            pairs = _pairs(self._take(2) if opcode == "SETITEM" else self._marked())
            self._top().pairs += pairs
        elif opcode == "BUILD":
            state = self.stack.pop()
            self._top().state = state
        else:
            return False
        return True

    def _top(self) -> Record:
        if not isinstance(self.stack[-1], Record):
            raise TypeError("it fills something that is not an object")
        return self.stack[-1]

    def _take(self, count: int) -> list[object]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def _marked(self) -> list[object]:
        items, self.stack = self.stack, self._marks.pop()
        return items

    def _global(self, module: object, name: object) -> Global:
        if not isinstance(module, str) or not isinstance(name, str):
            raise TypeError("a global's name is computed")
        # A dotted name walks attributes, which can lead out of the module that it starts in.
        self._names.append(f"{module}:{name}" if "." in name else f"{module}.{name}")
        return Global(self._names[-1])


def _record(maker: object, args: object) -> Record:
    if not isinstance(args, tuple):
        raise TypeError("a call's arguments are not a tuple")
    return Record(maker.name if isinstance(maker, Global) else "<computed>", args)


def _pairs(items: list[object]) -> list[tuple[object, object]]:
    return list(zip(items[::2], items[1::2], strict=True))
