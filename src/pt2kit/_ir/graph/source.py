"""The line of the model's code that made a node."""

import re

from msgspec import Struct

from pt2kit._ir.graph.nodes import Node

_FRAME = re.compile(r'File "([^"\n]*)", line (\d{1,9}), in [^\n]*(?:\n +(?!File ")(\S[^\n]*))?')
ABSOLUTE_PATH = re.compile(
    r"""(?<![\w./\\:~<-])(?:/|\b[A-Za-z]:[/\\]+|\\\\)[^\s"',;/\\]+[/\\][^"',;\n]*"""
)
_FRAMEWORK = re.compile(r"^<|[/\\]torch[/\\]")


class SourceLine(Struct, frozen=True):
    file: str
    line: int
    code: str = ""

    def __str__(self) -> str:
        name = re.split(r"[/\\]", self.file)[-1]
        return f"{name}:{self.line}: {self.code}" if self.code else f"{name}:{self.line}"


def frames(stack_trace: str) -> list[SourceLine]:
    return [SourceLine(file, int(line), code) for file, line, code in _FRAME.findall(stack_trace)]


def source_line(node: Node) -> SourceLine | None:
    return innermost_frame(node.metadata.get("stack_trace", ""))


def innermost_frame(stack_trace: str) -> SourceLine | None:
    """The innermost frame outside torch itself, or else the innermost."""
    every = frames(stack_trace)
    own = [frame for frame in every if not _FRAMEWORK.search(frame.file)]
    return (own or every)[-1] if every else None
