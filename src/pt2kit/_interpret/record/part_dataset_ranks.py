"""This process's place under torchrun. Ranks share only the store's folder."""

import os

import torch
from msgspec import Struct

from pt2kit._runtime.devices import DeviceLike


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
