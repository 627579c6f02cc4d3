"""The public surface as a page. `python -m tests.reference` rewrites docs/reference.md."""

import inspect
import textwrap
from pathlib import Path

import click

import pt2kit
import pt2kit.fx
import pt2kit.testing
from pt2kit import _cli

PAGE = Path(__file__).resolve().parent.parent / "docs" / "reference.md"
INTRODUCTION = """\
# Reference

What is on this page, and the attributes that the other pages name, keep working in every later
release. All else is private. Every error that pt2kit raises on purpose derives from `pt2kit.Error`.

## Commands

Every verb takes `--json`, which prints one JSON document and nothing else on standard output, and
`--debug`, which shows an error's traceback. The exit status is 0 if all is well, 1 if the verb
found what it looks for, and 2 for bad input. Colour follows the terminal and `NO_COLOR`.
`pt2 VERB --help` explains each option.

For completion, add `eval "$(_PT2_COMPLETE=bash_source pt2)"` to `~/.bashrc`. There are also
`zsh_source` and `fish_source`.

| Command | What it does | Options |
| --- | --- | --- |"""


def commands(group, prefix):
    context = click.Context(group)
    for name in group.list_commands(context):
        command = group.get_command(context, name)
        if isinstance(command, click.Group):
            yield from commands(command, f"{prefix} {name}")
            continue
        arguments = [p.human_readable_name for p in command.params if isinstance(p, click.Argument)]
        options = [p for p in command.params if isinstance(p, click.Option)]
        flags = [f"`{'/'.join(p.opts)}`" for p in options if p.name not in ("as_json", "debug")]
        usage = " ".join((prefix, name, *arguments))
        yield f"| `{usage}` | {command.help.splitlines()[0]} | {' '.join(flags)} |"


def function(name, value):
    signature = inspect.signature(value)
    bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    call = f"{name}{signature.replace(parameters=bare, return_annotation=signature.empty)}"
    lines = textwrap.fill(call, 96, subsequent_indent="    ")
    return f"\n### {name}\n\n```text\n{lines}\n```\n\n{inspect.getdoc(value)}"


def page():
    parts = [INTRODUCTION, *commands(_cli.pt2, "pt2"), "\n## Python"]
    for module in (pt2kit, pt2kit.fx, pt2kit.testing):
        for short in module.__all__:
            name, value = f"{module.__name__}.{short}", getattr(module, short)
            is_class = isinstance(value, type)
            parts.append(
                f"\n### {name}\n\n{inspect.getdoc(value)}" if is_class else function(name, value)
            )
    return "\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
