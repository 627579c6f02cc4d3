"""A page's data, and that with its script and style as one HTML file."""

from __future__ import annotations

import base64
import hashlib
import html
import json
import math
import os
import zlib
from importlib import resources

import msgspec
from msgspec import Struct

from pt2kit._archive.atomic import is_same_file, replacing
from pt2kit._errors import InputError
from pt2kit._report.results.comparison import Row
from pt2kit._report.results.runs import TensorRow

_NOTEBOOK_HEIGHT = 680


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


class View:
    """One HTML page that needs no network. It shows inline in a notebook; `html` is its text."""

    def __init__(self, page: Page, archive: str = "") -> None:
        """`archive` is the path of the file that the page shows."""
        self.html = _document(page)
        self._archive = archive and os.path.abspath(archive)
        self._title = _valid(page.title)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the page to a file."""
        if not isinstance(path, str | os.PathLike):
            raise InputError(f"can't save a page to {path!r}", "Give a path, such as 'model.html'.")
        if is_same_file(path, self._archive):
            raise InputError(
                f"{os.fspath(path)!r} is the archive that the page shows", "Choose another path."
            )
        with replacing(path) as partial:
            partial.write_bytes(self.html.encode())

    def _repr_html_(self) -> str:
        return (
            f'<iframe title="{html.escape(self._title)}" sandbox="allow-scripts" '
            f'allow="clipboard-write" style="width:100%;height:{_NOTEBOOK_HEIGHT}px;'
            f'border:1px solid #8884;border-radius:6px" srcdoc="{html.escape(self.html)}"></iframe>'
        )

    def __repr__(self) -> str:
        return f"<View of {self._title}, {len(self.html) / 1000:,.0f} kB>"


def _document(page: Page) -> str:
    script, style, licence = map(_asset, ("viewer.js", "viewer.css", "LICENSE-dagre.txt"))
    # As base64, nothing from the user's file can be read as markup.
    data = base64.b64encode(zlib.compress(_as_json(page))).decode()
    policy = (
        f"default-src 'none'; script-src {_digest(script)}; style-src {_digest(style)}; "
        "base-uri 'none'; form-action 'none'"
    )
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{html.escape(_valid(page.title))}</title>
<style>{style}</style>
<body>
<noscript>This page draws the program with JavaScript, which is turned off.</noscript>
<script id="data" type="text/plain">{data}</script>
<script>{script}</script>
<!--
{licence}-->
</html>
"""


def _as_json(page: Page) -> bytes:
    try:
        return msgspec.json.encode(page)
    except UnicodeEncodeError:  # A file's name need not be UTF-8, and this encoder can escape it.
        return json.dumps(msgspec.to_builtins(page)).encode()


def _valid(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def _asset(name: str) -> str:
    return resources.files("pt2kit._report.page").joinpath(name).read_text(encoding="utf-8")


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
