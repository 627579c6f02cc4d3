"""The public surface as a page. `python -m tests.reference` rewrites docs/reference.md."""

import enum
import inspect
import re
import textwrap
from pathlib import Path

import click

import pt2kit
from tests.api import surface

PAGE = Path(__file__).resolve().parent.parent / "docs" / "reference.md"
INTRODUCTION = """\
# Reference

A program that follows a release's docs keeps working in later ones. It is broken only where users
gain by it, and [the changelog](../CHANGELOG.md) then has the step to take. What a release stored
opens, whole, in every later one. Anything that the docs don't name is private.

Every error that pt2kit raises on purpose derives from `pt2kit.Error`.
`pt2kit.Program` and `pt2kit.Trace` are the types under [Results](#results).

## Commands

Every verb takes `--json`, which prints one JSON document and nothing else on standard output, and
`--debug`, which shows an error's traceback. The exit status is 0 if all is well, 1 if the verb
found what it looks for, and 2 for bad input. Colour follows the terminal and `NO_COLOR`.
`pt2 VERB --help` explains each option.

For completion, add `eval "$(_PT2_COMPLETE=bash_source pt2)"` to `~/.bashrc`. There are also
`zsh_source` and `fish_source`.

| Command | What it does | Options |
| --- | --- | --- |"""


PYTHON = """
## Python

The examples assume `import pt2kit, torch`. Wherever a function takes a program, it also takes what
`load` does, and may raise what `load` does."""
RESULTS = """
## Results

`pt2kit.results` has these types. A report prints as its command does, and `--json` has its
fields."""
ERRORS = """
## Errors

`pt2kit.errors` has these. Each has a `message`, and a `hint` that says what to do.

| Error | Is also | Meaning |
| --- | --- | --- |"""


def command_row(name, command):
    arguments = [p.human_readable_name for p in command.params if isinstance(p, click.Argument)]
    options = [p for p in command.params if isinstance(p, click.Option)]
    flags = [f"`{'/'.join(p.opts)}`" for p in options if p.name not in ("as_json", "debug")]
    usage = " ".join((name, *arguments))
    return f"| `{usage}` | {command.help.splitlines()[0]} | {' '.join(flags)} |"


def sections(function):
    """A docstring's opening text under "", and each of its sections by title."""
    parts = re.split(r"^(Args|Returns|Raises|Example):\n", inspect.getdoc(function), flags=re.M)
    titled = zip(["", *parts[1::2]], parts[::2], strict=True)
    return {title: textwrap.dedent(text).strip() for title, text in titled}


def entries(section):
    """The `name: text` entries of Args or Raises. Further lines of one are indented."""
    pairs = (entry.split(": ", 1) for entry in re.split(r"\n(?=\S)", section))
    return {name: " ".join(text.split()) for name, text in pairs}


def function_text(name, function):
    signature = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    call = f"{name}{signature.replace(parameters=bare, return_annotation=signature.empty)}"
    parts = [f"\n### {name}", f"```text\n{textwrap.fill(call, 96, subsequent_indent='    ')}\n```"]
    for title, text in sections(function).items():
        if title == "Args":
            parts.append("\n".join(f"- `{key}`: {own}" for key, own in entries(text).items()))
        elif title == "Raises":
            raised = (f"`{key}`: {own}" for key, own in entries(text).items())
            parts.append(f"**Raises** {' '.join(raised)}")
        elif title == "Example":
            parts.append(f"```python\n{text}\n```")
        else:
            parts.append(f"**{title}** {text}" if title else text)
    return "\n\n".join(parts)


def class_text(name, kind):
    def shown(member):
        if issubclass(kind, enum.Enum):
            return f"`{kind[member].value}`"
        is_method = inspect.isfunction(getattr(kind, member, None))
        return f"`{member}()`" if is_method else f"`{member}`"

    parts = [f"\n### {name}", inspect.cleandoc(kind.__doc__)]
    if names := surface.members(kind):
        title = "Values" if issubclass(kind, enum.Enum) else "Fields"
        parts.append(textwrap.fill(f"{title}: {', '.join(map(shown, names))}.", 100))
    for member in names:
        if inspect.isfunction(method := getattr(kind, member, None)):
            parts.append(f"`{member}()`: {inspect.getdoc(method)}")
    return "\n\n".join(parts)


def error_row(kind):
    bases = ", ".join(f"`{base.__name__}`" for base in kind.__bases__)
    return f"| `{kind.__name__}` | {bases} | {kind.__doc__} |"


def page():
    parts = [
        INTRODUCTION,
        *(command_row(*item) for item in surface.commands()),
        PYTHON,
        *(function_text(*item) for item in surface.functions().items()),
        function_text("Dataset", pt2kit.Dataset),
        RESULTS,
        *(class_text(*item) for item in surface.public_names("pt2kit.results").items()),
        ERRORS,
        *map(error_row, surface.public_names("pt2kit.errors").values()),
    ]
    return "\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
