"""Renders a stored chat template, which is a stranger's program.

Jinja's sandbox keeps it from Python's objects, but not from looping or from filling the memory. So
it runs in a process of its own, which has limits on both and imports no torch.
"""

import importlib.metadata
import json
import re
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from typing import TYPE_CHECKING, Any, NoReturn

from pt2kit._errors import Error, InputError, first_line

if TYPE_CHECKING:
    from jinja2.nodes import Node
    from jinja2.parser import Parser
    from jinja2.sandbox import ImmutableSandboxedEnvironment


_LEAST_JINJA = (3, 1, 6)  # Older sandboxes have known ways out.
_PROCESSOR_SECONDS = 5
_WAITING_SECONDS = 60  # for a system that doesn't count a process's own time
_MOST_MEMORY = 512 << 20
_MOST_ADDED = 2**20  # characters, beyond those of the user's text
_BOOT = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"


def render(template: str, text: str, special_tokens: Mapping[str, str]) -> str:
    """The text as a user's turn, followed by the start of the answer."""
    try:
        version = importlib.metadata.version("jinja2")
    except ImportError:
        version = "0"
    if tuple(map(int, re.findall(r"\d+", version))) < _LEAST_JINJA:
        raise Error("this needs jinja2 3.1.6 or later", "Install pt2kit with its `hf` extra.")
    request = json.dumps([template, text, special_tokens]).encode()
    reply = {"error": f"it takes more than {_PROCESSOR_SECONDS} seconds"}
    with suppress(subprocess.TimeoutExpired):
        done = subprocess.run(
            [sys.executable, "-c", _BOOT, *sys.path],
            input=request,
            capture_output=True,
            timeout=_WAITING_SECONDS,
        )
        if done.returncode == 0:
            reply = json.loads(done.stdout)
        elif done.returncode > 0:
            reply = {"error": done.stderr.decode(errors="replace").strip().rpartition("\n")[2]}
    if "error" in reply:
        raise InputError(f"the chat template failed: {reply['error']}", "Leave out --chat.")
    return reply["text"]


def serve() -> None:
    """The process's whole work: one request on its standard input, and one reply."""
    template, text, special_tokens = json.load(sys.stdin)
    sandbox = _sandbox()
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        limits = {resource.RLIMIT_CPU: _PROCESSOR_SECONDS, resource.RLIMIT_AS: _MOST_MEMORY}
        for kind, most in limits.items():
            with suppress(ValueError):  # The process has a lower limit already.
                resource.setrlimit(kind, (most, most))
    messages = [{"role": "user", "content": text}]
    try:
        names = {**special_tokens, "messages": messages, "add_generation_prompt": True}
        result = sandbox.from_string(template).render(names, tools=None, documents=None)
        if len(result) > len(text) + _MOST_ADDED:
            _refuse(f"it adds more than {_MOST_ADDED:,} characters")
        reply = {"text": result}
    except MemoryError:
        reply = {"error": f"it takes more than {_MOST_MEMORY >> 20} MiB"}
    except Exception as error:  # noqa: BLE001  A template may fail in any way.
        reply = {"error": first_line(error)[:500]}
    json.dump(reply, sys.stdout)


def _sandbox() -> "ImmutableSandboxedEnvironment":
    """As in transformers, a template gets no class, and can't set a private attribute."""
    from jinja2.ext import Extension
    from jinja2.sandbox import ImmutableSandboxedEnvironment
    from jinja2.utils import Namespace

    class PublicNamespace(Namespace):
        def __setitem__(self, name: str, value: object) -> None:
            if name.startswith("_"):
                _refuse(f"it sets the private attribute {name!r}")
            super().__setitem__(name, value)

    class GenerationTag(Extension):
        """It marks the assistant's words for training, and changes no text."""

        tags = {"generation"}

        def parse(self, parser: "Parser") -> "list[Node]":
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    def tojson(
        value: object, ensure_ascii: bool = False, indent: int | str | None = None, **more: Any
    ) -> str:
        """Jinja's own escapes markup and sorts the keys."""
        layout = {name: more[name] for name in ("separators", "sort_keys") if name in more}
        return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **layout)

    def namespace(*args: object, **kwargs: object) -> Namespace:
        made = PublicNamespace()
        for name, value in dict(*args, **kwargs).items():
            made[name] = value
        return made

    def new_dict(*args: object, **kwargs: object) -> object:
        return dict(*args, **kwargs)

    vars(new_dict)["fromkeys"] = lambda *args: dict.fromkeys(*args)
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", GenerationTag]
    )
    sandbox.filters["tojson"] = tojson
    sandbox.globals.update(
        dict=new_dict,
        namespace=namespace,
        raise_exception=_refuse,
        strftime_now=lambda form: datetime.now().strftime(form),
    )
    return sandbox


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)
