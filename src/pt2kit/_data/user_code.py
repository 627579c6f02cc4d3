"""The user's own scripts and modules, by name. Nothing in an archive ever leads here."""

import importlib
import importlib.util
import itertools
import re
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, redirect_stdout
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from pt2kit._errors import Error, InputError, did_you_mean, first_line, listing
from pt2kit._torch.provenance import users_imports

if TYPE_CHECKING:
    import torch


_REFERENCE = re.compile(r"(.+\.py|[A-Za-z_][\w.]*):([A-Za-z_][\w.]*)", re.IGNORECASE)


def is_reference(text: str) -> bool:
    """Whether the text has the form `script.py:func` or `package.module:func`."""
    return _REFERENCE.fullmatch(text) is not None and not Path(text).exists()


@contextmanager
def running(what: str, *, may_import: bool = True) -> Iterator[None]:
    """Reports a failure of the user's code as theirs, and keeps its prints out of the report.

    With `may_import`, the operators that it registers count as brought by the user.
    """
    try:
        with redirect_stdout(sys.stderr), users_imports() if may_import else nullcontext():
            yield
    except Error:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [
            f
            for f in frames
            if not re.search(r"^<|[/\\](pt2kit|torch|importlib|contextlib)\b", f.filename)
        ]
        place = f"At {own[-1].filename}:{own[-1].lineno}. " if own else ""
        raise InputError(
            f"{what} raised {type(error).__name__}: {first_line(error)}",
            f"{place}--debug shows the traceback.",
        ) from error


def import_module(name: str) -> ModuleType:
    """A module by its name, or a script by its path."""
    if not name.lower().endswith(".py"):
        with running(f"importing {name!r}"):
            return importlib.import_module(name)
    path = Path(name).resolve()
    if not path.is_file():
        raise InputError(f"the script {name!r} doesn't exist", "Check the path.")
    for module in (sys.modules.get(path.stem), sys.modules.get(str(path))):
        if module and getattr(module, "__file__", None) == str(path):
            return module
    own_name = str(path) if path.stem in sys.modules else path.stem
    spec = importlib.util.spec_from_file_location(own_name, path)
    assert spec is not None and spec.loader is not None
    script = sys.modules[own_name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.parent))
    with running(f"importing {name!r}"):
        spec.loader.exec_module(script)
    return script


def named(reference: str) -> Callable[..., object]:
    """The function or module that `script.py:name` stands for."""
    match = _REFERENCE.fullmatch(reference)
    if match is None:
        raise InputError(
            f"{reference!r} doesn't name a function", "Write script.py:func or module:func."
        )
    found: Any = import_module(match[1])
    for name in match[2].split("."):
        if not hasattr(found, name):
            raise InputError(
                f"{match[1]} has no {match[2]!r}", did_you_mean(name, dir(found)).strip()
            )
        found = getattr(found, name)
    if not callable(found):
        raise InputError(f"{reference} is a {type(found).__name__}, not a function")
    return found  # type: ignore[no-any-return]


def function(reference: str) -> Callable[..., Any]:
    """The named function, wrapped so that its failures are reported as the user's."""
    found, calls = named(reference), itertools.count()

    def call(*args: object, **kwargs: object) -> object:
        # Listing the operators takes milliseconds, too long for a function of every batch.
        with running(reference, may_import=next(calls) == 0):
            return found(*args, **kwargs)

    vars(call)["described_by"] = (found, reference)  # How a store's recipe knows it again.
    return call


def import_all(names: Iterable[str]) -> None:
    for name in names:
        import_module(name)


def compiler_in(
    reference: str,
) -> Callable[["torch.export.ExportedProgram"], Callable[..., object]]:
    """The function itself, unwrapped: what it raises is a refusal, and not bad usage."""
    function(reference)  # This says what is wrong with a name that leads nowhere.
    module, _, name = reference.rpartition(":")
    compiler: Callable[[Any], Callable[..., Any]] = attrgetter(name)(import_module(module))
    return compiler


# What a user's factory function may return: a model, and perhaps its inputs.

_FIELDS = ("model", "args", "kwargs", "dynamic_shapes", "more_inputs")
_FORMS = "Return (model, args), (model, args, kwargs) or (model, args, kwargs, dynamic_shapes)."


class ModelAndInputs(Struct, frozen=True, kw_only=True):
    """`args` and `kwargs` are both None if no inputs came with the model, and else neither is."""

    model: "torch.nn.Module"
    args: tuple[Any, ...] | None = None
    kwargs: dict[str, Any] | None = None
    dynamic_shapes: Any = None
    more_inputs: Any = ()

    @property
    def has_inputs(self) -> bool:
        return self.args is not None


def model_and_inputs(result: object, source: str, *, needs_inputs: bool = False) -> ModelAndInputs:
    """Understand what the function named `source` returned.

    That is a model alone, a tuple in the order of `ModelAndInputs`' fields, or a dict or object
    with their names. With `needs_inputs`, a model alone is refused.
    """
    import torch

    given: dict[str, Any] = {"model": result}
    if not isinstance(result, torch.nn.Module):
        given = _by_name(result)
    if unknown := given.keys() - set(_FIELDS):
        raise InputError(f"{source} returned {listing(unknown)}", f"Use {listing(_FIELDS)}.")
    is_alone = isinstance(result, torch.nn.Module | tuple | list) and len(given) == 1
    if not isinstance(given.get("model"), torch.nn.Module) or (needs_inputs and is_alone):
        wanted = "a model and its inputs" if needs_inputs else "a model, or a model and its inputs"
        raise InputError(
            f"{source} must return {wanted}, but returned a {type(result).__name__}", _FORMS
        )
    args, kwargs = _call(given.get("args"), given.get("kwargs"))
    return ModelAndInputs(
        model=given["model"],
        args=args,
        kwargs=kwargs,
        dynamic_shapes=given.get("dynamic_shapes"),
        more_inputs=given.get("more_inputs", ()),
    )


def _by_name(result: object) -> dict[str, Any]:
    if isinstance(result, tuple | list) and len(result) <= len(_FIELDS):
        return dict(zip(_FIELDS, result, strict=False))
    if isinstance(result, Mapping):
        return dict(result)
    return {name: getattr(result, name) for name in _FIELDS if hasattr(result, name)}


def _call(
    args: object, kwargs: object
) -> tuple[tuple[object, ...] | None, dict[str, object] | None]:
    """As a function's own `args` and `kwargs`, but `args` may also be the pair of the two."""
    from pt2kit._runtime.containers import Inputs, as_call, given_call

    if args is None and kwargs is None:
        return None, None
    if kwargs is None and type(args) is tuple:
        return as_call(args)
    return given_call(Inputs(args, kwargs))
