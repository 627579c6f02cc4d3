"""The texts, images and sounds of one call as a program's inputs, and when padding is safe."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
from msgspec import Struct

from pt2kit._archive.description import SentenceRules
from pt2kit._data.loose_inputs import LooseInputs
from pt2kit._data.processors.hugging_face import EMBEDDING, Processor
from pt2kit._data.processors.sounds import Sound, uneven_sounds
from pt2kit._data.processors.stored import StoredProcessor
from pt2kit._errors import Error, InputError, listing
from pt2kit._ir.program import Port, Program
from pt2kit._ir.sizes.constraints import Constraints
from pt2kit._notices import notify
from pt2kit._runtime.arrays import Array, TensorOrArray, is_array, to_array
from pt2kit._runtime.artefact import Artefact, as_input
from pt2kit._runtime.calls import named_results
from pt2kit._runtime.masks import MASK, masks_for, padding_masks

if TYPE_CHECKING:
    import torch
    from PIL.Image import Image


class RawInputs(Struct, frozen=True, kw_only=True):
    """`images` are paths or PIL images. `truncate` cuts a text that the program can't take."""

    texts: Sequence[str] = ()
    text_pairs: Sequence[str] = ()
    images: "Sequence[str | Image]" = ()
    sounds: Sequence[str | Sound] = ()
    truncate: bool = False

    def __post_init__(self) -> None:
        for text in (*self.texts, *self.text_pairs):
            if not isinstance(text, str):
                raise InputError(
                    f"a text must be a string, not a {type(text).__name__}",
                    "Give the second of a pair as text_pair.",
                )
        if self.text_pairs and len(self.text_pairs) != len(self.texts):
            raise InputError(
                f"there are {len(self.texts)} of text, but {len(self.text_pairs)} of text_pair",
                "Give one --text-pair for each --text.",
            )

    def __bool__(self) -> bool:
        return bool(self.texts or self.images or self.sounds)

    def tensors(
        self, program: Program, processor: Processor | StoredProcessor
    ) -> dict[str, TensorOrArray]:
        """As `program_inputs`."""
        longest = longest_text(program)
        made = program_inputs(
            program,
            processor,
            self.texts,
            self.images,
            self.sounds,
            text_pair=self.text_pairs,
            most=longest if self.truncate else None,
        )
        ids = made.get(input_for(program, "input_ids") or "") if self.texts else None
        if ids is not None and ids.shape[1] > longest:
            raise InputError(
                f"the text has {ids.shape[1]:,} tokens, but the program takes {longest:,}",
                "`pt2 run --truncate` (truncate=True) cuts it.",
            )
        return made


def completed(
    program: Program,
    made: Mapping[str, TensorOrArray],
    given: Sequence[tuple[object, str, str | None]],
) -> list[object]:
    """The flat inputs: what a processor `made`, and what was `given`, as for `LooseInputs.add`."""
    loose = LooseInputs(program, notify)
    loose.add({name: made[name] for name in made if name in program.user_inputs}, "the processor")
    for content, source, name in given:
        loose.add(content, source, name)
    leaves = loose.leaves()
    for mask in made.keys() - program.user_inputs.keys():
        require_harmless_padding(program, leaves, made[mask])
    return leaves


def longest_text(program: Program) -> int:
    """The most tokens that the program takes."""
    return largest(program, _text_length(program)) or 2**31


def _text_length(program: Program) -> object:
    name = input_for(program, "input_ids")
    return next((port.spec.shape[-1] for port in program.inputs if port.name == name), None)


def largest(program: Program, size: object) -> int | None:
    """The most that a size of an input may be, if it has a limit."""
    if isinstance(size, int):
        return size
    ranges = Constraints.of(program).ranges
    return next((high for term, _, high in ranges if high and str(term) == str(size)), None)


def program_inputs(
    program: Program,
    processor: Processor | StoredProcessor,
    texts: Sequence[str],
    images: "Sequence[str | Image]",
    sounds: Sequence[str | Sound] = (),
    *,
    text_pair: Sequence[str] | None = None,
    most: int | None = None,
) -> dict[str, TensorOrArray]:
    """The processor's tensors that the program takes, by name, and the mask of any padding."""
    inputs = _taken(program, processor.images(images)) if images else {}
    if sounds:
        made = processor.sound(sounds)
        is_padded = "input_values" in made and MASK in made and not made[MASK].all()
        if is_padded and MASK not in program.user_inputs:
            raise uneven_sounds()
        inputs |= _taken(program, made)
    if texts:
        inputs |= _text_inputs(program, processor, texts, text_pair, most, inputs)
    return inputs


