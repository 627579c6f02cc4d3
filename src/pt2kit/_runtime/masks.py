"""A program's padding masks. Only finding them in a graph needs torch."""

from collections.abc import Mapping
from typing import Any

from pt2kit._ir.program import Program
from pt2kit._runtime.arrays import MASK, Array, Mask, TensorOrArray, is_array
from pt2kit._runtime.artefact import Artefact, as_input

__all__ = ["MASK", "Mask", "masks_among", "masks_for", "padding_masks", "real_tokens"]


def padding_masks(program: Program) -> dict[str, Mask]:
    """The inputs that are padding masks, by name and in order.

    Hugging Face's name for a mask counts only where the graph shows nothing.
    """

    def find() -> dict[str, Mask]:
        if isinstance(program, Artefact) and program.stored:
            return {mask.name: mask for mask in program.stored.masks}
        samples = program.read_samples() or [None] * len(program.inputs)
        found = {}
        for port, sample in zip(program.inputs, samples, strict=True):
            if port.spec.kind != "tensor" or len(port.spec.shape) < 2:
                continue
            mask = None
            if program.graph.nodes:
                from pt2kit._runtime.mask_inference import mask_by_use

                mask = mask_by_use(program, port.name, sample)
            if mask is None and port.name.endswith(MASK) and len(port.spec.shape) == 2:
                mask = _mask_by_name(program, port.name)
            if mask:
                found[port.name] = mask
        return found

    return program.memo("padding masks", find)


def masks_among(program: Program, columns: Mapping[str, object]) -> dict[str, Mask]:
    """The masks among some named values. A tokenizer's counts even if the program takes none."""
    masks = {name: mask for name, mask in padding_masks(program).items() if name in columns}
    for name in columns:
        if str(name).endswith(MASK) and name not in program.user_inputs:
            masks[name] = _mask_by_name(program, name)
    return masks


def real_tokens(program: Program, columns: Mapping[str, object], name: str) -> Any:
    """`[rows, tokens]`, False where the input `name` is padding. None if no mask covers it."""
    data: Any = columns.get(name)
    for mask in masks_among(program, columns).values():
        values = columns[mask.name]
        if name in mask.covers and is_array(values) and is_array(data):
            real = mask.tokens(values)
            if real.shape == data.shape[:2]:
                return real
    return None


def masks_for(program: Program, name: str, real: Array) -> dict[str, TensorOrArray]:
    """The program's masks of the input `name`, whose real tokens are those where `real` isn't 0."""
    made = {}
    for mask in padding_masks(program).values():
        spec = program.graph.spec_of(program.user_inputs[mask.name])
        if name in mask.covers and len(spec.shape) == 2:
            made[mask.name] = as_input(program, mask.values(real != 0, spec.dtype))
    return made


def _mask_by_name(program: Program, name: str) -> Mask:
    """`decoder_attention_mask` belongs to the first input that is `decoder` or `decoder_...`."""
    prefix = name.removesuffix(MASK)
    owners = [
        port.name
        for port in program.inputs
        if f"{port.name}_".startswith(prefix) and port.name != name and len(port.spec.shape) >= 2
        if prefix or not port.name.startswith("decoder_")
    ]
    return Mask(name, "keeps", tuple(owners[:1]))
