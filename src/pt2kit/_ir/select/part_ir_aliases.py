"""Modules that are registered under several names, of which the graph shows only some."""

from collections import defaultdict

from pt2kit._ir.calls.call_records import call_records
from pt2kit._ir.calls.call_tree import Call
from pt2kit._ir.program import Program


def aliased_calls(program: Program) -> dict[str, list[Call]]:
    """For each name that has no call of its own, the module's calls under its other names.

    `export` records the names. In a stock file, two names are one module if they hold the very
    same weights, and then so are their children.
    """

    def find() -> dict[str, list[Call]]:
        calls = program.calls
        others: dict[str, set[str]] = defaultdict(set)
        for record in call_records(program).values():
            for alias in record.aliases:
                others[alias].add(record.path)
        if not call_records(program):
            others.update(_by_weights(program))
        found = {}
        for name, paths in others.items():
            own = [call for call in calls.all if call.path in paths]
            # An embedding and a head may be tied, but are two modules.
            if name not in calls.by_path and len({call.class_name for call in own}) == 1:
                found[name] = own
        return found

    return program.memo("aliased calls", find)


def may_be_tied_only(program: Program, name: str) -> bool:
    """Whether all that makes `name` an alias is one weight, which two modules may share."""
    is_recorded = bool(call_records(program))
    parts = name.split(".")
    above = (".".join(parts[:count]) for count in range(1, len(parts) + 1))
    twins = _twins(program)
    return not is_recorded and all(len(_held(program)[p]) == 1 for p in above if p in twins)


def _held(program: Program) -> dict[str, frozenset[object]]:
    """The weights under each module, each with its name from there."""

    def find() -> dict[str, frozenset[object]]:
        held: dict[str, set[object]] = defaultdict(set)
        for name, weight in program.weights.items():
            parts = name.split(".")
            for count in range(1, len(parts)):
                held[".".join(parts[:count])].add((*parts[count:], weight.identity))
        return {path: frozenset(weights) for path, weights in held.items()}

    return program.memo("held weights", find)


def _twins(program: Program) -> dict[str, list[str]]:
    """Each module that holds just what others do, and all of those."""
    groups: dict[frozenset[object], list[str]] = defaultdict(list)
    for path, weights in _held(program).items():
        groups[weights].append(path)
    return {path: group for group in groups.values() if len(group) > 1 for path in group}


def _by_weights(program: Program) -> dict[str, set[str]]:
    others: dict[str, set[str]] = defaultdict(set)
    for path, group in _twins(program).items():
        for name in program.calls.listed:
            if name == path or name.startswith(f"{path}."):
                others[name].update(twin + name.removeprefix(path) for twin in group)
    return others
