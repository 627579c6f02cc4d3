"""What a page carries. `web/src/data.ts` has the same types; a float that isn't finite is null."""

from __future__ import annotations

import math

from msgspec import Struct

from pt2kit._report.results.comparison import Row
from pt2kit._report.results.runs import TensorRow

INFINITE, NAN = 254, 255  # the pixels below these run from a picture's `low` to its `high`


class Item(Struct, omit_defaults=True, eq=False):
    """One box: a `module`, `node`, `input`, `output` or `subgraph`, or a `fold` or `run` of them.

    `key` is its link, and its address if it has one. `reads` and `makes` index the page's values,
    `weights` its weights and `source` its sources. `mark` is a result's verdict on it.
    `largest` names the metrics that aren't its own, but the largest of what it holds.
    """

    kind: str
    key: str
    label: str
    type: str = ""
    children: list[Item] = []
    reads: list[int] = []
    makes: list[int] = []
    weights: list[int] = []
    arguments: list[tuple[str, str]] = []
    source: int | None = None
    metrics: dict[str, float] = {}
    mark: str = ""
    largest: list[str] = []


class SpecText(Struct, frozen=True, omit_defaults=True):
    """`shape` is None for anything but a tensor."""

    text: str
    shape: str | None = None
    layout: str = ""


class WeightEntry(Struct):
    address: str
    role: str
    spec: int
    tied_to: str = ""


class SourceText(Struct, frozen=True):
    place: str
    code: str


class Picture(Struct):
    """Tiles of one size, a byte a pixel. `kind` is `channels`, `heads` or `features`.

    `tokens` name the rows, and for heads `keys` the columns. `weights` then has each attention
    weight, as a float32. If it `is_clipped`, some values lie beyond `low` or `high`.
    """

    kind: str
    caption: str
    labels: list[int]
    height: int
    width: int
    low: float
    high: float
    pixels: bytes
    is_clipped: bool = False
    tokens: list[str] = []
    keys: list[str] = []
    weights: bytes = b""


class Preview(Struct):
    """A tensor in brief. The histogram spans `low` to `high`, the range of its finite values.

    `overlay` is Grad-CAM of a spatial tensor and its gradient, to lay over the page's photo.
    `doubt` says why not to rely on it.
    """

    summary: TensorRow
    low: float = 0.0
    high: float = 0.0
    histogram: list[int] = []
    infinite: int = 0
    picture: Picture | None = None
    gradient: Preview | None = None
    overlay: Picture | None = None
    doubt: str = ""


class Photo(Struct):
    """Three bytes a pixel."""

    height: int
    width: int
    pixels: bytes


class Note(Struct, omit_defaults=True):
    """One line of a result's list: a finding, a change or a cost. `share` is from 0 to 1.

    Notes of different `group` are in different lists.
    """

    items: list[str]
    mark: str
    title: str
    text: str = ""
    hint: str = ""
    error: str = ""
    source: SourceText | None = None
    share: float | None = None
    group: str = ""


class GenerationStep(Struct):
    """The call of a generation that chose `token`, and its tensors with the keys of their items."""

    token: str
    tensors: list[tuple[str, Preview]]


class Page(Struct):
    """`kind` is `program`, or the verb whose result lies over it. `focus` is the first selection.

    Each of `tensors` and `rows` comes with the key of its item.
    """

    title: str
    root: Item
    kind: str = "program"
    facts: list[tuple[str, str]] = []
    values: list[tuple[str, int]] = []  # the address and the spec
    specs: list[SpecText] = []
    weights: list[WeightEntry] = []
    sources: list[SourceText] = []
    ok: bool | None = None
    verdict: str = ""
    focus: str | None = None
    tensors: list[tuple[str, Preview]] = []
    rows: list[tuple[str, Row]] = []
    notes: list[Note] = []
    steps: list[GenerationStep] = []
    photo: Photo | None = None


def add_figure(item: Item, name: str, value: float, *, is_own: bool) -> None:
    """Keep the worst figure. One of an input, a weight or a second output isn't the item's own."""
    known = item.metrics.get(name)
    if known is None or math.isnan(value) or value > known or (value == known and is_own):
        item.metrics[name] = value
        item.largest = [other for other in item.largest if other != name]
        if not is_own:
            item.largest.append(name)
