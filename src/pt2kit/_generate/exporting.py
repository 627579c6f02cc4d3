"""Exports a Hugging Face model with a cache that is passed in and out, and proves it by a run.

The programs take plain tensors, so stock torch runs them without transformers.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.export import Dim

from pt2kit._bridge.from_exported import from_exported
from pt2kit._errors import Error, InputError, first_line
from pt2kit._generate.decoder import Decoder
from pt2kit._generate.loop import DECODER, ENCODER, encoded
from pt2kit._generate.stepping import Stepper
from pt2kit._inputs.hub.describing import describe
from pt2kit._inputs.hub.description import with_description
from pt2kit._inputs.hub.processors import extra
from pt2kit._ir.program import Program
from pt2kit._torch.serde import quiet_logs

Tensors = dict[str, torch.Tensor]
_TRIAL_PIECES = (1, 4, 1, 1)  # From an empty cache, with sizes that export takes for granted.


class _Shell(torch.nn.Module):
    """Has the model's children under their own names, so that addresses are the eager model's."""

    def __init__(self, model: Any, body: Callable[[Tensors], Tensors], names: list[str]) -> None:
        super().__init__()
        for name, child in model.named_children():
            self.add_module(name, child)

        def forward(**inputs: torch.Tensor) -> Tensors:
            return body({name: inputs[name] for name in names})

        # Export names the inputs, and matches their dynamic sizes, by the signature.
        keywords = [inspect.Parameter(n, inspect.Parameter.POSITIONAL_OR_KEYWORD) for n in names]
        vars(forward)["__signature__"] = inspect.Signature(keywords)
        self.forward = forward
        self.training = False


class _Calls:
    """The model's `forward`, with its cache as named tensors."""

    def __init__(self, model: Any) -> None:
        self._model = model
        takes = inspect.signature(model.forward).parameters
        self._keyword = next((name for name in ("cache", "past_key_values") if name in takes), "")
        if not self._keyword or not model.can_generate():
            raise InputError(
                f"{type(model).__name__} doesn't generate text with a cache", "Leave out --cache."
            )
        self.has_encoder = bool(model.config.is_encoder_decoder)
        self.ids = "decoder_input_ids" if self.has_encoder else "input_ids"
        self._transformers = extra("transformers")

    def _forward(self, own: Any, cross: Any, **inputs: Any) -> Any:
        cache = self._transformers.EncoderDecoderCache(own, cross) if self.has_encoder else own
        return self._model.forward(**inputs, **{self._keyword: cache}, use_cache=True)

    def _cache(self, inputs: Tensors, prefix: str) -> Any:
        cache = self._transformers.DynamicCache()
        tensors = [tensor for name, tensor in inputs.items() if name.startswith(prefix)]
        for layer, (keys, values) in enumerate(zip(tensors[::2], tensors[1::2], strict=True)):
            # An update with the tensors themselves would copy them at every step.
            cache.update(keys[:, :, :0], values[:, :, :0], layer)
            cache.layers[layer].keys, cache.layers[layer].values = keys, values
        return cache

    def encode(self, inputs: Tensors) -> Tensors:
        """Only the decoder knows how to project the encoder's states, so it takes one step."""
        own, cross = self._cache({}, ""), self._cache({}, "")
        start = torch.zeros(1, 1, dtype=torch.int64)
        output = self._forward(own, cross, **inputs, decoder_input_ids=start)
        return {"encoder_states": output.encoder_last_hidden_state, **_named(cross, "cross")}

    def step(self, inputs: Tensors) -> Tensors:
        own, cross = self._cache(inputs, "past"), self._cache(inputs, "cross")
        given: dict[str, Any] = {self.ids: inputs[self.ids]}
        if self.has_encoder:
            given["encoder_outputs"] = (inputs["encoder_states"],)
        return {"logits": self._forward(own, cross, **given).logits, **_named(own, "present")}


