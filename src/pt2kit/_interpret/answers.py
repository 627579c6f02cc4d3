"""A run's scores as an answer in words: classes, entities, a span, tokens or objects.

It reads NumPy arrays, and runs nothing.
"""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import TYPE_CHECKING, Any

import numpy as np
from msgspec import Struct, structs

from pt2kit._archive.description import Description, description_of
from pt2kit._data.processors.hugging_face import EMBEDDING, Processor
from pt2kit._data.processors.stored import StoredProcessor
from pt2kit._errors import InputError, did_you_mean
from pt2kit._ir.program import Program
from pt2kit._report.results.runs import Answer, Entity, RankedLabel, Ranking
from pt2kit._runtime.arrays import Array, softmax
from pt2kit._runtime.artefact import probability_outputs

if TYPE_CHECKING:
    from tokenizers import Encoding


_CLASSIFIERS = ("classes", "labels", "values")
_LEAST_FOR_AN_OBJECT = 0.5
_LONGEST_SPAN = 30  # tokens
_MOST_OVERLAP = 128  # tokens that two windows of a long text share


class Passage(Struct, frozen=True, kw_only=True):
    """The text in one row of a batch, with its `Encoding`.

    It belongs to the user's input number `row`, in whose text it starts at `offset`.
    """

    row: int
    text: str
    encoding: Any
    offset: int = 0


class RunScores(Struct, frozen=True, kw_only=True):
    """A run's outputs. For a text, also its `ids`, which of them are `real`, and its passages."""

    program: Program
    description: Description
    words: Processor | StoredProcessor
    outputs: Mapping[str, Array]
    ids: Array | None = None
    real: Array | None = None
    passages: Sequence[Passage] = ()


def answers(run: RunScores, top: int) -> tuple[list[Answer], list[Ranking]]:
    """There are none unless an output has the form that the model's task gives it."""
    task = run.description.task
    if EMBEDDING in run.outputs:
        return [Answer(embedding=row) for row in run.outputs[EMBEDDING]], []
    if task == "span":
        return _spans(run), []
    if not task or (name := _scores_name(run)) is None:
        return [], []
    scores = run.outputs[name]
    if task == "ctc":
        return [Answer(text=text) for text in _spelt(run, scores)], []
    if task in ("next-token", "masked-token"):
        return _tokens(run, name, top)
    labels, chances = run.description.labels, _chances(run, name, scores)
    if task == "objects":
        return [], _objects(labels, chances, run.outputs.get("pred_boxes"))
    if task == "tags":
        return _tags(run, chances)
    rows, rankings = [], []
    for row, own in enumerate(chances):
        ranked = [RankedLabel(n, labels[n], float(own[n])) for n in _best(own)]
        rows.append(Answer(scores=_by_label(ranked)))
        rankings.append(Ranking(row, "value" if task == "values" else "class", tuple(ranked[:top])))
    return rows, rankings


def _scores_name(run: RunScores) -> str | None:
    """`logits`, or in a stock export the only output that has their form."""
    task, classes = run.description.task, len(run.description.labels)
    fitting = []
    for name in ["logits"] if "logits" in run.outputs else run.outputs:
        shape = run.outputs[name].shape
        if len(shape) != (2 if task in _CLASSIFIERS else 3) or "hidden" in name:
            continue
        # A detector's last class is "no object".
        if (
            task.endswith("token")
            or shape[-1] == classes + (task == "objects")
            or (task == "ctc" and shape[-1] <= classes)
        ):
            fitting.append(name)
    return fitting[0] if len(fitting) == 1 else None


def _chances(run: RunScores, name: str, scores: Array) -> Array:
    if name in probability_outputs(run.program) or run.description.task == "values":
        return scores
    if run.description.task == "labels":
        return np.asarray(np.exp(-np.logaddexp(0, -scores)))
    return softmax(scores)


def _best(scores: Array) -> list[int]:
    return list(np.argsort(-scores, kind="stable").tolist())


def _by_label(ranked: Sequence[RankedLabel]) -> dict[str, float]:
    """Of two classes with one name, as ImageNet has, the likelier counts."""
    scores: dict[str, float] = {}
    for choice in ranked:
        scores.setdefault(choice.label, choice.probability)
    return scores


def _token(run: RunScores, number: int) -> str:
    return run.words.decoded([number]) if run.words.has("tokenizer") else str(number)


def _tokens(run: RunScores, name: str, top: int) -> tuple[list[Answer], list[Ranking]]:
    """A row's `scores` are those of its next token, or of its first mask."""
    scores = run.outputs[name]
    if run.ids is None or run.real is None or len(run.ids) != len(scores):
        return [], []
    is_next = run.description.task == "next-token"
    # A decoder with a cache scores only its last position.
    if scores.shape[1] != run.ids.shape[1] and not (is_next and run.real[:, -1].all()):
        return [], []
    text = run.description.text
    masks = [text.special_tokens.get("mask_token")] if text else _MASK_TOKENS
    rows, rankings = [], []
    for row, ids in enumerate(run.ids.tolist()):
        found = []
        places = np.flatnonzero(run.real[row]).tolist()
        for place in places[-1:] if is_next else places:
            token = None if is_next else _token(run, ids[place])
            if token is not None and token.strip() not in masks:
                continue
            own = _chances(run, name, scores[row, place - len(ids)])
            ranked = tuple(RankedLabel(n, _token(run, n), float(own[n])) for n in _best(own)[:top])
            found.append(
                Ranking(row, "next token" if is_next else "masked token", ranked, place, token)
            )
        rows.append(Answer(scores=_by_label(found[0].choices) if found else None))
        rankings += found
    return rows, rankings


