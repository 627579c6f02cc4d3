"""A run's scores as an answer in words: classes, tags, tokens or objects."""

from collections.abc import Mapping
from typing import Any

import torch

from pt2kit._archive.description import Description
from pt2kit._runtime.masks import real_tokens
from pt2kit._archive.part_inputs_hub_description import description_of
from pt2kit._data.processors.stored import StoredProcessor
from pt2kit._ir.program import Program
from pt2kit._report.results.runs import Answer
from pt2kit._report.results.runs import RankedLabel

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