def _named(cache: Any, prefix: str) -> Tensors:
    return {
        f"{prefix}_{kind}_{number}": getattr(layer, kind)
        for number, layer in enumerate(cache.layers)
        for kind in ("keys", "values")
    }


def pretrained_with_cache(
    model: Any, source: str, processor: str | None = None, task: str | None = None
) -> dict[str, Program]:
    """`cached_programs`, each with the tokenizer and the settings that `source` has."""
    description = describe(source, processor, task)
    return {
        name: with_description(own, description) for name, own in cached_programs(model).items()
    }


def cached_programs(model: Any) -> dict[str, Program]:
    """The decoder, and the encoder if there is one. They share the model's weights."""
    calls = _Calls(model)
    try:
        with torch.no_grad(), quiet_logs():
            programs = _exported(model, calls)
    except Error:
        raise
    except Exception as error:  # The model's own code is being judged.
        raise InputError(
            f"can't export {type(model).__name__} with a cache: {first_line(error)}",
            "Leave out --cache: `pt2 generate` also drives a file with none.",
        ) from error
    _verify(model, calls, programs)
    return programs


def _exported(model: Any, calls: _Calls) -> dict[str, Program]:
    def export(body: Callable[[Tensors], Tensors], inputs: Tensors, sizes: Any) -> Program:
        shell = _Shell(model, body, list(inputs))
        return from_exported(torch.export.export(shell, (), inputs, dynamic_shapes=sizes))

    programs, context = {}, {}
    source = _source(model, 7) if calls.has_encoder else {}
    is_text = "input_ids" in source
    if source:
        sizes = {name: {1: Dim.DYNAMIC} if is_text else None for name in source}
        programs[ENCODER] = export(calls.encode, source, sizes)
        context = {name: tensor.contiguous() for name, tensor in calls.encode(source).items()}
    _, *present = calls.step({calls.ids: _some_ids(5), **context}).items()
    past = {name.replace("present", "past"): tensor.contiguous() for name, tensor in present}
    inputs = {calls.ids: _some_ids(3), **context, **past}
    axes = {name: 2 if tensor.ndim == 4 else 1 for name, tensor in inputs.items()}
    sizes = {
        name: {axis: Dim.DYNAMIC} if is_text or name not in context else None
        for name, axis in axes.items()
    }
    return {DECODER: export(calls.step, inputs, sizes), **programs}


def _some_ids(count: int) -> torch.Tensor:
    return torch.arange(3, 3 + count)[None]


def _source(model: Any, length: int) -> Tensors:
    """An input for the encoder."""
    config, name = model.config, model.main_input_name
    if name == "input_ids":
        return {name: _some_ids(length)}
    if name != "input_features" or not hasattr(config, "max_source_positions"):
        raise InputError(f"can't make {name} for {type(model).__name__}", "Leave out --cache.")
    shape = (1, config.num_mel_bins, 2 * config.max_source_positions)
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(length))
    return {name: noise.to(model.dtype)}


def _verify(model: Any, calls: _Calls, programs: dict[str, Program]) -> None:
    """Piece by piece with the cache, the programs must give what the model gives with none."""
    source = _source(model, 4) if calls.has_encoder else {}
    ids = _some_ids(sum(_TRIAL_PIECES))
    with torch.no_grad():
        expected = model.forward(**source, **{calls.ids: ids}, use_cache=False).logits[0].float()
    context = encoded(programs[ENCODER], source, None) if source else {}
    decoder = Decoder(Stepper(programs[DECODER], None), context)
    allowed = max(1e-3, 16 * torch.finfo(model.dtype).eps) * float(expected.abs().max())
    pieces: Sequence[torch.Tensor] = ids[0].split(_TRIAL_PIECES)
    length = 0
    for piece in pieces:
        length += len(piece)
        error = float((decoder.read(piece.tolist())[0] - expected[length - 1]).abs().max())
        if not error <= allowed:
            raise InputError(
                f"with a cache, the scores after {length} tokens are off by {error:.3g}",
                "Leave out --cache: `pt2 generate` also drives a file with none.",
            )
