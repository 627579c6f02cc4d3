"""What `pt2 check` and `pt2 export` share: a model from its source, and the check itself."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import click
from msgspec import Struct

from pt2kit._cli.shared import feeding, options, user_code
from pt2kit._cli.shared.console import note, progress
from pt2kit._errors import InputError, listing

if TYPE_CHECKING:
    from pt2kit._results.check import CheckReport

_FIELDS = ("model", "args", "kwargs", "dynamic_shapes", "more_inputs")


class Checking(Struct):
    strict: bool = False
    decompose: bool = False
    texts: tuple[str, ...] = ()
    images: tuple[str, ...] = ()
    processor: str | None = None
    imports: tuple[str, ...] = ()

    def check(self, source: str) -> CheckReport:
        from pt2kit._inputs.hub.processors import is_pretrained

        if not is_pretrained(source) and not user_code.is_reference(source):
            is_archive = source.endswith(".pt2")
            raise InputError(
                f"{source!r} is {'exported already' if is_archive else 'not a model source'}",
                "Write script.py:func, hf:OWNER/NAME, or the path of a model's folder.",
            )
        from pt2kit._check.check import check_from
        from pt2kit._eager.places import ROOT, Place, definition

        options.Opening(imports=self.imports).import_modules()
        origin = Place(ROOT, "", 0)
        if is_pretrained(source):
            from pt2kit._inputs.hub.pretrained import pretrained_model

            given = self._processed(pretrained_model(source, note), self.processor or source)
        else:
            function = user_code.function(source)
            given = _fields(function(), source)
            origin = (
                definition(inspect.getclosurevars(function).nonlocals.get("found"), ROOT) or origin
            )
            if self.texts or self.images:
                given = self._processed(given["model"], feeding.named_processor(self.processor))
        with progress("checking") as update:
            report = check_from(
                origin, **given, strict=self.strict, decompose=self.decompose, progress=update
            )
        _refuse_odd_paths(report)
        return report

    def _processed(self, model: Any, processor: str) -> dict[str, Any]:
        from pt2kit._inputs.hub.pretrained import dynamic_sizes, example_inputs
        from pt2kit._inputs.hub.processors import Processor

        inputs = example_inputs(model, Processor(processor), self.texts, self.images)
        shapes = ", ".join(f"{name} {list(tensor.shape)}" for name, tensor in inputs.items())
        note(f"{type(model).__name__}, with the example {shapes}")
        return {"model": model, "kwargs": inputs, "dynamic_shapes": dynamic_sizes(inputs)}


def _refuse_odd_paths(report: CheckReport) -> None:
    """Torch fails on every line of such a file, which is no fault of the model's."""
    from pt2kit._archive.source import is_utf8

    for finding in report.findings if report.exported is None else ():
        if not is_utf8(finding.file):
            raise InputError(
                f"torch can't trace the code in {finding.file!r}, since that path isn't UTF-8",
                "Rename the file, or its folder.",
            )


def _fields(result: Any, source: str) -> dict[str, Any]:
    """`check`'s arguments, from a tuple in their order, or a dict or object with their names."""
    import torch

    given: dict[str, Any] = {}
    if isinstance(result, tuple | list) and 2 <= len(result) <= len(_FIELDS):
        given = dict(zip(_FIELDS, result, strict=False))
    elif isinstance(result, Mapping):
        given = dict(result)
    elif not isinstance(result, torch.nn.Module):
        given = {name: getattr(result, name) for name in _FIELDS if hasattr(result, name)}
    if unknown := given.keys() - set(_FIELDS):
        raise InputError(f"{source} returned {listing(unknown)}", f"Use {listing(_FIELDS)}.")
    if not isinstance(given.get("model"), torch.nn.Module):
        raise InputError(
            f"{source} must return a model and its inputs, but returned a {type(result).__name__}",
            "Return (model, args), (model, args, kwargs) or (model, args, kwargs, dynamic_shapes).",
        )
    return given


checking = options.grouped(
    "checking",
    Checking,
    click.option("--strict", is_flag=True, help="Judge strict export, which uses dynamo."),
    click.option("--decompose", is_flag=True, help="Also judge lowering to core ATen."),
    *feeding.PROCESSOR_OPTIONS,
    options.import_option,
)
