"""Selectors to the tensors that they pick in a program."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import TypeAlias

from msgspec import Struct, structs

from pt2kit._errors import NotFoundError, did_you_mean, listing
from pt2kit._ir.calls.ambiguity import Doubt, input_doubt, is_unpacked_first, output_doubt
from pt2kit._ir.calls.boundary import inputs_of, outputs_of
from pt2kit._ir.calls.call_records import call_records
from pt2kit._ir.calls.call_tree import Call
from pt2kit._ir.graph.attention import attentions, is_fused
from pt2kit._ir.graph.flow import Scope
from pt2kit._ir.graph.nodes import Ref
from pt2kit._ir.program import Program
from pt2kit._ir.select.addresses import Address, Selector, escape, parse_selector, value_address

Selectors: TypeAlias = str | Iterable[str]


class Target(Struct, frozen=True):
    """One address: the flow's `value`, as it is after the step `time` (-1 is before all).

    `kind` is `value`; `input`, for a value as one call sees it; `softmax`, for probabilities that
    the graph holds; or `fused`, for those inside the attention operator that defines `value`.
    `doubt` says why the address may stand for another tensor than `value`.
    """

    address: str
    value: str
    time: int
    kind: str = "value"
    call: Call | None = None
    doubt: Doubt | None = None
    scope: Scope | None = None  # for a subgraph's input, which is seen when that is entered

    @property
    def guessed(self) -> bool:
        return self.doubt is not None


def select(program: Program, picks: Selectors, skip: Selectors = ()) -> tuple[Target, ...]:
    """The targets of `picks` less those of `skip`, in order of execution."""
    picked, skipped = as_tuple(picks), as_tuple(skip)

    def resolve() -> tuple[Target, ...]:
        found = {target: None for text in picked for target in _resolve(program, text)}
        for selector in map(parse_selector, skipped):
            # Skipping a call by name drops all that was picked from it.
            whole = selector.kind in CALL_KINDS and "#" not in selector.text
            calls = set(select_calls(program, selector)) if whole else set()
            gone = set() if whole else set(_resolve(program, selector.text))
            found = {t: None for t in found if t not in gone and t.call not in calls}
        return tuple(sorted(found, key=execution_order))

    return program.memo(("select", picked, skipped), resolve)


def as_tuple(selectors: Selectors | None) -> tuple[str, ...]:
    if selectors is None:
        return ()
    texts = tuple(selectors) if isinstance(selectors, Iterable) else (selectors,)
    for text in texts:
        if not isinstance(text, str):
            parse_selector(text)
    return (selectors,) if isinstance(selectors, str) else texts


CALL_KINDS = ("module", "type", "depth", "is")


def select_calls(program: Program, selector: Selector) -> list[Call]:
    """The calls that a module, `type:`, `depth:` or `is:` selector picks."""
    calls = program.calls
    if selector.kind == "type":
        found = [c for c in calls.all if any(map(selector.matches, (c.short_class, c.class_name)))]
    elif selector.kind == "depth":
        found = [call for call in calls.all if selector.matches(str(call.depth))]
    elif selector.kind == "is":
        found = [call for call in calls.all if not call.children]
    elif selector.is_exact:
        found = calls.by_path.get(selector.name, [])
    else:
        found = [call for call in calls.all if selector.matches(call.path)]
    numbered = [call for call in found if selector.call in (None, call.index)]
    if not found:
        numbered = [call for _, _, call in _by_alias(program, selector)]
    # A model with no submodules has nothing for the default selector, and that is no mistake.
    if not numbered and (selector.kind, selector.pattern, selector.call) != ("module", "**", None):
        raise _no_call(program, selector, found)
    return numbered


def _by_alias(program: Program, selector: Selector) -> list[tuple[str, int, Call]]:
    """For a selector that matches only modules' other names: each name, number and call."""
    if selector.kind != "module" or any(map(selector.matches, program.calls.by_path)):
        return []
    return [
        (name, index, call)
        for name, calls in aliased_calls(program).items()
        for index, call in enumerate(calls)
        if selector.matches(name) and selector.call in (None, index)
    ]


def silent_modules(program: Program, picks: Selectors) -> tuple[str, ...]:
    """The modules that the selectors name, but that left no node."""
    selectors = [s for s in map(parse_selector, as_tuple(picks)) if s.kind == "module"]
    if not selectors:
        return ()
    silent = [path for path in program.calls.silent if any(s.matches(path) for s in selectors)]
    return tuple(path for path in silent if path not in aliased_calls(program))


