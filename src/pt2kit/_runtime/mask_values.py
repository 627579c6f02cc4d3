"""A padding mask, and the values that it holds. Those may be tensors or NumPy arrays."""

from typing import Any, Literal, TypeAlias

import numpy as np
from msgspec import Struct

from pt2kit._runtime.arrays import is_tensor, numpy_dtype

Polarity: TypeAlias = Literal["keeps", "pads", "additive"]

MASK = "attention_mask"  # Hugging Face's name for one
HIDING_SCORE = -100.0  # A softmax gives no weight to a score that is lowered by this much.


class Mask(Struct, frozen=True):
    """An input that marks padding.

    With `keeps` a real token is 1 and padding is 0, and with `pads` it is the other way round. An
    `additive` mask is 0 at a real token and very negative at padding. `covers` has the inputs
    whose data it hides.
    """

    name: str
    polarity: Polarity
    covers: tuple[str, ...] = ()

    def real(self, values: Any) -> Any:
        """True where the mask's values mark a real token."""
        if self.polarity == "additive":
            return values > HIDING_SCORE
        return values != 0 if self.polarity == "keeps" else values == 0

    def tokens(self, values: Any) -> Any:
        """The same as `[rows, tokens]`, also for a mask that has axes for heads or queries."""
        real = self.real(values)
        if real.ndim == 3 and real.shape[2] == 1:
            return real[:, :, 0]
        while real.ndim > 2:
            real = real.any(1)
        return real

    def values(self, real: Any, dtype: Any) -> Any:
        """What to give the program, for booleans that are True at the real tokens.

        For a tensor the dtype is torch's, and for an array its name.
        """
        marked = real if self.polarity == "keeps" else ~real
        if is_tensor(real):
            import torch

            if self.polarity == "additive":
                return torch.zeros_like(real, dtype=dtype).masked_fill(
                    marked, torch.finfo(dtype).min
                )
            return marked.to(dtype)
        if self.polarity == "additive":
            import ml_dtypes

            limits = ml_dtypes.finfo(numpy_dtype(dtype))  # type: ignore[no-untyped-call]
            marked = np.where(marked, limits.min, 0)
        return marked.astype(numpy_dtype(dtype))

    def fits(self, values: Any) -> bool:
        """Whether these are values that such a mask holds."""
        if self.polarity == "additive":
            return bool(((values == 0) | (values <= HIDING_SCORE)).all())
        return bool(((values == 0) | (values == 1)).all())
