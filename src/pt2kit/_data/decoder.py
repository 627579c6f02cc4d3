"""A language model's program, fed so that it gives the scores of the next token."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from pt2kit._archive.limits import enforce
from pt2kit._archive.source import DeviceLike
from pt2kit._data.processors.raw_inputs import CACHE_RANK, empty_cache, largest
from pt2kit._errors import InputError, listing
from pt2kit._ir.graph.state import mutated_weights
from pt2kit._ir.program import Port, Program
from pt2kit._runtime.arrays import is_array, is_tensor
from pt2kit._runtime.artefact import Artefact, as_input
from pt2kit._runtime.calls import Caller, caller_of
from pt2kit._runtime.masks import padding_masks

DECODER = "model"  # The name that `torch.export.load` looks for.
ENCODER = "encoder"
COUNTERS = ("cache_position", "position_ids")
_MOST_TOKENS = 2**24


class Decoder:
    """The program's signature shows where it keeps the past.

    1. In tensors that it takes and returns, longer each time, as with a `DynamicCache`.
    2. In buffers that it writes at `cache_position`, as with a static cache.
    3. Nowhere, so that it must read the whole text again for each token.

    `context` has the inputs that stay the same at each step, such as an encoder's results.
    `on_call` is shown the flat inputs of each call. `ids` names the input that takes the tokens.
    Once the text is longer than `rereads_after`, the cache is made again from its start.
    Inputs and scores are tensors for a program, and NumPy arrays for an artefact.
    """

    def __init__(
        self,
        stepper: Caller,
        context: Mapping[str, object],
        on_call: Callable[[list[object]], object] = lambda _: None,
        *,
        ids: str | None = None,
        rereads_after: int = 0,
    ) -> None:
        self._rereads_after = rereads_after
        self._on_call = on_call
        self._stepper = stepper
        program = stepper.program
        self._ports = {port.name: port for port in program.inputs}
        usual = "decoder_input_ids" if "decoder_input_ids" in self._ports else "input_ids"
        self._ids = ids or usual
        if self._ids not in self._ports or len(self._ports[self._ids].spec.shape) != 2:
            raise InputError(
                f"the program takes {listing(self._ports, 4)}, so it is no language model",
                "Export one with `pt2 export hf:OWNER/NAME --cache`.",
            )
        self._context = dict(context)
        self._masks = [
            mask
            for name, mask in padding_masks(program).items()
            if name not in context and len(self._ports[name].spec.shape) == 2
        ]
        made = (self._ids, *COUNTERS, *context, *(mask.name for mask in self._masks))
        free = [port for port in program.inputs if port.name not in made]
        caches = [port for port in free if len(port.spec.shape) == CACHE_RANK]
        self._past = self._no_past = {port.name: empty_cache(program, port) for port in caches}
        for port in free:
            if port.name in self._past:
                continue
            if port.spec.shape:
                raise InputError(f"can't make the input {port.name!r} for a step of generation")
            self._context[port.name] = _sample_of(program, port)
        self._state = [program.weights[name] for name in _carried_weights(program)]
        self._is_static = bool(self._state) and "cache_position" in self._ports
        self.has_cache = bool(self._past) or self._is_static
        if self._state and not self._is_static:
            raise InputError("the program keeps state, but takes no cache_position")
        self.width = self._most(self._ids, 1)
        self._tokens: list[int] = []
        self._places: list[int] = []

    @property
    def length(self) -> int:
        """How many tokens it has read."""
        return len(self._tokens)

    def fork(self) -> "Decoder":
        """One that goes on from here by itself. A call makes a new cache, so this one is shared."""
        if self._is_static:
            raise InputError(
                "a static cache holds one text, so it can't be searched with beams",
                "Give --num-beams 1, or export the model with `pt2 export --cache`.",
            )
        other = copy.copy(self)
        other._tokens = list(self._tokens)
        return other

    def _most(self, name: str, axis: int) -> int | None:
        """The largest size that an axis takes, if it has a limit."""
        return largest(self._stepper.program, self._ports[name].spec.shape[axis])

    @property
    def capacity(self) -> int | None:
        """How many tokens the program can read in all, if it says."""
        if self._past:
            most = self._most(next(iter(self._past)), 2)
            return most and most + 1
        if not self._is_static:
            return self.width
        shapes = (weight.spec.shape for weight in self._state)
        lengths = (shape[2] for shape in shapes if len(shape) == CACHE_RANK)
        return max((length for length in lengths if isinstance(length, int)), default=None)

    def read(self, tokens: Sequence[int]) -> tuple[Any, dict[str, Any]]:
        """The scores of the token that follows these, and what the last call captured."""
        if not self.has_cache:
            self._tokens += tokens
            return self._call(self._tokens, 0)
        if 0 < self.length <= self._rereads_after < self.length + len(tokens):
            tokens, self._tokens = [*self._tokens, *tokens], []
            self._past = self._no_past
        width = self.width or len(tokens)
        for start in range(0, len(tokens), width):
            piece = tokens[start : start + width]
            result = self._call(piece, len(self._tokens))
            self._tokens += piece
        return result

    def inputs(self, ids: Sequence[int], start: int = 0) -> list[Any]:
        """The flat inputs of one call that reads these tokens, after `start` earlier ones."""
        port = self._ports[self._ids]
        rows = port.spec.shape[0] if isinstance(port.spec.shape[0], int) else 1
        filling = self._filling(ids)
        enforce("the number of tokens in one call", rows * (len(ids) + filling), _MOST_TOKENS)
        positions = np.arange(start, start + len(ids) + filling)
        made = {
            self._ids: np.array([[*ids, *[0] * filling]] * rows),
            "cache_position": positions,
            "position_ids": positions[None].repeat(rows, 0),
        }
        for mask in self._masks:
            real = np.arange(start + len(positions)) < start + len(ids)
            made[mask.name] = mask.values(real[None].repeat(rows, 0), self._dtype(mask.name))
        given = self._context | self._past
        for name in made.keys() & self._ports.keys() - given.keys():
            given[name] = as_input(self._stepper.program, made[name], self._dtype(name))
        return [given[name] for name in self._ports]

    def _dtype(self, name: str) -> str:
        return self._ports[name].spec.dtype

    def _filling(self, ids: Sequence[int]) -> int:
        """A fixed length is filled on the right, which no earlier token of a causal model sees."""
        width = self._ports[self._ids].spec.shape[1]
        return width - len(ids) if isinstance(width, int) and not self.has_cache else 0

    def _call(self, ids: Sequence[int], start: int) -> tuple[Any, dict[str, Any]]:
        leaves = self.inputs(ids, start)
        self._on_call(leaves)
        outputs, captured = self._stepper(leaves)
        self._places = self._places or self._places_in(outputs)
        scores, *present = (outputs[place] for place in self._places)
        self._past = dict(zip(self._past, present, strict=True))
        last = scores[0, -1 - self._filling(ids)]
        return last.float().cpu() if is_tensor(last) else np.asarray(last, np.float32), captured

    def _places_in(self, outputs: list[object]) -> list[int]:
        """Where the scores are among a call's outputs, and then the tensors of the cache."""
        names = list(self._stepper.program.user_outputs)
        ranks = {place: value.ndim for place, value in enumerate(outputs) if is_array(value)}
        scores = names.index("logits") if "logits" in names else next(iter(ranks), 0)
        if ranks.get(scores) != 3 or "last_hidden_state" in names:
            raise InputError(
                "the program gives no scores for each token, so it is no language model",
                "Export one with `pt2 export hf:OWNER/NAME --cache`.",
            )
        present = [place for place, rank in ranks.items() if rank == CACHE_RANK and self._past]
        if len(present) != len(self._past):
            raise InputError(
                f"the program takes {len(self._past)} cache tensors, but gives {len(present)}"
            )
        return [scores, *present]


