"""Rewritten source, put to use in memory or printed as a patch. No file is ever written."""

import ast
import difflib
import gc
import linecache
import os
import textwrap
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from types import CodeType, FunctionType

import torch

from pt2kit._export.repair import control_flow, outlining
from pt2kit._export.repair.rewrites import NewSource, SourceRewrite, rewritten
from pt2kit._runtime.bridge.frames import is_installed

_GLOBALS = {"torch": torch, outlining.RUNTIME: control_flow}


def _by_file(rewrites: Iterable[SourceRewrite]) -> dict[str, list[SourceRewrite]]:
    files: dict[str, list[SourceRewrite]] = {}
    for rewrite in rewrites:
        files.setdefault(rewrite.site.file, []).append(rewrite)
    return files


@contextmanager
def in_use(rewrites: Iterable[SourceRewrite], *, as_eager: bool = False) -> Iterator[None]:
    """Meanwhile, each function that holds a rewrite runs the new code, whoever refers to it."""
    with ExitStack() as undo:
        for file, own in _by_file(rewrites).items():
            tree, _ = rewritten(file, own, as_eager=as_eager)
            codes = {_key(code): code for code in _nested(compile(tree, file, "exec", 0, True))}
            lines = {rewrite.span[0] for rewrite in own}
            for function in gc.get_objects():
                if type(function) is not FunctionType or function.__code__.co_filename != file:
                    continue
                old = function.__code__
                if old.co_name == "<lambda>" and any(each.is_outlined for each in own):
                    continue  # Outlining adds lambdas, which a name and a line can't tell apart.
                if old.co_name.startswith("_block") and outlining.RUNTIME in old.co_names:
                    continue  # It is left from an earlier attempt.
                if _key(old) in codes and not lines.isdisjoint(_lines(old)):
                    undo.callback(setattr, function, "__code__", old)
                    function.__code__ = codes[_key(old)]
                    for name in _GLOBALS.keys() - function.__globals__.keys():
                        function.__globals__[name] = _GLOBALS[name]
                        undo.callback(function.__globals__.pop, name)
        yield


def _key(code: CodeType) -> tuple[str, int]:
    return code.co_name, code.co_firstlineno


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _lines(code: CodeType) -> set[int | None]:
    return {line for inner in _nested(code) for _, _, line in inner.co_lines()}


def replacement(rewrite: SourceRewrite) -> str:
    """The source that one rewrite puts in."""
    return _text(rewritten(rewrite.site.file, [rewrite])[1][rewrite])


def _text(replaced: NewSource) -> str:
    return "\n".join(ast.unparse(node) for node in replaced.nodes)


def patch(rewrites: Iterable[SourceRewrite]) -> str:
    """A unified diff of the user's own files, for `patch -p0`."""
    parts: list[str] = []
    for file, own in _by_file(each for each in rewrites if not each.is_outlined).items():
        if not is_installed(file):
            name = file.removeprefix(os.getcwd() + os.sep)
            parts += difflib.unified_diff(linecache.getlines(file), _edited(file, own), name, name)
    return "".join(parts)


def _edited(file: str, rewrites: list[SourceRewrite]) -> list[str]:
    """The file's lines, with each outermost rewrite printed in the place of what it replaced."""
    tree, replaced = rewritten(file, rewrites)
    outermost: list[NewSource] = []
    for each in sorted(replaced.values(), key=lambda r: (r.span[:2], -r.span[2], -r.span[3])):
        if not outermost or each.span[:2] >= outermost[-1].span[2:]:
            outermost.append(each)
    lines = [line.encode() for line in linecache.getlines(file)]  # Columns count bytes.
    for each in reversed(outermost):
        first, column, last, end = each.span
        before, text = lines[first - 1][:column], _text(each)
        if isinstance(each.nodes[0], ast.stmt):
            if lines[first - 1][column:].startswith(b"elif"):
                text = "else:\n" + textwrap.indent(text, "    ")
            text = textwrap.indent(text, before.decode()).lstrip()
        lines[first - 1 : last] = [before + text.encode() + lines[last - 1][end:]]
    imports = [node for node in tree.body if isinstance(node, ast.Import | ast.ImportFrom)]
    plain = (alias for node in imports if isinstance(node, ast.Import) for alias in node.names)
    if not any((alias.asname or alias.name.partition(".")[0]) == "torch" for alias in plain):
        lines.insert((imports[0].end_lineno or 0) if imports else 0, b"import torch\n")
    return b"".join(lines).decode().splitlines(keepends=True)
