"""pt2kit.extract, pt2kit.expose and pt2kit.rename"""

from collections.abc import Callable, Mapping

from pt2kit._api.program_set import Loadables, OneOrMore, ProgramSet, typed_by_source
from pt2kit._edit import expose as exposing
from pt2kit._edit import rename as renaming
from pt2kit._edit.extract import extract_between, extract_call
from pt2kit._edit.rebuild import report_moves
from pt2kit._errors import InputError, listing
from pt2kit._ir.calls.ambiguity import notify_of_guesses, output_doubt
from pt2kit._ir.calls.call_tree import Call
from pt2kit._ir.program import Program
from pt2kit._ir.select import selection
from pt2kit._ir.select.addresses import parse_selector
from pt2kit._ir.select.selection import Selectors


@typed_by_source
def extract(
    program: Loadables,
    module: str | None = None,
    args: object = None,
    kwargs: Mapping[str, object] | None = None,
    *,
    start: Selectors = (),
    end: Selectors = (),
    name: str | None = None,
) -> OneOrMore:
    """Cut out one module call, or all between two sets of addresses.

    Args:
        program: Anything that `load` takes, or `{name: program}`.
        module: The selector of one module call. Give this, or else `start` and `end`.
        args: Inputs for the whole program. By default, its own samples.
        kwargs: As for `run`.
        start: The addresses to begin at. By default, the program's inputs.
        end: The addresses to end at. By default, the program's outputs.
        name: Which of several programs to cut. By default, all that have the part.

    Returns:
        The part as a `Program`. Its sample inputs are what it was given when the whole ran.
        Several programs come as a dict, in which those without the part are unchanged.

    Raises:
        NotFoundError: A selector picks nothing.
        InputError: `module` picks several modules, or the part can't stand alone.

    Example:
        block = pt2kit.extract("model.pt2", "layers.1")
    """
    return extract_all(ProgramSet(program, name), module, start, end, lambda _: (args, kwargs))


def extract_all(
    programs: ProgramSet,
    module: str | None,
    start: Selectors,
    end: Selectors,
    inputs_for: Callable[[Program], tuple[object, Mapping[str, object] | None]],
) -> OneOrMore:
    if (module is None) == (not start and not end):
        raise InputError("give either a module, or the addresses to start and end at")
    wanted = [module] if module else [*selection.as_tuple(start), *selection.as_tuple(end)]
    shares = programs.selectors(wanted)

    def part_of(own: Program) -> Program:
        return _part(own, module, start, end, *inputs_for(own)) if shares[own.name] else own

    return programs.edited(part_of)


def _part(
    program: Program,
    module: str | None,
    start: Selectors,
    end: Selectors,
    args: object,
    kwargs: Mapping[str, object] | None,
) -> Program:
    if module is None:
        ends = selection.select(program, end or "output:*")
        starts = selection.select(program, start)
        notify_of_guesses("cutting at", ((t.address, t.doubt) for t in (*starts, *ends)))
        part = extract_between(program, starts, ends)
    else:
        call = _one_call(program, module)
        notify_of_guesses("extracting", [(call.address, output_doubt(program, call))])
        part = extract_call(program, call)
    has_inputs = args is not None or kwargs is not None or program.read_samples() is not None
    if not has_inputs or not all(weight.has_data for weight in program.weights.values()):
        return part.program
    from pt2kit._runtime.containers import Inputs
    from pt2kit._runtime.probes.capture import with_samples

    return with_samples(program, part, Inputs(args, kwargs))


def _one_call(program: Program, module: str) -> Call:
    selector = parse_selector(module)
    if selector.kind not in selection.CALL_KINDS or "#" in module.replace("\\#", ""):
        raise InputError(f"{module!r} is not a module call", "For values, give the start and end.")
    calls = selection.select_calls(program, selector)
    if len({call.path for call in calls}) != 1:
        addresses = listing(call.address for call in calls)
        raise InputError(f"{module!r} picks {len(calls)} calls, not one", f"They are {addresses}.")
    return calls[0]


@typed_by_source
def expose(
    program: Loadables, select: Selectors, *, skip: Selectors = (), name: str | None = None
) -> OneOrMore:
    """Make inner tensors outputs, so that any runtime gives the values that `capture` does.

    Args:
        program: Anything that `load` takes, or `{name: program}`.
        select: The selectors of the tensors.
        skip: The selectors of what to leave out.
        name: Which of several programs to edit. By default, all.

    Returns:
        A new `Program`, which returns `(original_output, {address: tensor})`. Several programs
        come as a dict, in which those that have none of the tensors are unchanged.

    Raises:
        NotFoundError: A selector picks nothing.
        InputError: A tensor lies inside a branch or loop, or the graph is a joint one.

    Example:
        output, tensors = pt2kit.run(pt2kit.expose("model.pt2", "layers.*"))
    """
    programs = ProgramSet(program, name)
    picks, skips = programs.selectors(select), programs.selectors(skip)

    def exposed(own: Program) -> Program:
        if any(picks.values()) and not picks[own.name]:
            return own
        return exposing.expose(own, picks[own.name], skip=skips[own.name])

    return programs.edited(exposed)


@typed_by_source
def rename(
    program: Loadables,
    names: Mapping[str, str],
    *,
    like: Loadables | None = None,
    report: Callable[[str, dict[str, str]], object] | None = None,
    name: str | None = None,
) -> OneOrMore:
    """Rename inputs, outputs or values.

    Whatever held a new name moves to the next free numbered one, and a warning says so.

    Args:
        program: Anything that `load` takes, or `{name: program}`.
        names: The new name for each old one. `input:`, `output:` or `%` before an old name says
            which is meant.
        like: Another program, whose input names this one takes.
        report: In place of that warning, is called with a program's name and its moves, as
            `{old: new}`.
        name: Which of several programs to edit. By default, all.

    Returns:
        A new `Program`. Several come as a dict, and each has taken the names that are its own.

    Raises:
        NotFoundError: Nothing has an old name.
        InputError: A new name isn't valid.

    Example:
        renamed = pt2kit.rename("model.pt2", {"input_ids": "tokens"})
    """
    patterns = None if like is None else ProgramSet(like).all
    programs = ProgramSet(program, name)
    if not isinstance(names, Mapping):
        raise InputError("names must be a dict of old names to new ones")
    shares = programs.shares(names, lambda own, old: renaming.meaning_of(own, str(old)))

    def renamed(own: Program) -> Program:
        wanted = {old: names[old] for old in shares[own.name]}
        if patterns:  # Each program follows its namesake, or else the only one.
            pattern = patterns.get(own.name) or next(iter(patterns.values()))
            wanted = renaming.names_like(own, pattern) | wanted
        if not wanted:
            return own
        result, moves = renaming.rename_with_moves(own, wanted)
        if report:
            report(own.name, moves)
        else:
            report_moves(moves)
        return result

    return programs.edited(renamed)
