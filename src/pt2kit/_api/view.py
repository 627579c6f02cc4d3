"""pt2kit.view"""

import os
import re
import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

from pt2kit._api.load import load
from pt2kit._archive.source import Loadable
from pt2kit._errors import InputError
from pt2kit._ir.program import Program
from pt2kit._ir.select.addresses import parse_selector
from pt2kit._report.page import overlays
from pt2kit._report.page.document import View
from pt2kit._report.page.outline import Outline, ProgramOutline, fold, modules_outline
from pt2kit._report.page.overlays import add_difference, add_lowering
from pt2kit._report.results.archives import Difference
from pt2kit._report.results.check import CheckReport
from pt2kit._report.results.comparison import Comparison
from pt2kit._report.results.lowering import LowerReport, RuntimeTable
from pt2kit._report.results.runs import Generation, NanOrigin, Profile

if TYPE_CHECKING:
    import torch

    from pt2kit._runtime.probes.capture import Trace

_Report = Profile | NanOrigin | Comparison | Difference | CheckReport | LowerReport | RuntimeTable
_MODULE_ADDRESS = re.compile(r"(?!%|[a-z]+:)(?:\\.|[^\\@#])+", re.DOTALL)


def view(
    program: "Loadable | torch.nn.Module | CheckReport | Comparison | None",
    result: "Trace | Generation | _Report | None" = None,
    *,
    name: str | None = None,
    tokens: Sequence[str | None] = (),
    image: "torch.Tensor | None" = None,
    facts: Mapping[str, str] | None = None,
    old: Loadable | None = None,
) -> View:
    """Draw a program as one HTML page, with a result laid over it.

    Args:
        program: Anything that `load` takes. What `check` or `compare` gave may also be passed
            alone or with its `nn.Module`, and is then laid over the tree of modules.
        result: What `capture`, `generate`, `profile`, `find_nan`, `compare` or `lower` gave for
            that program, or what `diff` gave with it as the second.
        name: Which of several programs in the archive.
        tokens: For a trace, the text of the first row's tokens, with None for padding. They label
            the attention maps, and the page then holds them. For a generation, those of the
            prompt and the new ones; by default the archive's tokenizer gives them.
        image: For a trace, the first row's image as `[channels, height, width]`, over which
            activations and their gradients are drawn. The page then holds it.
        facts: More lines for the model's panel, such as what the inputs were.
        old: For a diff, the first program. With it, what was removed is drawn where it ran.

    Returns:
        A `View`, which shows inline in a notebook and has `save(path)`.

    Raises:
        InputError: The result can't be shown over that program.

    Example:
        pt2kit.view("model.pt2", pt2kit.capture("model.pt2")).save("model.html")
    """
    if result is None and isinstance(program, CheckReport | Comparison):
        program, result = None, program
    outline = _outline(program, result, name)
    if isinstance(result, CheckReport):
        overlays.add_check(outline, result)
    elif isinstance(result, Comparison):
        overlays.add_comparison(outline, result)
    elif isinstance(result, Difference):
        drawn = cast(ProgramOutline, outline).program.name
        own = tuple(c for c in result.changes if c.program in ("", drawn) and c.what != "program")
        if others := {change.program for change in result.changes} - {"", drawn}:
            outline.page.facts.append(("other programs that differ", ", ".join(sorted(others))))
        is_one_of_several = any(change.program for change in own)
        old_name = drawn if is_one_of_several else name
        before = None if old is None else ProgramOutline(load(old, name=old_name))
        add_difference(outline, Difference(result.ok, own), before)
    elif isinstance(result, LowerReport | RuntimeTable):
        add_lowering(outline, result)
    elif isinstance(result, Profile):
        overlays.add_profile(outline, result)
    elif isinstance(result, NanOrigin):
        overlays.add_nan_origin(outline, result)
    elif isinstance(result, Generation):
        from pt2kit._interpret.trace_page import add_steps

        add_steps(outline, cast(ProgramOutline, outline).program, result, tokens)
    elif _is_a(result, "pt2kit._runtime.probes.capture", "Trace"):
        from pt2kit._interpret.trace_page import add_photo, add_trace

        captured, trace = cast(ProgramOutline, outline).program, cast("Trace", result)
        add_trace(outline, captured, trace, tokens)
        if image is not None:
            add_photo(outline, captured, trace, image, (facts or {}).get("objective", ""))
    elif result is not None:
        raise InputError(
            f"can't show a {type(result).__name__} over a program",
            "Pass what a function such as pt2kit.capture, compare, diff or check returned.",
        )
    outline.page.facts += [(n, overlays.without_folders(t)) for n, t in (facts or {}).items()]
    fold(outline)
    if isinstance(program, Program):
        return View(outline.page, program.origin.path)
    return View(
        outline.page, os.fsdecode(program) if isinstance(program, str | os.PathLike) else ""
    )


def _outline(program: Any, result: object, name: str | None) -> Outline:
    """The graph where there is one, and else the tree of modules that the result names."""
    is_module = _is_a(program, "torch.nn", "Module")
    if isinstance(result, CheckReport):
        return modules_outline({path: result.types.get(path, "") for path in result.modules})
    if isinstance(result, Comparison) and (is_module or program is None):
        found = ((_MODULE_ADDRESS.match(row.address), row.class_name) for row in result.rows)
        classes = {parse_selector(match[0]).name: kind for match, kind in found if match}
        return modules_outline(classes | ({"": type(program).__name__} if is_module else {}))
    if is_module:
        raise InputError(
            "an nn.Module has no graph to show",
            "Pass torch.export.export(model, args), or pt2kit.check(model, args) if that fails.",
        )
    if isinstance(program, Difference | Profile | NanOrigin | Generation) or _is_a(
        program, "pt2kit._runtime.probes.capture", "Trace"
    ):
        raise InputError(
            f"a {type(program).__name__} is shown over its program",
            "Write pt2kit.view(program, result).",
        )
    return ProgramOutline(load(program, name=name))


def _is_a(value: object, module: str, class_name: str) -> bool:
    """`isinstance`, for a class whose import would bring in torch."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], class_name))
