"""Options that several verbs share. Each group reaches the verb as one object."""

from __future__ import annotations

import atexit
import functools
import gc
import importlib
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from msgspec import Struct

from pt2kit._data.user_code import import_all
from pt2kit._errors import InputError
from pt2kit._ir.allocation import paused_collection

if TYPE_CHECKING:
    from pt2kit._ir.program import Program


Verb = Callable[..., Any]
PATH = click.Path(readable=False)


def verb(name: str, *, group: click.Group | None = None) -> Callable[[Verb], click.Command]:
    """A command with the options that all have, --json and --debug, and checked outputs."""

    def remember(context: click.Context, _: object, value: bool) -> None:
        context.meta["debug"] = value or context.meta.get("debug")

    def decorate(function: Verb) -> click.Command:
        @functools.wraps(function)
        def checked(**values: object) -> object:
            check_outputs(name, values)
            return function(**values)

        command = (group.command if group else click.command)(name)(checked)
        command.params += [
            click.Option(["--json", "as_json"], is_flag=True, help="Print one JSON document."),
            click.Option(
                ["--debug"],
                is_flag=True,
                expose_value=False,
                callback=remember,
                help="Show the traceback of an error.",
            ),
        ]
        return command

    return decorate


def together(*options: Callable[[Verb], Verb]) -> Callable[[Verb], Verb]:
    """Several options as one decorator."""
    return lambda function: functools.reduce(lambda f, option: option(f), options[::-1], function)


def grouped(
    name: str, kind: type[Struct], *options: Callable[[Verb], Verb]
) -> Callable[[Verb], Verb]:
    """Add the options, and pass their values as one argument: a `kind`, called `name`."""

    def decorate(function: Verb) -> Verb:
        @functools.wraps(function)
        def collect(**values: object) -> object:
            own = {field: values.pop(field) for field in kind.__struct_fields__ if field in values}
            return function(**{name: kind(**own)}, **values)

        return together(*options)(collect)

    return decorate


class Opening(Struct):
    """How to open an archive."""

    program: str | None = None
    imports: tuple[str, ...] = ()
    trust: bool = False

    def load(self, path: str) -> Program:
        from pt2kit._api.load import load

        program = load(path, name=self.program, trust=self.trust)
        self.import_modules()
        return program

    def load_all(self, path: str) -> dict[str, Program]:
        """The program that was named, or else every one."""
        from pt2kit._api.load import load_all

        if self.program:
            return {self.program: self.load(path)}
        programs = load_all(path, trust=self.trust)
        self.import_modules()
        return programs

    def load_to_run(self, path: str) -> Mapping[str, Program]:
        """As `load_all`, with torch imported. For an artefact, its programs, and no torch."""
        from pt2kit._ir.allocation import keep_freed_memory
        from pt2kit._judge.backends.catalog import is_delivered

        if not is_delivered(path):
            programs = self.load_all(path)
            import_torch()
            return programs
        from pt2kit._judge.backends.delivered import open_artefacts

        self.import_modules()
        keep_freed_memory()  # A runtime repacks each weight into the memory that the last one left.
        return open_artefacts(path, only=self.program)

    def import_modules(self) -> None:
        import_all(self.imports)


def import_torch() -> None:
    """Import it with the collector paused, and leave what it made out of every later collection.

    Searching those objects for cycles, on the way in and at exit, takes a third of a short run.
    """
    if "torch" not in sys.modules:
        with paused_collection():
            importlib.import_module("torch")
            gc.freeze()
        atexit.register(gc.freeze)


program_option = click.option("--program", metavar="NAME", help="Which of several programs to use.")
import_option = click.option(
    "--import",
    "imports",
    multiple=True,
    metavar="MODULE",
    help="A module or script that registers custom operators. Repeatable.",
)
# A verb that runs nothing still takes the option, so that one set of options serves every verb.
ignored_import = click.option("--import", multiple=True, hidden=True, expose_value=False)
opening = grouped(
    "opening",
    Opening,
    program_option,
    import_option,
    click.option(
        "--trust", is_flag=True, help="Unpickle custom objects. This runs code from the file."
    ),
)
any_batch = click.option(
    "--any-batch", is_flag=True, help="Take any batch size where export fixed it."
)
device = click.option("--device", metavar="DEVICE", help="Where to run, such as cpu or cuda:0.")


tolerances = together(
    click.option(
        "--rtol", type=float, help="The relative tolerance. By default it follows the dtype."
    ),
    click.option("--atol", type=float, help="The absolute one. By default it follows the values."),
)
min_sqnr = click.option(
    "--min-sqnr", type=float, metavar="DB", help="Judge by signal-to-noise ratio instead."
)
criteria = together(
    tolerances,
    min_sqnr,
    click.option(
        "--min-agreement",
        type=click.FloatRange(0, 1),
        metavar="SHARE",
        help="The least share of rows with the same top class. Given alone, it decides alone.",
    ),
    click.option(
        "--max-kl",
        type=click.FloatRange(0),
        metavar="NATS",
        help="The most mean KL divergence of the scores. Given alone, it decides alone.",
    ),
)
labels = click.option(
    "--labels", metavar="COLUMN", help="The dataset's column of classes, for each side's accuracy."
)


def search_time(default: float) -> Callable[[Verb], Verb]:
    return click.option(
        "--search-time",
        type=click.FloatRange(0),
        default=default,
        show_default=True,
        metavar="SECONDS",
        help="How long to look for a back end's faulty operators, once it has failed.",
    )


