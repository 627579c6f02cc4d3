"""What the user asked a job to record."""

import os
from collections.abc import Callable
from typing import Any

import torch
from msgspec import Struct

from pt2kit._archive.source import DeviceLike
from pt2kit._errors import InputError, require_count


class Settings(Struct, frozen=True, kw_only=True):
    """The options of `record`, which describes them."""

    select: tuple[str, ...]
    skip: tuple[str, ...]
    grad_of: str | Callable[..., Any] | None
    through_no_grad: bool
    pool: str | Callable[..., Any] | None
    mask: str | None
    token_axes: tuple[int, ...]
    dtype: str | None
    stats: bool
    keep: tuple[str, ...]
    batch_size: int | None
    shard_size: int | None
    skip_bad: bool
    seed: int
    device: Any
    per_sample: str | None = None
    recheck: bool = True

    def __post_init__(self) -> None:
        require_count("batch_size", self.batch_size)
        require_count("shard_size", self.shard_size)
        if self.per_sample not in (None, "full", "norm"):
            raise InputError(f"per_sample can't be {self.per_sample!r}", "Give 'full' or 'norm'.")
        if self.per_sample and self.grad_of is None:
            raise InputError("--per-sample needs a loss", "Add --grad (grad_of=).")
        if self.grad_of is not None and not (callable(self.grad_of) or type(self.grad_of) is str):
            raise InputError(
                f"grad_of must be a function or an objective, not {self.grad_of!r}",
                "For example, grad_of=lambda output, batch: output['logits'][:, 0].",
            )


class Rank(Struct, frozen=True):
    index: int = 0
    count: int = 1
    local: int | None = None

    def device(self, asked: DeviceLike) -> DeviceLike:
        """Each rank on a machine takes a GPU of its own, unless a device was named in full."""
        if (
            self.local is None
            or str(asked) not in ("None", "cuda")
            or not torch.cuda.is_available()
        ):
            return asked
        return f"cuda:{self.local % torch.cuda.device_count()}"


def own_rank() -> Rank:
    # Clusters set RANK for much else, so it counts only under torchrun itself.
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return Rank()
    return Rank(*(int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK")))