def _taken(program: Program, made: Mapping[str, TensorOrArray]) -> dict[str, TensorOrArray]:
    """Those of a processor's tensors that the program takes, under the program's names."""
    main = next((name for name in made if input_for(program, name)), None)
    if main is None:
        raise InputError(
            f"the processor makes {listing(made)}, but the program takes "
            f"{listing(program.user_inputs, 4)}",
            "Check that --processor belongs to this model, and that --program picks the right "
            "program. `pt2 edit rename` renames an input.",
        )
    taken = {name: tensor for name, tensor in made.items() if name in program.user_inputs}
    taken[str(input_for(program, main))] = made[main]
    return {name: as_input(program, value) for name, value in taken.items()}


def _text_inputs(
    program: Program,
    processor: Processor | StoredProcessor,
    texts: Sequence[str],
    text_pair: Sequence[str] | None,
    most: int | None,
    others: dict[str, TensorOrArray],
) -> dict[str, TensorOrArray]:
    rules = SentenceRules()
    # A sentence model that was exported without its pooling is a plain encoder.
    if EMBEDDING in program.user_outputs or "last_hidden_state" not in program.user_outputs:
        rules = processor.sentence_rules
    texts = [rules.prefix + text for text in texts]
    if rules.lowercases:
        texts = [text.lower() for text in texts]
        text_pair = [text.lower() for text in text_pair or ()]
    if rules.cuts_at:
        most = min(rules.cuts_at, most or longest_text(program))
    length = _text_length(program)
    fixed = length if isinstance(length, int) else None

    def padded(*, keeps_side: bool) -> tuple[dict[str, TensorOrArray], Array]:
        made = processor.text(texts, fixed, text_pair=text_pair, keeps_side=keeps_side, most=most)
        inputs = _taken(program, made)
        caches = (p for p in program.inputs if p.name.startswith(("past_keys_", "past_values_")))
        inputs |= {port.name: empty_cache(program, port) for port in caches}
        real = np.asarray(made[MASK])
        masks = masks_for(program, input_for(program, "input_ids") or "", real)
        if not masks and not real.all():
            masks = {MASK: as_input(program, real)}
        return inputs | masks, real

    has_positions = "position_ids" in program.user_inputs
    inputs, mask = padded(keeps_side=has_positions)
    if rules.cuts_at and mask.sum(1).max() == most:
        notify(f"the model reads only {most} tokens of a text, as in sentence-transformers")
    if mask.all():
        return inputs
    if fixed:
        notify(f"padded the text to the program's fixed length of {fixed} tokens")
    if processor.padding_side == "right" or has_positions:
        return inputs
    # A model that counts positions from 0 needs the padding on the right, and one that reads its
    # last position needs it on the left. A run shows which this is.
    given = others | inputs
    if given.keys() == program.user_inputs.keys():
        leaves = [given[name] for name in program.user_inputs]
        if not program.memo("pads right", lambda: _is_harmless_padding(program, leaves, mask)):
            return padded(keeps_side=True)[0]
    notify("padded on the right, unlike the tokenizer, as the program takes no position_ids")
    return inputs


CACHE_RANK = 4  # batch, heads, tokens, width


def empty_cache(program: Program, port: Port) -> TensorOrArray:
    rows, heads, length, width = port.spec.shape
    if isinstance(length, int) or not isinstance(heads, int) or not isinstance(width, int):
        raise InputError(
            f"can't start {port.name!r} as an empty cache",
            "Export it with a dynamic length on axis 2, or use `pt2 export --cache`.",
        )
    shape = (rows if isinstance(rows, int) else 1, heads, 0, width)
    return as_input(program, np.zeros(shape, np.float32), port.spec.dtype)


# For each main tensor that a processor makes, its rank and a part of its dtype's name.
_FORMS = {
    "input_ids": (2, "int"),
    "pixel_values": (4, "float"),
    "input_values": (2, "float"),
    "input_features": (3, "float"),
}


