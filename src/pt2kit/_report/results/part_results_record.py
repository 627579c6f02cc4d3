"""What a store holds."""

from msgspec import Struct

from pt2kit._report.results.report import Report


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
