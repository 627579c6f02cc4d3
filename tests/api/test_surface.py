"""The public names are enough to write a typed program with, and each is documented."""

import ast
import collections.abc
import inspect
import shutil
import subprocess
import sys
import typing
from pathlib import Path

import numpy as np
import pytest
import torch

import pt2kit
from pt2kit import _errors
from tests import reference
from tests.api import surface
from tests.files import in_new_process

ROOT = Path(__file__).parents[2]
FUNCTIONS = surface.functions()
RESULTS = {kind.__name__: kind for kind in surface.public_names("pt2kit.results").values()}
# The names that modules import only for type checkers.
NAMESPACE = {"torch": torch, "np": np, **RESULTS}


def classes_in(hint):
    if isinstance(hint, type) and not typing.get_args(hint):
        yield hint
    for part in hint if isinstance(hint, list) else typing.get_args(hint):
        yield from classes_in(part)


def member_hints(kind):
    fields = typing.get_type_hints(kind, localns=NAMESPACE)
    for name in surface.members(kind):
        member = inspect.getattr_static(kind, name, None)
        function = getattr(member, "fget", None) or getattr(member, "func", member)
        if inspect.isfunction(function):
            yield typing.get_type_hints(function, localns=NAMESPACE)["return"]
        elif name in fields:
            yield fields[name]
    yield from getattr(kind, "__orig_bases__", ())


def received_hints(function):
    """What it returns, and what it hands to the functions that it is given."""
    hints = typing.get_type_hints(function, localns=NAMESPACE)
    yield hints.pop("return")
    for hint in hints.values():
        for choice in (hint, *typing.get_args(hint)):
            if typing.get_origin(choice) is collections.abc.Callable:
                yield typing.get_args(choice)[0]


def test_every_type_that_a_user_receives_is_public():
    pending = [hint for function in FUNCTIONS.values() for hint in received_hints(function)]
    reached = set()
    while pending:
        for kind in classes_in(pending.pop()):
            if kind.__module__.startswith("pt2kit.") and kind not in reached:
                reached.add(kind)
                pending += member_hints(kind)
    assert reached == set(RESULTS.values())


def test_every_error_is_public():
    defined = [kind for kind in vars(_errors).values() if isinstance(kind, type)]
    errors = {kind for kind in defined if issubclass(kind, pt2kit.Error)}
    assert errors == set(surface.public_names("pt2kit.errors").values())


def test_every_listed_member_exists():
    for kind in RESULTS.values():
        assert [name for name in surface.members(kind) if not surface.has_member(kind, name)] == []


def test_only_the_types_that_hold_tensors_import_torch():
    code = """
import sys, pt2kit.errors, pt2kit.results as results
for name in set(results.__all__) - {"Trace", "Store", "Series"}:
    getattr(results, name)
print("torch" in sys.modules)
"""
    assert in_new_process(code) == "False"


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_documents_all_and_its_example_runs(name, language_file, tmp_path, monkeypatch):
    function = FUNCTIONS[name]
    signature, sections = inspect.signature(function), reference.sections(function)
    assert list(reference.entries(sections["Args"])) == list(signature.parameters)
    assert ("Returns" in sections) == (signature.return_annotation not in (None, "None"))
    assert sections["Raises"]
    assert name in sections["Example"]
    monkeypatch.chdir(tmp_path)
    shutil.copy(language_file, "model.pt2")
    shutil.copy(ROOT / "tests/samples/formats/description-2.pt2", "classifier.pt2")
    # These need other files, or a back end.
    if name not in ("pt2kit.compare", "pt2kit.lower", "pt2kit.quantize"):
        exec(sections["Example"], {"pt2kit": pt2kit, "torch": torch})


@pytest.mark.slow
def test_a_users_script_runs(language_file):
    code = Path(__file__).with_name("typed_script.py").read_text("utf-8")
    assert in_new_process(code, language_file) == "True [2, 6, 8]"


@pytest.mark.slow
def test_a_users_script_passes_strict_mypy():
    pytest.importorskip("mypy")
    # From the root, so that it shares the cache of the project's own run.
    command = [sys.executable, "-m", "mypy", "--strict", "src", "tests/api/typed_script.py"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert "typed_script.py" not in done.stdout, done.stdout
    assert "checked" in done.stdout or "no issues" in done.stdout, done.stderr


def test_benchmarks_and_examples_import_nothing_private():
    """By their text, since some hold the code of another process in a string."""
    paths = [*ROOT.glob("benchmarks/*.py"), *ROOT.glob("examples/*.py")]
    assert len(paths) > 10
    for path in paths:
        text = path.read_text("utf-8")
        assert "pt2kit._" not in text.replace("pt2kit.__", ""), path.name
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.ImportFrom) and node.module == "pt2kit":
                assert not any(alias.name.startswith("_") for alias in node.names), path.name