def execution_order(target: Target) -> tuple[int, int, int]:
    """Hooks fire innermost first on the way out, and outermost first on the way in."""
    depth = target.call.depth if target.call else 0
    if target.kind == "input":
        return (target.time, 2, depth)
    return (target.time, 1 if target.call else 0, -depth)


def _resolve(program: Program, text: str) -> list[Target]:
    selector = parse_selector(text)
    if selector.kind not in CALL_KINDS:
        return _value_targets(program, selector)
    calls = select_calls(program, selector)
    found = [target for call in calls for target in call_targets(program, call, selector)]
    if aliases := _by_alias(program, selector):
        found = [
            _under_alias(program, target, name, index)
            for name, index, call in aliases
            for target in call_targets(program, call, selector)
        ]
    if calls and not found:
        raise _no_tensor(program, selector, calls[0])
    return found


def _under_alias(program: Program, target: Target, name: str, index: int) -> Target:
    address = structs.replace(Address.parse(target.address), name=name, call=index)
    doubt = target.doubt
    if not doubt and may_be_tied_only(program, name):
        doubt = Doubt("the module left no node, and may only share its weight with one that did")
    return structs.replace(target, address=str(address), doubt=doubt)


def call_targets(program: Program, call: Call, selector: Selector) -> Iterator[Target]:
    if selector.side == "probs":
        yield from _probabilities(program, call, selector)
        return
    is_input = selector.side == "in"
    side = inputs_of(program, call) if is_input else outputs_of(program, call)
    time = call.steps[0].index - 1 if is_input else call.steps[-1].index
    doubt = input_doubt(program, call) if is_input else output_doubt(program, call)
    for position, value in enumerate(side.values):
        if selector.position in (None, position):
            own = doubt
            if doubt and not is_input and position == 0 and is_unpacked_first(program, call):
                own = None
            if call.index_varies and not own:
                own = Doubt("the number of the call depends on which branches ran before it")
            address = Address("module", call.path, call.index, selector.side, position)
            kind = "input" if is_input else "value"
            yield Target(str(address), value, time, kind, call, own)


def _probabilities(program: Program, call: Call, selector: Selector) -> Iterator[Target]:
    known = attentions(program)
    steps = [step for step in call.steps if step.index in known]
    own = any(program.calls.owners[step.index] is call for step in steps)
    if len(steps) == 1 or own or (steps and selector.is_exact):
        value = known[steps[0].index]
        kind = "fused" if is_fused(steps[0]) else "softmax"
        time = defined_at(program, value)
        doubt = Doubt("the call holds several attentions", True) if len(steps) > 1 else None
        yield Target(
            str(Address("module", call.path, call.index, "probs")), value, time, kind, call, doubt
        )


def runs_once(program: Program, target: Target) -> bool:
    """Whether the target lies outside every branch and loop."""
    scopes = [program.flow.values[target.value].scope, target.scope or program.flow.root]
    scopes += [target.call.steps[-1].scope] if target.call else []
    return all(scope.runs_once for scope in scopes)


def defined_at(program: Program, value: str) -> int:
    step = program.flow.values[value].step
    return step.index if step else -1


def _value_targets(program: Program, selector: Selector) -> list[Target]:
    """The targets of a `%`, `op:`, `weight:`, `input:` or `output:` selector.

    An output is seen after the last step, a subgraph's input on entry, and any other when made.
    """
    flow = program.flow
    if selector.kind == "op":
        return _operator_targets(program, selector)
    if selector.kind == "value":
        prefix, table = "%", flow.synonyms
    elif selector.kind == "weight":
        prefix, table = "weight:", weight_values(program)
    else:
        ports = program.user_inputs if selector.kind == "input" else program.user_outputs
        prefix = f"{selector.kind}:"
        table = {name: flow.root.names[v.name] for name, v in ports.items() if isinstance(v, Ref)}
    names = [selector.name] if selector.is_exact else list(filter(selector.matches, table))
    if selector.kind == "value" and selector.name not in table and selector.is_exact:
        # A node that returns a tuple has a name of its own, which stands for its elements.
        names = [
            v
            for s in flow.steps
            if s.scope.prefix + s.node.name == selector.name
            for v in s.defines
        ]

    def target(name: str) -> Target:
        scope = flow.parameters.get(name) if selector.kind == "value" else None
        if scope and scope.step:
            time = (scope.steps[0] if scope.steps else scope.step).index - 1
        else:
            time = (
                len(flow.steps) - 1
                if selector.kind == "output"
                else defined_at(program, table[name])
            )
        return Target(str(Address(selector.kind, name)), table[name], time, scope=scope)

    found = [target(name) for name in names if name in table]
    if not found:
        near = did_you_mean(selector.text, (prefix + name for name in table))
        raise NotFoundError(
            f"no {selector.kind} matches {selector.text!r}",
            near or f"The program has {listing(table)}.",
        )
    return found