def input_for(program: Program, made: str) -> str | None:
    """The input that takes a processor's main tensor.

    A stock export names its inputs after the model's arguments, such as `x`. Where there is only
    one beside the masks, and it has the right form, no other can be meant.
    """
    if made.endswith("_mask") or made == "token_type_ids":
        return None
    if made in program.user_inputs:
        return made
    if made not in _FORMS or _FORMS.keys() & program.user_inputs.keys():
        return None
    rank, kind = _FORMS[made]
    specs = {port.name: port.spec for port in program.inputs if port.spec.kind == "tensor"}
    fitting = [name for name, s in specs.items() if len(s.shape) == rank and kind in s.dtype]
    if fitting and len(specs) > 1:
        specs = {name: s for name, s in specs.items() if name not in padding_masks(program)}
    return next((name for name in fitting if specs.keys() == {name}), None)


def _is_harmless_padding(program: Program, leaves: Sequence[object], mask: TensorOrArray) -> bool:
    """Whether the shortest text gives the same results without its padding, which is on the right.

    It does in a causal language model, where no token sees those after it. At a fixed length the
    padding can't be left out, so it is replaced by other tokens.
    """
    ids = input_for(program, "input_ids") or ""
    is_fixed = _is_fixed(program, mask)
    if is_fixed and _finds_its_padding(program, ids):
        return True
    unchanged = padding_masks(program) if is_fixed else {}
    mask = to_array(mask)
    row = int(mask.sum(1).argmin())
    real = mask[row] != 0

    def results(change: Callable[[Array], Array]) -> list["torch.Tensor"]:
        """Of a batch in which every text is that one, so that its size suits the program."""
        import torch

        from pt2kit._runtime.axes.tracking import output_axes
        from pt2kit._runtime.tensors import from_numpy

        inputs = []
        for name, leaf in zip(program.user_inputs, leaves, strict=True):
            if is_array(leaf) and leaf.shape == mask.shape:
                text = to_array(leaf)[row]
                text = text if name in unchanged else change(text)
                leaf = as_input(program, np.tile(text, (len(mask), 1)))
            inputs.append(leaf)
        any_batch = not isinstance(program, Artefact)
        tensors = []
        for name, value in named_results(program, inputs, any_batch=any_batch).items():
            if is_array(value):
                value = from_numpy(value) if isinstance(value, np.ndarray) else value
                for axis in output_axes(program, name, {ids: 1}) if is_fixed else ():
                    value = value.index_select(
                        axis, torch.tensor(real.nonzero()[0]).to(value.device)
                    )
                tensors.append(value)
        return tensors

    padded = results(lambda text: text)
    try:
        if is_fixed:
            other = results(lambda text: np.where(real, text, text[real][-1]))
        else:
            other = results(lambda text: text[real])
    except Error:
        return False  # The program doesn't take a text so short.
    return all(map(_starts_with, padded, other))


def require_harmless_padding(
    program: Program, leaves: Sequence[object], mask: TensorOrArray
) -> None:
    """For a program that takes no mask."""
    if _is_harmless_padding(program, leaves, mask):
        return
    if _is_fixed(program, mask):
        raise InputError(
            f"the program takes {mask.shape[1]} tokens and no mask, so it would read the padding "
            "of a shorter text as text",
            "Export the model with its attention_mask or with a dynamic length. If it was trained "
            "on padded texts, give the padded input_ids yourself.",
        )
    raise InputError(
        "the texts differ in length, and the program takes no mask, so padding would change "
        "the shorter ones' results",
        "Give one text at a time, or export the model with its attention_mask.",
    )


def _is_fixed(program: Program, mask: TensorOrArray) -> bool:
    ids = input_for(program, "input_ids")
    return any(p.name == ids and p.spec.shape[1:] == mask.shape[1:] for p in program.inputs)


def _finds_its_padding(program: Program, ids: str) -> bool:
    """Whether it compares the ids with a number, as in `input_ids != pad_id`."""
    users = program.flow.users[program.user_inputs[ids].name]
    return any(step.node.op in ("eq", "ne", "gt") for step in users)


def _starts_with(whole: "torch.Tensor", part: "torch.Tensor") -> bool:
    from pt2kit._runtime.metrics import is_close

    start = whole[tuple(slice(size) for size in part.shape)]
    return is_close(part, start)
