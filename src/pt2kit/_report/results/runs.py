"""What a run gave: its tensors, shapes, profile, generated text, recorded dataset or NaN."""

from collections.abc import Iterator
from typing import Any, ClassVar, Literal

from msgspec import Struct

from pt2kit._errors import InputError
from pt2kit._ir.spec import Spec
from pt2kit._report.results.report import Report


class TensorRow(Struct, frozen=True):
    """The range and mean leave NaNs out. For anything but a tensor, there is only `value`."""

    address: str
    class_name: str = ""
    shape: tuple[int, ...] | None = None
    dtype: str | None = None
    min: float | None = None
    mean: float | None = None
    max: float | None = None
    nan_count: int = 0
    grad_norm: float | None = None
    ambiguous: bool = False
    value: Any = None


class RankedLabel(Struct, frozen=True):
    """For a model that gives plain values, such as a reranker's, `probability` is the value."""

    index: int
    label: str
    probability: float


class Ranking(Struct, frozen=True):
    """The likeliest choices for one row, or for one `position` in it, which holds `token`.

    An object's `box` is its left, top, right and bottom, as fractions of the image.
    """

    row: int
    kind: Literal["class", "value", "tag", "next token", "masked token", "object"]
    choices: tuple[RankedLabel, ...]
    position: int | None = None
    token: str | None = None
    box: tuple[float, float, float, float] | None = None


class Entity(Struct, frozen=True, kw_only=True):
    """`text` is the input from `start` up to `end`, which count characters."""

    label: str
    text: str
    start: int
    end: int
    score: float


class Answer(Struct, frozen=True, kw_only=True):
    """What the model says of one input. A field that doesn't apply to its task is None.

    `scores` has each label's score, the highest first. `text` is a transcript, a generated text, or
    the span that answers a question. A span lies from `start` up to `end` in the second text, and
    has a `score`. `embedding` is a 1-D NumPy array.
    """

    scores: dict[str, float] | None = None
    text: str | None = None
    start: int | None = None
    end: int | None = None
    score: float | None = None
    embedding: Any = None
    entities: tuple[Entity, ...] | None = None


class RunReport(Report, frozen=True):
    """A run's outputs, and an `Answer` for each input in `rows`, which `report[n]` also gives.

    With one input, `scores`, `text`, `embedding` and `entities` are those of its answer. `inputs`
    says where the inputs came from. `tensors` has every output by name, and `values` the small ones
    as lists. `answers` has the likeliest choices for each row, token or object.
    """

    unprinted: ClassVar[tuple[str, ...]] = ("tensors",)

    inputs: str
    outputs: tuple[TensorRow, ...]
    values: dict[str, Any] = {}
    answers: tuple[Ranking, ...] = ()
    rows: tuple[Answer, ...] = ()
    tensors: dict[str, Any] = {}

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[Answer]:
        return iter(self.rows)

    def __getitem__(self, row: int) -> Answer:
        return self.rows[row]

    def _only(self) -> Answer:
        if len(self.rows) > 1:
            raise InputError(
                f"there are {len(self.rows)} answers, one for each input",
                "Take one, as in said[0].scores.",
            )
        return self.rows[0] if self.rows else Answer()

    @property
    def scores(self) -> dict[str, float] | None:
        return self._only().scores

    @property
    def text(self) -> str | None:
        return self._only().text

    @property
    def embedding(self) -> object:
        return self._only().embedding

    @property
    def entities(self) -> tuple[Entity, ...] | None:
        return self._only().entities


class CaptureReport(Report, frozen=True):
    inputs: str
    objective: str | None
    rows: tuple[TensorRow, ...]
    ambiguous: tuple[str, ...]
    empty: tuple[str, ...]


class Generation(Report, frozen=True):
    """`ids` are the new tokens, with the stop token. `text` is None without a tokenizer.

    `ended_by` is `full` if the cache, or the model's positions, had no room for another token.
    `traces` has what was selected, for each new token.
    """

    unprinted: ClassVar[tuple[str, ...]] = ("traces",)

    text: str | None
    ids: tuple[int, ...]
    prompt_ids: tuple[int, ...]
    ended_by: Literal["stop token", "max_new_tokens", "full"]
    traces: tuple[Any, ...] = ()


class NanOrigin(Report, frozen=True):
    """`address` is the value, weight or input where the NaN or infinity first was.

    `phase` is `forward` or `backward`, `reaches` the output or gradient that it spoils, and
    `inputs` describes what the guilty node was given. If `ok`, there is none to report.
    """

    ok: bool
    address: str | None = None
    kind: str = ""
    phase: str = "forward"
    node: str | None = None
    target: str = ""
    module: str | None = None
    source: str = ""
    reaches: str = ""
    inputs: tuple[TensorRow, ...] = ()


class Cost(Struct, frozen=True):
    """A module, operator or node. `bytes` is the memory of the tensors that it made."""

    name: str
    class_name: str
    count: int
    milliseconds: float
    bytes: int


class Span(Struct, frozen=True):
    """One operator or module call on the timeline, in microseconds."""

    name: str
    category: str
    start: float
    duration: float
    live_bytes: int = 0


class Profile(Report, frozen=True):
    """Each list is in order of time. A module's figures include the modules inside it."""

    unprinted: ClassVar[tuple[str, ...]] = ("timeline",)

    inputs: str
    runs: int
    milliseconds: float
    peak_bytes: int
    modules: tuple[Cost, ...]
    operators: tuple[Cost, ...]
    nodes: tuple[Cost, ...]
    timeline: tuple[Span, ...]


class StoredTensor(Struct, frozen=True):
    """`shape` is that of the first row or batch. Only a store of statistics has the figures."""

    name: str
    per: str
    dtype: str
    shape: tuple[int, ...]
    remark: str = ""
    min: float | None = None
    mean: float | None = None
    max: float | None = None
    std: float | None = None


class RecordReport(Report, frozen=True):
    """What a store holds. `skipped` has the indices of the samples that have no row."""

    path: str
    complete: bool
    rows: int
    shards: int
    nbytes: int
    skipped: tuple[int, ...]
    tensors: tuple[StoredTensor, ...]


class ShapesReport(Report, frozen=True):
    """`source` says how the specs were found. `others` has the archive's other programs."""

    source: str
    specs: dict[str, Spec]
    others: dict[str, "ShapesReport"] = {}
