"""The public surface as lines of text. At a release, `python -m tests.api.surface` pins it.

That only ever appends to released.txt, and a test holds the code to every line there.
"""

import dataclasses
import enum
import importlib
import inspect
import json
import pkgutil
import tempfile
from pathlib import Path

import click
from click.testing import CliRunner

import pt2kit
from pt2kit import _cli
from pt2kit._report import results
from tests.files import ARCHIVES

RELEASED = Path(__file__).with_name("released.txt")
# The classes of which only a part is public, or whose members can't be read off the class.
MEMBERS = {
    "Program": "name inputs outputs signature weights",
    "Signature": "inputs outputs",
    "Weight": "spec role persistent parts has_data tensor numpy",
    "Spec": "shape dtype stride storage_offset device requires_grad layout quantization kind value "
    "memory_format numel nbytes",
    "Store": "path complete rows skipped samples batch_sizes columns gradients losses stats "
    "gradient_stats report",
    "Series": "per",
    "Statistics": "count non_finite min max mean std edges counts quantile",
    "View": "html save",
    "Symbol": "name",
    "Expr": "",
    "InputProperty": "",
}
_FACTORY = "import torch\ndef model(): return torch.nn.Linear(2, 2).eval(), (torch.ones(1, 2),)"
_JSON_RUNS = (
    "inspect {file}",
    "audit {file}",
    "run {file}",
    "run --profile {file}",
    "run --find-nan {file}",
    "shapes {file}",
    "capture {file}",
    "capture --dataset {folder}/x.npy -o {folder}/store {file}",
    "check {folder}/pinned_model.py:model",
    "export {folder}/pinned_model.py:model -o {folder}/exported.pt2",
    "compare {file} {file}",
    "diff {file} {file}",
    "edit rename {file} --like {file} -o {folder}/edited.pt2",
    "pack {file} -o {folder}/packed.pt2",
    "view {file} -o {folder}/page.html",
)


def public_names(*modules):
    """Each public value by its full name."""
    imported = map(importlib.import_module, modules)
    return {f"{m.__name__}.{name}": getattr(m, name) for m in imported for name in m.__all__}


def functions():
    names = public_names("pt2kit", "pt2kit.fx", "pt2kit.testing")
    return {name: value for name, value in names.items() if inspect.isfunction(value)}


def members(kind):
    """The names of a class's public fields, properties and methods."""
    if kind.__name__ in MEMBERS:
        return MEMBERS[kind.__name__].split()
    if issubclass(kind, enum.Enum):
        return list(kind.__members__)
    if dataclasses.is_dataclass(kind):
        return [field.name for field in dataclasses.fields(kind) if field.name[0] != "_"]
    return [*getattr(kind, "__struct_fields__", ()), *getattr(kind, "derived", ())]


def has_member(kind, name):
    if hasattr(kind, name) or name in inspect.get_annotations(kind):
        return True
    return name in getattr(getattr(kind.__init__, "__code__", None), "co_names", ())


def commands(group=_cli.pt2, prefix="pt2"):
    """Each verb's command line and its command."""
    context = click.Context(group)
    for name in group.list_commands(context):
        command = group.get_command(context, name)
        if isinstance(command, click.Group):
            yield from commands(command, f"{prefix} {name}")
        else:
            yield f"{prefix} {name}", command


def python_lines():
    yield from public_names("pt2kit", "pt2kit.fx", "pt2kit.testing")
    for name, function in functions().items():
        for place, parameter in enumerate(inspect.signature(function).parameters.values()):
            text = str(parameter.replace(annotation=parameter.empty))
            yield f"{name} takes {text}"
            if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
                yield f"{name} takes {parameter.name} at {place}"


def class_lines(public):
    """`public` has the classes that users receive or catch."""
    for kind in public:
        yield f"class {kind.__name__}"
        if issubclass(kind, Exception):
            yield from (
                f"class {kind.__name__} is a {base.__name__}" for base in kind.__mro__[1:-3]
            )
        for name in members(kind):
            if has_member(kind, name):
                yield f"class {kind.__name__} has {name}"


def command_lines():
    for name, command in [("pt2", _cli.pt2), *commands()]:
        arguments = [p for p in command.params if isinstance(p, click.Argument)]
        yield from (f"{name} takes {p.name} at {place}" for place, p in enumerate(arguments))
        for option in (p for p in command.params if isinstance(p, click.Option)):
            value = "" if option.is_flag else " VALUE"
            repeats = "..." if option.multiple else ""
            yield from (f"{name} takes {flag}{value}{repeats}" for flag in option.opts)


def json_lines():
    """The fields of every record that can be printed, and the keys that each verb does print."""
    import numpy as np

    for module in pkgutil.iter_modules(results.__path__, f"{results.__name__}."):
        for kind in vars(importlib.import_module(module.name)).values():
            if isinstance(kind, type) and kind.__module__ == module.name:
                printed = [n for n in members(kind) if n not in getattr(kind, "unprinted", ())]
                yield from (f"json {kind.__name__} has {name}" for name in printed)
    file = ARCHIVES / "torch-2.13" / "cnn.pt2"
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        Path(folder, "pinned_model.py").write_text(_FACTORY)
        np.save(Path(folder, "x.npy"), np.ones(pt2kit.load(file).inputs[0].spec.shape, "float32"))
        for line in _JSON_RUNS:
            words = [word.format(file=file, folder=folder) for word in line.split()]
            result = CliRunner().invoke(_cli.pt2, [*words, "--json"], catch_exceptions=False)
            assert result.exit_code == 0, result.output
            verb, document = line.partition(" {")[0], json.loads(result.stdout)
            yield from (f"json of pt2 {verb} has {key}" for key in document)
            if verb == "inspect":
                port = document["inputs"][0]
                yield from (f"json Port has {key}" for key in port)
                yield from (f"json Spec has {key}" for key in port["spec"])


def lines(public=None):
    public = public or public_names("pt2kit.results", "pt2kit.errors").values()
    return [*python_lines(), *class_lines(public), *command_lines(), *json_lines()]


if __name__ == "__main__":
    pinned = set(RELEASED.read_text("utf-8").splitlines())
    with RELEASED.open("a", encoding="utf-8", newline="\n") as opened:
        opened.writelines(f"{line}\n" for line in dict.fromkeys(lines()) if line not in pinned)