def cache_inputs(program: Program) -> list[Port]:
    """The inputs that hold a decoder's past. Each grows along its axis of tokens.

    An image may grow along that axis too. So an input that isn't named as a past counts only in a
    program that takes token ids, and only if its heads and its width are fixed. What a decoder
    keeps of its encoder's input doesn't grow.
    """
    takes_ids = any(len(p.spec.shape) == 2 and "int" in p.spec.dtype for p in program.inputs)
    found = []
    for port in program.inputs:
        if len(port.spec.shape) != CACHE_RANK or port.name.startswith("cross"):
            continue
        _, heads, length, width = port.spec.shape
        has_its_form = takes_ids and isinstance(heads, int) and isinstance(width, int)
        if not isinstance(length, int) and ("past_" in port.name or has_its_form):
            found.append(port)
    return found


def _carried_weights(program: Program) -> set[str]:
    """Those through which a call affects the next. LongRoPE overwrites its own before any read."""
    carried = mutated_weights(program)
    for value, name in program.weight_inputs.items():
        if name in carried:
            own = program.flow.root.names[value]
            users = program.flow.users[own]
            if all(s.node.op in ("copy", "copy_") and own not in s.reads[1:] for s in users):
                carried = carried - {name}
    return carried


def _sample_of(program: Program, port: Port) -> object:
    """What a setting such as `use_cache` was at export."""
    if isinstance(program, Artefact):
        return port.spec.value
    from pt2kit._runtime.inputs import sample_inputs

    samples = zip(program.user_inputs, sample_inputs(program) or (), strict=False)
    return dict(samples).get(port.name)


def encoded(
    encoder: Program, inputs: Mapping[str, object], device: DeviceLike
) -> dict[str, object]:
    """The encoder's results, under the names by which the decoder takes them."""
    outputs, _ = caller_of(encoder, device)([inputs[name] for name in encoder.user_inputs])
    return dict(zip(encoder.user_outputs, outputs, strict=True))
