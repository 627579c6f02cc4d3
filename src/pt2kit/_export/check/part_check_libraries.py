"""For a fault in an installed package: which one, the user's way there, and how to replace it."""

import ast
import os
import sys

from pt2kit._export.check.case import Case
from pt2kit._runtime.bridge.frames import Place
from pt2kit._runtime.bridge.frames import is_installed
from pt2kit._runtime.bridge.frames import is_plumbing
from pt2kit._runtime.bridge.frames import parsed
from pt2kit._export.eager.walker import SeenCall

_STUB = """\
import {module} as library

original = library.{name}


def replacement(*args, **kwargs):
    # Compute the same here, without what line {line} of {file} does.
    return original(*args, **kwargs)


library.{name} = replacement
"""


def module_of(file: str) -> str:
    """The name of the installed module that was read from this file, or ''."""
    if not is_installed(file):
        return ""
    loaded = list(sys.modules.items())
    own = (n for n, m in loaded if getattr(m, "__dict__", {}).get("__file__") == file)
    return next(own, "")


def reached_from(place: Place, case: Case | None) -> str:
    """The innermost line of the user's own on the way to a place."""
    if case is None:
        return ""
    call: SeenCall | None = case.eager.calls.get(place.call)
    while call is not None:
        site = call.site
        if site.file and not is_installed(site.file) and not is_plumbing(site.file):
            return f"{site.file}:{site.line}"
        call = call.parent
    return ""


def stub(place: Place) -> str:
    """A script that puts a function of the user's in the place of the one that holds the line."""
    names: list[str] = []
    body = parsed(place.file).body
    while holder := next((node for node in body if _holds(node, place.line)), None):
        assert isinstance(holder, ast.ClassDef | ast.FunctionDef)
        names.append(holder.name)
        if isinstance(holder, ast.FunctionDef):
            module, file = module_of(place.file), os.path.basename(place.file)
            return _STUB.format(module=module, name=".".join(names), line=place.line, file=file)
        body = holder.body
    return ""


def _holds(node: ast.stmt, line: int) -> bool:
    is_definition = isinstance(node, ast.ClassDef | ast.FunctionDef)
    return is_definition and node.lineno <= line <= (node.end_lineno or 0)
