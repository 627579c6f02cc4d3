"""The texts, images and sounds of one call, as a program's inputs."""

from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import Struct

from pt2kit._data.loose_inputs import LooseInputs
from pt2kit._data.processors.hugging_face import Processor, longest_text, program_inputs
from pt2kit._data.processors.padding import input_for, require_harmless_padding
from pt2kit._data.processors.sounds import Sound
from pt2kit._data.processors.stored import StoredProcessor
from pt2kit._errors import InputError
from pt2kit._ir.program import Program
from pt2kit._notices import notify


class RawInputs(Struct, frozen=True, kw_only=True):
    """`images` are paths or PIL images. `truncate` cuts a text that the program can't take."""

    texts: Sequence[str] = ()
    text_pairs: Sequence[str] = ()
    images: Sequence[Any] = ()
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

    def tensors(self, program: Program, processor: Processor | StoredProcessor) -> dict[str, Any]:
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
    program: Program, made: Mapping[str, Any], given: Sequence[tuple[object, str, str | None]]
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
