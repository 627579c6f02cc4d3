"""What works alike on tensors and on NumPy arrays, which serve wherever an artefact runs without
torch: conversions, and the values of a padding mask. This imports no torch.
"""

import sys
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypeGuard

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from pt2kit._errors import InputError
from pt2kit._ir.spec import ITEM_SIZES

if TYPE_CHECKING:
    import torch


Array: TypeAlias = NDArray[Any]
TensorOrArray: TypeAlias = "torch.Tensor | Array"


def is_tensor(value: object) -> TypeGuard["torch.Tensor"]:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_array(value: object) -> TypeGuard[TensorOrArray]:
    """Whether it is an array or a tensor."""
    return isinstance(value, np.ndarray) or is_tensor(value)


def numpy_dtype(name: str) -> np.dtype[np.generic]:
    """By its name in torch. NumPy itself would also take a description of a record."""
    if name not in ITEM_SIZES or name == "complex32":
        raise InputError(f"NumPy has no dtype {name[:40]!r}")
    if not name.startswith(("bfloat", "float8")):
        return np.dtype(name)
    import ml_dtypes  # That takes as long as loading a small model does.

    kind: type[np.generic] = getattr(ml_dtypes, name)
    return np.dtype(kind)


def to_array(value: object) -> Array:
    """A tensor's values, which share its memory where they can."""
    if not is_tensor(value):
        return np.asarray(value)
    import torch

    tensor = value.detach().cpu().resolve_conj().resolve_neg()
    if tensor.dtype is torch.bfloat16:
        return np.asarray(tensor.view(torch.int16).numpy().view(numpy_dtype("bfloat16")))
    return np.asarray(tensor.numpy())


def softmax(scores: Array) -> Array:
    powers = np.exp(scores - scores.max(-1, keepdims=True))
    return np.asarray(powers / powers.sum(-1, keepdims=True))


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

    def fits(self, values: TensorOrArray) -> bool:
        """Whether these are values that such a mask holds."""
        if self.polarity == "additive":
            return bool(((values == 0) | (values <= HIDING_SCORE)).all())
        return bool(((values == 0) | (values == 1)).all())
