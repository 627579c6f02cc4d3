"""A run's scores as an answer in words: classes, tags, tokens or objects."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from pt2kit._archive.description import Description, description_of
from pt2kit._data.processors.hugging_face import Processor, extra, loading
from pt2kit._data.processors.stored import StoredProcessor
from pt2kit._errors import InputError, did_you_mean
from pt2kit._ir.program import Program
from pt2kit._report.results.runs import Answer, RankedLabel
from pt2kit._runtime.masks import real_tokens

_RANKS = {"classes": 2, "labels": 2, "tags": 3, "next-token": 3, "masked-token": 3, "objects": 3}
_LEAST_FOR_AN_OBJECT = 0.5


def answers(
    program: Program, inputs: Mapping[str, Any], outputs: Mapping[str, Any], top: int
) -> tuple[Answer, ...]:
    """There are none unless the logits have the form that the model's task gives them."""
    description = description_of(program) or Description()
    logits, task = outputs.get("logits"), description.task
    if not isinstance(logits, torch.Tensor) or logits.ndim != _RANKS.get(task):
        return ()
    is_tokens = task in ("next-token", "masked-token")
    classes = len(description.labels) + (task == "objects")  # The last class is "no object".
    if not is_tokens and logits.shape[-1] != classes:
        return ()
    words = StoredProcessor(description)

    def token(number: int) -> str:
        return words.decoded([number]) if description.text else str(number)

    def best(scores: torch.Tensor, count: int) -> tuple[RankedLabel, ...]:
        chances = scores.float().sigmoid() if task == "labels" else scores.float().softmax(0)
        values, indices = chances.topk(min(count, len(chances)))
        return tuple(
            RankedLabel(
                index=n, label=token(n) if is_tokens else description.labels[n], probability=p
            )
            for n, p in zip(indices.tolist(), values.tolist(), strict=True)
        )

    if logits.ndim == 2:
        return tuple(Answer(row, "class", best(own, top)) for row, own in enumerate(logits))
    if task == "objects":
        return _objects(description, logits, outputs.get("pred_boxes"))
    ids = inputs.get("input_ids")
    if ids is None or ids.shape != logits.shape[:2]:
        return ()
    mask = real_tokens(program, inputs, "input_ids")
    if mask is None:
        mask = torch.ones_like(ids)
    hidden = description.text.special_tokens.get("mask_token") if description.text else None
    found = []
    for row, scores in enumerate(logits):
        real = mask[row].nonzero().flatten().tolist()
        if task == "next-token":
            found += [Answer(row, "next token", best(scores[n], top), n) for n in real[-1:]]
            continue
        for n in real:
            own = token(int(ids[row, n]))
            if task == "tags":
                found.append(Answer(row, "tag", best(scores[n], 1), n, own))
            elif own.strip() == hidden:
                found.append(Answer(row, "masked token", best(scores[n], top), n, own))
    return tuple(found)


def _objects(description: Description, logits: torch.Tensor, boxes: Any) -> tuple[Answer, ...]:
    if boxes is None or boxes.shape != (*logits.shape[:2], 4):
        return ()
    chances, classes = logits.float().softmax(-1)[..., :-1].max(-1)
    found = []
    for row, query in (chances > _LEAST_FOR_AN_OBJECT).nonzero().tolist():
        number = int(classes[row, query])
        choice = RankedLabel(number, description.labels[number], float(chances[row, query]))
        x, y, width, height = boxes[row, query].tolist()
        box = (x - width / 2, y - height / 2, x + width / 2, y + height / 2)
        found.append(Answer(row, "object", (choice,), query, box=box))
    return tuple(found)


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

    def special_ids(self) -> set[int]:
        """Those that frame a text, and the mask. An unknown word's token is a part of the text."""
        if isinstance(self._processor, StoredProcessor):
            added = self._processor.tokenizer.get_added_tokens_decoder()
        elif self._processor and self._processor.has("tokenizer"):
            added = self._processor.part("tokenizer").added_tokens_decoder
        else:
            return set()
        special = {n for n, own in added.items() if own.special and "unk" not in str(own).lower()}
        return special | set(self._processor.ids(""))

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