def weight_values(program: Program) -> dict[str, str]:
    """The flow's value for each weight. Some files give tied weights just one input."""
    names, weights = program.flow.root.names, program.weights
    values = {weights[name].identity: names[value] for value, name in program.weight_inputs.items()}
    return {name: values[w.identity] for name, w in weights.items() if w.identity in values}


def _operator_targets(program: Program, selector: Selector) -> list[Target]:
    """The values of the matching nodes. A bare name, such as `add`, matches `add_` too."""

    def spellings(target: str, op: str) -> tuple[str, ...]:
        namespace = target.partition(".")[0]
        bare = "__" + op[3:] if op.startswith("__i") and op.endswith("__") else op
        return (op, bare.strip("_"), target, f"{namespace}.{op}", f"{namespace}.{op.rstrip('_')}")

    steps = program.flow.steps
    ops = {step.node.target: step.node.op for step in steps}
    picked = {t for t, op in ops.items() if any(map(selector.matches, spellings(t, op)))}
    found = [
        Target(value_address(name), name, step.index)
        for step in steps
        if step.node.target in picked
        for name in step.defines
    ]
    if not found:
        hint = did_you_mean(selector.text, {f"op:{op}" for op in ops.values()})
        if "softmax" in selector.pattern and attentions(program):
            hint = "Attention is fused here: select '**#probs' for its probabilities.  "
        raise NotFoundError(
            f"no operator matches {selector.text!r}", f"{hint}`pt2 inspect --ops` lists them."
        )
    return found


def _no_call(program: Program, selector: Selector, unnumbered: list[Call]) -> NotFoundError:
    """The error for a selector that picks no call, with the likeliest reason and a near miss."""
    calls, text = program.calls, selector.text
    where = f"`pt2 inspect {program.origin.path or 'FILE'}` lists the modules."
    if unnumbered:
        addresses = listing(f"{escape(call.path)}@{call.index}" for call in unnumbered)
        return NotFoundError(f"no call matches {text!r}", f"The calls are {addresses}.")
    if selector.kind == "type":
        near = did_you_mean(text, {f"type:{call.short_class}" for call in calls.all})
        return NotFoundError(f"no module matches {text!r}", near + where)
    if silent := silent_modules(program, text):
        return NotFoundError(
            f"the module {listing(silent)} left no node in the graph",
            "It returned its input unchanged (as nn.Identity does), was never called, or ran "
            "where export records no modules. Select the module before it.",
        )
    if selector.is_exact and any(path.startswith(selector.name + ".") for path in calls.by_path):
        return NotFoundError(
            f"the module {selector.name!r} has no call of its own in the graph",
            f"Select what it holds, with {selector.pattern + '.*'!r}.",
        )
    suffix = text[text.rindex(selector.pattern) + len(selector.pattern) :]
    paths = [escape(path) for path in calls.by_path]
    endings = [path for path in paths if path.endswith("." + selector.pattern)]
    near = f"Did you mean {'**.' + text!r}?  " if endings else ""
    if "*" in selector.pattern:
        paths = list({path.rpartition(".")[0] + ".*" for path in paths if "." in path})
    near = near or did_you_mean(text, (path + suffix for path in paths))
    return NotFoundError(f"no module matches {text!r}", near + where)


def _no_tensor(program: Program, selector: Selector, call: Call) -> NotFoundError:
    if selector.side == "probs":
        holders = {program.calls.owners[index].address: None for index in attentions(program)}
        return NotFoundError(
            f"{selector.text!r} holds no attention",
            f"Attention is in {listing(holders, 4)}." if holders else "The program has none.",
        )
    side = inputs_of(program, call) if selector.side == "in" else outputs_of(program, call)
    return NotFoundError(
        f"no tensor matches {selector.text!r}: the file shows {len(side.values)} "
        f"{selector.side}put tensor(s) for {call.address!r}",
        "A tensor that nothing went on to use may not be in the file.",
    )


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