def _tags(run: RunScores, chances: Array) -> tuple[list[Answer], list[Ranking]]:
    if run.ids is None or run.real is None or run.ids.shape != chances.shape[:2]:
        return [], []
    rows, rankings = [], []
    for row, own in enumerate(chances):
        tags = []
        for place in np.flatnonzero(run.real[row]).tolist():
            best = int(own[place].argmax())
            tags.append(RankedLabel(best, run.description.labels[best], float(own[place, best])))
            token = _token(run, int(run.ids[row, place]))
            rankings.append(Ranking(row, "tag", (tags[-1],), place, token))
        if run.passages:
            rows.append(Answer(entities=_entities(run.passages[row], tags)))
    return rows, rankings


def _entities(passage: Passage, tags: Sequence[RankedLabel]) -> tuple[Entity, ...]:
    """A word has the tag of its first token, and an entity's score is the mean over its words."""
    encoding = passage.encoding
    words, offsets, texts = encoding.word_ids, encoding.offsets, encoding.sequence_ids
    groups: list[list[Entity]] = []
    is_open = False
    for _, same in groupby((n for n in range(len(words)) if texts[n] == 0), words.__getitem__):
        places = list(same)
        tag, start, end = tags[places[0]], offsets[places[0]][0], offsets[places[-1]][1]
        role, label = "I", tag.label
        if label[:2] in ("B-", "I-", "E-", "S-", "L-", "U-"):
            role, label = label[0], label[2:]
        word = Entity(label=label, text="", start=start, end=end, score=tag.probability)
        if is_open and role in "IEL" and groups[-1][0].label == label:
            groups[-1].append(word)
        else:
            groups.append([word])
        is_open = role in "BI"
    entities = []
    for group in groups:
        if group[0].label != "O":
            text, start, end = _trimmed(passage, group[0].start, group[-1].end)
            score = float(np.mean([word.score for word in group]))
            entities.append(structs.replace(group[0], text=text, start=start, end=end, score=score))
    return tuple(entities)


def _trimmed(passage: Passage, start: int, end: int) -> tuple[str, int, int]:
    """Some tokenizers count the space before a word as a part of it."""
    text = passage.text[start:end].lstrip()
    return text, passage.offset + end - len(text), passage.offset + end


def context_windows(encoding: "Encoding", most: int) -> list[tuple[int, int]]:
    """For a question and its context, the characters of windows that each fit in `most` tokens."""
    places = [n for n, text in enumerate(encoding.sequence_ids) if text == 1]
    room = most - (len(encoding) - len(places))
    if room < 2:
        raise InputError(f"the question leaves no room for its context in {most} tokens")
    words, offsets = encoding.word_ids, encoding.offsets
    windows, first = [], places[0]
    while True:
        last = min(first + room - 1, places[-1])
        windows.append((offsets[first][0], offsets[last][1]))
        if last == places[-1]:
            return windows
        later = range(last + 1 - min(_MOST_OVERLAP, room // 2), last + 1)
        first = next((n for n in later if words[n] != words[n - 1]), later[0])


def _spans(run: RunScores) -> list[Answer]:
    """The likeliest span of whole words, in any window of the context."""
    sides = [run.outputs[name] for name in ("start_logits", "end_logits") if name in run.outputs]
    sides = sides or list(run.outputs.values())
    if run.real is None or [side.shape for side in sides] != [run.real.shape] * 2:
        return []
    best: dict[int, Answer] = {}
    for row, passage in enumerate(run.passages):
        encoding = passage.encoding
        places = [n for n, text in enumerate(encoding.sequence_ids) if text == 1]
        if not places:
            raise InputError("the context is empty", "Give --text-pair some words.")
        # The first token stands for "no answer", so it takes its share of the chances.
        rivals = places if places[0] == 0 else [*places, 0]
        starts, ends = (softmax(s[row][run.real[row]][rivals])[: len(places)] for s in sides)
        chances = np.tril(np.triu(np.outer(starts, ends)), _LONGEST_SPAN - 1)
        first, last = divmod(int(chances.argmax()), len(places))
        edges = [
            encoding.word_to_chars(encoding.token_to_word(places[n]), 1) for n in (first, last)
        ]
        text, start, end = _trimmed(passage, edges[0][0], edges[1][1])
        score = float(chances.max())
        if passage.row not in best or score > (best[passage.row].score or 0):
            best[passage.row] = Answer(text=text, start=start, end=end, score=score)
    return list(best.values())


def _spelt(run: RunScores, scores: Array) -> list[str]:
    """CTC: the likeliest letter of each frame, with each run of one letter taken once."""
    texts = []
    for row, frames in enumerate(scores.argmax(-1).tolist()):
        if run.real is not None:  # The frames of a shorter sound's padding say nothing.
            frames = frames[: round(len(frames) * run.real[row].mean())]
        texts.append("".join(run.description.labels[n] for n, _ in groupby(frames)).strip())
    return texts


def _objects(labels: Sequence[str], chances: Array, boxes: Array | None) -> list[Ranking]:
    if boxes is None or boxes.shape != (*chances.shape[:2], 4):
        return []
    found = []
    for row, query, number in np.argwhere(chances[..., :-1] > _LEAST_FOR_AN_OBJECT).tolist():
        choice = RankedLabel(number, labels[number], float(chances[row, query, number]))
        x, y, width, height = boxes[row, query].tolist()
        box = (x - width / 2, y - height / 2, x + width / 2, y + height / 2)
        found.append(Ranking(row, "object", (choice,), query, box=box))
    return found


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
        if isinstance(self._processor, Processor) and self._processor.config and not labels:
            config = self._processor.config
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
