"""The spot in the source at which Python asked a trace for a value."""

import ast
import linecache
import sys
from itertools import islice
from types import FrameType
from typing import Literal

from msgspec import Struct

from pt2kit._runtime.bridge.frames import file_of
from pt2kit._runtime.bridge.frames import is_plumbing
from pt2kit._runtime.bridge.frames import outward

Span = tuple[int, int, int, int]  # first line, its column, last line, its column
Subject = Literal["tensor", "symbol", "size"]
_TORCH_MODELLING = ("torch.distributions", "torch.nn.modules.", "torch.nn.utils")


class AskingSite(Struct, frozen=True):
    """`asks` is what Python needed of the `subject`. `span` is known from Python 3.11 on."""

    file: str
    line: int
    asks: Literal["truth", "number", "type"]
    subject: Subject
    span: Span | None = None


def asking_site(asks: Literal["truth", "number"], subject: Subject) -> AskingSite:
    """The innermost line of model code that is running, be it the user's or a library's."""
    frame = next(frame for frame, _ in outward(sys._getframe()) if _is_model_code(frame))
    return AskingSite(frame.f_code.co_filename, frame.f_lineno, asks, subject, _span(frame))


def _is_model_code(frame: FrameType) -> bool:
    name = str(frame.f_globals.get("__name__"))
    is_outermost = frame.f_back is None
    is_torchs = name.startswith(_TORCH_MODELLING) and name != "torch.nn.modules.module"
    return is_torchs or is_outermost or not is_plumbing(file_of(frame))


def _span(frame: FrameType) -> Span | None:
    positions = getattr(frame.f_code, "co_positions", None)
    if positions is None:
        return None
    line, last, column, end = next(islice(positions(), frame.f_lasti // 2, None))
    return None if column is None else (line, column, last, end)


def span_of(node: ast.expr | ast.stmt) -> Span:
    return node.lineno, node.col_offset, node.end_lineno or 0, node.end_col_offset or 0


def tests_at(
    tree: ast.Module, site: AskingSite
) -> list[ast.If | ast.IfExp | ast.While | ast.Assert]:
    """The statements and expressions whose test lies on the site's line."""
    found = [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.If | ast.IfExp | ast.While | ast.Assert)
        and min(node.lineno, node.test.lineno) <= site.line <= (node.test.end_lineno or 0)
    ]
    exact = [node for node in found if site.span in (span_of(node), span_of(node.test))]
    return exact or found


def only_validates(tree: ast.Module, site: AskingSite) -> bool:
    """Whether the model itself raises if this test comes out the other way."""
    tests = tests_at(tree, site)
    if site.asks != "truth" or len(tests) != 1 or isinstance(tests[0].test, ast.BoolOp):
        return False
    node = tests[0]
    is_caught = any(
        isinstance(outer, ast.Try) and outer.handlers and node in ast.walk(outer)
        for outer in ast.walk(tree)
    )
    raises = isinstance(node, ast.If) and isinstance(node.body[-1], ast.Raise)
    return (raises or isinstance(node, ast.Assert)) and not is_caught


def asked_text(tree: ast.Module, site: AskingSite) -> str:
    """The code whose value was needed, as the user wrote it."""
    if site.asks == "truth" and (tests := tests_at(tree, site)):
        return ast.unparse(tests[0].test)
    for node in ast.walk(tree):
        if isinstance(node, ast.For) and node.lineno == site.line:
            return ast.unparse(node.iter)
        if isinstance(node, ast.expr) and span_of(node) == site.span:
            return ast.unparse(node)
    return linecache.getline(site.file, site.line).strip()