def selecting(default: str | None) -> Callable[[Verb], Verb]:
    select = click.option(
        "--select",
        multiple=True,
        metavar="SELECTOR",
        default=[default] if default else [],
        help="Modules or values, such as 'encoder.layer.*' or 'type:Linear'. Repeatable."
        + (f"  [default: {default}]" if default else ""),
    )
    skip = click.option(
        "--skip", multiple=True, metavar="SELECTOR", help="What to leave out. Repeatable."
    )
    return lambda function: select(skip(function))


def dim(help: str, *, ranges: bool, required: bool = False) -> Callable[[Verb], Verb]:
    """--dim says what an input's axis is: a size or, where a program is made, a range."""
    form = "INPUT:AXIS=SIZE|LOW..HIGH" if ranges else "INPUT:AXIS=SIZE"

    def parse(_: click.Context, __: object, texts: tuple[str, ...]) -> dict[str, object]:
        sizes: dict[str, object] = {}
        for text in texts:
            match = re.fullmatch(r"(.+)=([0-9]+)(\.\.([0-9]*))?", text)
            if match is None or (match[3] and not ranges):
                example = "input_ids:1=2..128" if ranges else "input_ids:0=4"
                raise click.BadParameter(f"write {form}, as in {example}")
            name, low, is_range, high = match.groups()
            sizes[name] = (int(low), int(high) if high else None) if is_range else int(low)
        return sizes

    return click.option(
        "--dim",
        "dims",
        multiple=True,
        required=required,
        metavar=form,
        callback=parse,
        help=f"{help} Repeatable.",
    )


dims = dim("Set a dynamic size.", ranges=False)


def timeout(default: float, help: str) -> Callable[[Verb], Verb]:
    return click.option(
        "--timeout",
        type=click.FloatRange(0, min_open=True),
        default=default,
        show_default=True,
        metavar="SECONDS",
        help=help,
    )


def output(help: str, *, required: bool = False) -> Callable[[Verb], Verb]:
    return click.option("-o", "--output", "out", type=PATH, required=required, help=help)


# By the names of the verbs' parameters.
_OUTPUTS = {
    "out": "-o",
    "html": "--html",
    "script": "--script",
    "timeline": "--timeline",
    "save_weights": "--save-weights",
}
_ARCHIVES = ("file", "files", "like")
_FUNCTIONS = ("grad", "steps", "backend", "backends", "pool")
_INPUTS = (
    *_ARCHIVES,
    *_FUNCTIONS,
    *("old", "new", "reference", "candidate", "source", "inputs", "image", "images", "patches"),
    *("load_weights", "processor", "imports", "test", "dataset", "replacements"),
)
# The verbs whose -o is a new version of the archive that they read.
_EDITING_IN_PLACE = "pack rename extract expose decompose rewrite resize cast quantize".split()
_PRETRAINED_FILE = re.compile(
    r"(.*config|.*token.*|vocab|merges|.*piece.*|(pytorch_)?model)([-.].*)?"
    r"\.(json|txt|model|safetensors|bin)"
)


def check_outputs(verb: str, values: Mapping[str, object]) -> None:
    """`values` has the verb's parameters by name."""
    outputs = {flag: str(values[name]) for name, flag in _OUTPUTS.items() if values.get(name)}
    if not outputs:
        return
    from pt2kit._archive.atomic import check_writable, is_same_file

    flags: dict[str, str] = {}
    for flag, out in outputs.items():
        if not os.path.isdir(Path(out).absolute().parent):
            raise InputError(f"can't write {out!r}: its folder doesn't exist", "Create it first.")
        check_writable(out)
        other = flags.setdefault(os.path.normcase(os.path.realpath(out)), flag)
        if other != flag:
            raise InputError(f"{other} and {flag} both name {out!r}", "Give each its own path.")
        if not os.path.isfile(out):  # A store checks its own folder.
            continue
        may_replace = _ARCHIVES if flag == "-o" and verb in _EDITING_IN_PLACE else ()
        for name in _INPUTS:
            is_read = any(is_same_file(out, path) for path in _paths(name, values.get(name)))
            if is_read and name not in may_replace and not _renews_capture(verb, flag, out):
                raise InputError(f"the output {out!r} is also the input", "Choose another path.")


def _paths(name: str, value: object) -> Iterator[str]:
    """Every file that an option's value may name."""
    texts = value if isinstance(value, tuple) else (value,)
    for text in (text for text in texts if isinstance(text, str)):
        if name in _FUNCTIONS and ":" not in text:
            continue
        words = [word.strip("'\"") for word in text.split()] if name == "test" else [text]
        for word in words:
            for place in {word, word.partition("=")[2], word.rpartition("=")[2]}:  # NAME=FILE
                module = place.rpartition(":")[0] or place  # script.py:func
                yield from (place, module, module.replace(".", os.sep) + ".py")
        if name in ("source", "processor") and os.path.isdir(text):
            files = filter(_PRETRAINED_FILE.fullmatch, os.listdir(text))
            yield from (os.path.join(text, file) for file in files)


def _renews_capture(verb: str, flag: str, out: str) -> bool:
    if (verb, flag) != ("capture", "-o"):
        return False
    from pt2kit._data.tensor_files import is_own_capture

    return is_own_capture(out)
