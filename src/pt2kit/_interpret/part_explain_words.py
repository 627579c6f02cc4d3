"""The names of a model's tokens and classes, where its processor gives them."""

from collections.abc import Sequence

from pt2kit._errors import InputError, did_you_mean
from pt2kit._archive.part_inputs_hub_description import description_of
from pt2kit._data.processors.hugging_face import Processor
from pt2kit._data.processors.hugging_face import extra
from pt2kit._data.processors.hugging_face import loading
from pt2kit._data.processors.stored import StoredProcessor
from pt2kit._ir.program import Program

_MASK_TOKENS = ("[MASK]", "<mask>")


class Words:
    """From the processor and labels that are given, or else the archive's, or else by number."""

    def __init__(
        self,
        program: Program,
        processor: str | None = None,
        labels: Sequence[str] = (),
        *,
        answers_tokens: bool = False,
    ) -> None:
        stored = description_of(program)
        self._processor: Processor | StoredProcessor | None = None
        if processor:
            self._processor = Processor(processor)
        elif stored and stored.text:
            self._processor = StoredProcessor(stored)
        self._labels = list(labels or (stored.labels if stored else ()))
        self._answers_tokens = answers_tokens
        self.has_independent_labels = stored is not None and stored.task == "labels"
        if processor and not labels:
            with loading(processor, "config") as load:
                config = load(extra("transformers").AutoConfig)
            named = config.id2label or {}
            problem = getattr(config, "problem_type", None)
            self.has_independent_labels = problem == "multi_label_classification"
            self._labels = [named[number] for number in sorted(named)]

    def token(self, number: int) -> str:
        return self._processor.decoded([number]) if self._processor else str(number)

    def is_mask(self, number: int) -> bool:
        return self.token(number).strip() in _MASK_TOKENS

    def label(self, number: int, classes: int) -> str:
        if len(self._labels) == classes:
            return self._labels[number]
        return self.token(number) if self._answers_tokens and self._processor else ""

    def target(self, label: str, classes: int) -> int:
        """A label may be a list of synonyms, of which one is enough."""
        if len(self._labels) == classes:
            names = {
                name.strip().casefold(): number
                for number, own in reversed(list(enumerate(self._labels)))
                for name in (own, *own.split(","))
            }
            if label.casefold() in names:
                return names[label.casefold()]
            raise InputError(f"no class is called {label!r}", did_you_mean(label, names).strip())
        if not (self._answers_tokens and self._processor):
            raise InputError(f"the classes have no names, so {label!r} is none", "Give its index.")
        ids = self._processor.ids(label, special=False)
        if len(ids) != 1:
            raise InputError(
                f"{label!r} is {len(ids)} tokens, not one", "Many words begin with a space."
            )
        return int(ids[0])
