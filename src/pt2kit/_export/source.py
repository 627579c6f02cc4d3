"""The model to export and its example, from a module, `script.py:func`, `hf:ID` or a folder."""

import inspect
import os
from collections.abc import Sequence

import torch
from msgspec import Struct, structs

from pt2kit._data import user_code
from pt2kit._data.processors.hugging_face import is_pretrained
from pt2kit._data.user_code import ModelAndInputs, model_and_inputs
from pt2kit._errors import InputError
from pt2kit._export.pretrained import HubOptions, pretrained_model, with_example
from pt2kit._runtime.bridge.frames import ROOT, Place, caller, definition
from pt2kit._runtime.containers import Inputs

ModelSource = torch.nn.Module | str | os.PathLike[str]


class ModelRequest(Struct, frozen=True, kw_only=True):
    """What the user gave to `check` or `export`. Those describe each field."""

    source: ModelSource
    inputs: Inputs
    dynamic_shapes: object
    more_inputs: object
    hub: HubOptions
    texts: Sequence[str]
    images: Sequence[str]

    @property
    def name(self) -> str | None:
        return os.fspath(self.source) if isinstance(self.source, str | os.PathLike) else None

    @property
    def is_pretrained(self) -> bool:
        return self.name is not None and is_pretrained(self.name)

    @property
    def has_inputs(self) -> bool:
        args, kwargs = self.inputs
        return bool(kwargs) or not isinstance(args, tuple) or bool(args)


class Opened(Struct, frozen=True, kw_only=True):
    """`origin` is the line where the model was made. `notes` say what example it was given."""

    origin: Place
    given: ModelAndInputs
    notes: tuple[str, ...] = ()


def opened(request: ModelRequest) -> Opened:
    """What the caller gives has the last word over what came with the model."""
    hub, is_processed = request.hub, bool(request.texts or request.images)
    if hub.dims and (request.has_inputs or request.dynamic_shapes):
        raise InputError("dims can't go with inputs or dynamic_shapes", "Use dynamic_shapes alone.")
    if is_processed and request.has_inputs:
        raise InputError("give either inputs, or text and images, not both")
    origin, given = _model(request, needs_inputs=not (is_processed or request.has_inputs))
    notes: tuple[str, ...] = ()
    if request.has_inputs:
        given = structs.replace(given, args=request.inputs.args, kwargs=request.inputs.kwargs)
    elif is_processed or request.is_pretrained:
        processor = hub.processor or (request.name if request.is_pretrained else None)
        if processor is None:
            raise InputError(
                "--text and --image need a processor", "Add --processor hf:OWNER/NAME."
            )
        given = with_example(given.model, processor, hub.dims, request.texts, request.images)
        shapes = (f"{name} {list(own.shape)}" for name, own in (given.kwargs or {}).items())
        notes = (f"{type(given.model).__name__}, with the example {', '.join(shapes)}.",)
    if request.dynamic_shapes is not None:
        given = structs.replace(given, dynamic_shapes=request.dynamic_shapes)
    if not isinstance(request.more_inputs, tuple) or request.more_inputs:
        given = structs.replace(given, more_inputs=request.more_inputs)
    return Opened(origin=origin, given=given, notes=notes)


def _model(request: ModelRequest, *, needs_inputs: bool) -> tuple[Place, ModelAndInputs]:
    source, nowhere = request.source, Place(ROOT, "", 0)
    if not isinstance(source, str | os.PathLike):
        request.hub.refuse_for_a_module()
        return caller(), ModelAndInputs(model=source)
    name = os.fspath(source)
    if request.is_pretrained:
        return nowhere, ModelAndInputs(model=pretrained_model(name, request.hub))
    if not user_code.is_reference(name):
        raise InputError(
            f"{name!r} is {'exported already' if name.endswith('.pt2') else 'not a model source'}",
            "Write script.py:func, hf:OWNER/NAME, or the path of a model's folder.",
        )
    request.hub.refuse_for_a_module()
    factory = user_code.function(name)
    given = model_and_inputs(factory(), name, needs_inputs=needs_inputs)
    return definition(
        inspect.getclosurevars(factory).nonlocals.get("found"), ROOT
    ) or nowhere, given
