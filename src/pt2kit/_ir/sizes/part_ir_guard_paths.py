"""Which input a guard means by a path such as `L['batch'].mask`.

A guard follows `forward`'s signature and each container's own way of naming its children. The
file's call structure has only the call, and for a registered class it may have no names at all.
"""

import re
from collections.abc import Iterator

from pt2kit._ir.sizes.expressions import ENUM_MEMBER
from pt2kit._ir.program import Program
from pt2kit._ir.tree import BUILT_IN, NAMED_TUPLE, EnumKey, Key, Tree, literal_key
from pt2kit._ir.weights import Role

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
