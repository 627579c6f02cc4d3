"""What import-linter's layers don't see: circles inside a package, and names with two meanings."""

import ast
import graphlib
from collections import defaultdict
from pathlib import Path

import pt2kit

SOURCE = Path(pt2kit.__file__).parent
TREES = {
    ".".join(path.relative_to(SOURCE.parent).with_suffix("").parts): ast.parse(path.read_bytes())
    for path in SOURCE.rglob("*.py")
}
# Methods of plain data that import what they need when they are called.
ON_CALL = {
    "pt2kit._ir.program": {"pt2kit._ir.calls.call_tree"},
    "pt2kit._ir.weights": {"pt2kit._runtime.tensors"},
    "pt2kit._report.results.report": {"pt2kit._report.text.render"},
}


def imports_of(tree):
    """Those inside functions and for type checkers count too."""
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            names |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
    return names & TREES.keys()


def test_no_modules_import_each_other_in_a_circle():
    graph = {name: imports_of(tree) - ON_CALL.get(name, set()) for name, tree in TREES.items()}
    order = list(graphlib.TopologicalSorter(graph).static_order())  # It raises on a circle.
    assert order.index("pt2kit._errors") < order.index("pt2kit._api.load")


def test_a_class_name_has_one_meaning():
    """The wire structs keep the names of torch's schema, and a private class stays in its file."""
    homes = defaultdict(list)
    for module, tree in TREES.items():
        for node in tree.body if module != "pt2kit._archive.wire" else ():
            if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
                homes[node.name].append(module)
    assert homes["Program"] == ["pt2kit._ir.program"]
    assert {name: modules for name, modules in homes.items() if len(modules) > 1} == {}
