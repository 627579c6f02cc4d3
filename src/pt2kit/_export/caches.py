"""Exports a Hugging Face model with a cache that is passed in and out, and proves it by a run.

The programs take plain tensors, so stock torch runs them without transformers.
"""

import copy
import dataclasses
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch.export import Dim

from pt2kit._archive.description import with_description
from pt2kit._data.decoder import DECODER, ENCODER, Decoder, encoded
from pt2kit._data.processors.describe import describe
from pt2kit._data.processors.hugging_face import extra
from pt2kit._errors import Error, InputError, first_line
from pt2kit._export.pretrained import HubOptions
from pt2kit._ir.program import Program
from pt2kit._ir.sizes.constraints import Constraints
from pt2kit._ir.sizes.symbolic import Expr
from pt2kit._judge.policy import Criteria, policy_for
from pt2kit._notices import quiet_logs
from pt2kit._report.analysis.precision import precision_of
from pt2kit._runtime.bridge.module_records import recorded_export, recorded_program
from pt2kit._runtime.bridge.to_exported import as_exported
from pt2kit._runtime.metrics import measure
from pt2kit._runtime.stepper import Stepper
from pt2kit._runtime.tensors import short_name
from pt2kit._torch.tracing import assume

Tensors = dict[str, torch.Tensor]
_SOURCE_LENGTH = 7
_TRIAL_PIECES = (1, 4, 1, 1)  # From an empty cache, with sizes that export takes for granted.


class _Shell(torch.nn.Module):
    """Has the model's children under their own names, so that addresses are the eager model's."""

    def __init__(self, model: torch.nn.Module, body: Callable[[Tensors], Tensors]) -> None:
        super().__init__()
        for name, child in model.named_children():
            self.add_module(name, child)
        self._body = body
        self.training = False

    def forward(self, **inputs: torch.Tensor) -> Tensors:
        return self._body(inputs)

    def taking(self, names: list[str]) -> "_Shell":
        """Export names the inputs, and matches their dynamic sizes, by the signature."""

        def forward(**inputs: torch.Tensor) -> Tensors:
            return self._body({name: inputs[name] for name in names})

        keywords = [inspect.Parameter(n, inspect.Parameter.POSITIONAL_OR_KEYWORD) for n in names]
        vars(forward)["__signature__"] = inspect.Signature(keywords)
        vars(self)["forward"] = forward
        return self


def _shell(model: object, body: Callable[[Tensors], Tensors]) -> _Shell:
    """Its class has the model's name, which is what the program records for its root."""
    named = type(type(model).__name__, (_Shell,), {"__module__": type(model).__module__})
    shell: _Shell = named(model, body)
    return shell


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
        transformers = extra("transformers")
        self._new_cache = transformers.DynamicCache
        self._both_caches = transformers.EncoderDecoderCache
        # As in `generate`, a prompt's earlier positions get no scores.
        self._last_only = {"logits_to_keep": 1} if "logits_to_keep" in takes else {}
        # A layer starts with its first update, which would leave idle nodes in the graph.
        started, nothing = self._new_cache(), torch.zeros(1, 1, 0, 1)
        started.update(nothing.to(model.dtype), nothing.to(model.dtype), 0)
        self._started_layer = started.layers[0]

    def _forward(self, own: object, cross: object, **inputs: object) -> Any:
        cache = self._both_caches(own, cross) if self.has_encoder else own
        return self._model.forward(**inputs, **{self._keyword: cache}, use_cache=True)

    def _cache(self, inputs: Tensors, prefix: str) -> Any:
        cache = self._new_cache()
        tensors = [tensor for name, tensor in inputs.items() if name.startswith(prefix)]
        for keys, values in zip(tensors[::2], tensors[1::2], strict=True):
            layer = copy.copy(self._started_layer)
            layer.keys, layer.values = keys, values
            cache.layers.append(layer)
        return cache

    def scores(
        self, source: Tensors, pieces: Sequence[torch.Tensor], *, has_cache: bool
    ) -> list[torch.Tensor]:
        """The model's own after each piece: with a cache that it makes itself, or with none."""
        forward = partial(self._model.forward, **source, use_cache=has_cache)
        if not has_cache:
            whole = forward(**{self.ids: torch.cat(list(pieces))[None]}).logits[0]
            return [part[-1] for part in whole.split([len(piece) for piece in pieces])]
        found, cache = [], None
        for piece in pieces:
            output = forward(**{self.ids: piece[None], self._keyword: cache})
            found.append(output.logits[0, -1])
            cache = getattr(output, "cache" if hasattr(output, "cache") else "past_key_values")
        return found

    def encode(self, inputs: Tensors) -> Tensors:
        """Only the decoder knows how to project the encoder's states, so it takes one step."""
        own, cross = self._cache({}, ""), self._cache({}, "")
        start = torch.zeros(1, 1, dtype=torch.int64)
        output = self._forward(own, cross, **inputs, decoder_input_ids=start)
        return {"encoder_states": output.encoder_last_hidden_state, **_named(cross, "cross")}

    def step(self, inputs: Tensors) -> Tensors:
        _tie_lengths(inputs, ("past",))
        _tie_lengths(inputs, ("encoder_states", "cross"))
        own, cross = self._cache(inputs, "past"), self._cache(inputs, "cross")
        given: dict[str, Any] = {self.ids: inputs[self.ids], **self._last_only}
        if self.has_encoder:
            given["encoder_outputs"] = (inputs["encoder_states"],)
        return {"logits": self._forward(own, cross, **given).logits, **_named(own, "present")}


def _tie_lengths(inputs: Tensors, prefixes: tuple[str, ...]) -> None:
    """Tells export that these hold as many tokens each. It would give each a size of its own."""
    tensors = [tensor for name, tensor in inputs.items() if name.startswith(prefixes)]
    lengths = [tensor.shape[_token_axis(tensor)] for tensor in tensors]
    for length in lengths[1:]:
        assume(length == lengths[0])


def _named(cache: Any, prefix: str) -> Tensors:
    return {
        f"{prefix}_{kind}_{number}": getattr(layer, kind)
        for number, layer in enumerate(cache.layers)
        for kind in ("keys", "values")
    }


def pretrained_with_cache(
    model: object, source: str, options: HubOptions, criteria: Criteria
) -> dict[str, Program]:
    """`cached_programs`, each with the tokenizer and the settings that `source` has."""
    description = describe(source, options.processor, options.task)
    return {
        name: with_description(own, description)
        for name, own in cached_programs(model, criteria).items()
    }


def cached_programs(model: object, criteria: Criteria | None = None) -> dict[str, Program]:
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
    _verify(model, calls, programs, criteria or Criteria())
    for program in programs.values():
        as_exported(program, None, copy=False)  # Raises if stock torch won't load it.
    return programs


def _exported(model: object, calls: _Calls) -> dict[str, Program]:
    def export(body: Callable[[Tensors], Tensors], inputs: Tensors, sizes: Any) -> Program:
        shell = _shell(model, body).taking(list(inputs))
        traced = partial(torch.export.export, shell, (), inputs, dynamic_shapes=sizes)
        with _shared_heads():
            return _without_ties(recorded_program(recorded_export(shell, traced)))

    programs, context = {}, {}
    source = _source(model, _SOURCE_LENGTH) if calls.has_encoder else {}
    if source:
        sizes = {name: {1: Dim.DYNAMIC} if name == "input_ids" else None for name in source}
        programs[ENCODER] = export(calls.encode, source, sizes)
        # The example is stored, and all of Whisper's results would add an eighth to its archive.
        context = {
            name: _dense(tensor.narrow(_token_axis(tensor), 0, _SOURCE_LENGTH))
            for name, tensor in calls.encode(source).items()
        }
    _, *present = calls.step({calls.ids: _some_ids(5), **context}).items()
    past = {name.replace("present", "past"): _dense(tensor) for name, tensor in present}
    inputs = {calls.ids: _some_ids(3), **context, **past}
    sizes = {name: {_token_axis(tensor): Dim.DYNAMIC} for name, tensor in inputs.items()}
    return {DECODER: export(calls.step, inputs, sizes), **programs}


def _without_ties(program: Program) -> Program:
    """Without the guards that say only that two axes are equal which have the same symbol."""
    constraints, kept = Constraints.of(program), []
    for text, guard in zip(program.guards, constraints.guards, strict=True):
        term = constraints.over_symbols(guard)
        if not (isinstance(term, Expr) and term.op == "Equality" and len(set(term.args)) == 1):
            kept.append(text)
    return dataclasses.replace(program, guards=tuple(kept))


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    """`contiguous` keeps the stride of an axis of size 1, whose symbol stock torch can't load."""
    return tensor.clone(memory_format=torch.contiguous_format)


def _token_axis(tensor: torch.Tensor) -> int:
    """A cache has its heads first."""
    return 2 if tensor.ndim == 4 else 1


@contextmanager
def _shared_heads() -> Iterator[None]:
    """Lets attention read grouped keys in place.

    Given a mask, transformers copies them for each head: the whole cache again, at every step.
    """
    attention = extra("transformers.integrations.sdpa_attention")
    usual = attention.use_gqa_in_sdpa
    attention.use_gqa_in_sdpa = lambda _mask, *tensors: usual(None, *tensors)
    try:
        yield
    finally:
        attention.use_gqa_in_sdpa = usual


def eager_like(program: Program, model: object) -> torch.nn.Module:
    """A Hugging Face model as a module that is called as this program of `cached_programs` is."""
    calls = _Calls(model)
    body = calls.step if calls.ids in program.user_inputs else calls.encode
    return _shell(model, body)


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


def _verify(model: Any, calls: _Calls, programs: dict[str, Program], criteria: Criteria) -> None:
    """Piece by piece with the cache, the programs must give what the model gives."""
    source = _source(model, 4) if calls.has_encoder else {}
    ids = _some_ids(sum(_TRIAL_PIECES))
    context = encoded(programs[ENCODER], source, None) if source else {}
    decoder = Decoder(Stepper(programs[DECODER], None), context)
    precision = precision_of(short_name(model.dtype))
    tolerance = policy_for(precision, precision, criteria, engines=("eager", "program")).tolerance
    pieces: Sequence[torch.Tensor] = ids[0].split(_TRIAL_PIECES)
    with torch.no_grad():
        # In half precision, a whole text is rounded so differently that the model itself is off.
        expected = calls.scores(source, pieces, has_cache=bool(precision.half))
    length = 0
    for piece, scores in zip(pieces, expected, strict=True):
        length += len(piece)
        errors = measure(scores.float(), decoder.read(piece.tolist())[0], tolerance)
        if not errors.ok:
            raise InputError(
                f"with a cache, the scores after {length} tokens are off by {errors.max_abs:.3g}",
                "Leave out --cache: `pt2 generate` also drives a file with none.",
            )
