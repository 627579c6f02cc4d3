"""Captured tensors in memory."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from pt2kit._ir.select.addresses import ByAddress


@dataclass(frozen=True, eq=False, repr=False)
class Trace:
    """What one run produced, keyed by address in order of execution.

    `ambiguous` lists the selected or replaced addresses whose tensor had to be guessed, and `empty`
    the selected modules that left no node in the graph.
    """

    output: Any
    activations: Mapping[str, torch.Tensor]
    gradients: Mapping[str, torch.Tensor | None]
    ambiguous: tuple[str, ...]
    empty: tuple[str, ...]
    _inputs: Callable[[], str | None] | None = None  # gives their fingerprint

    def __repr__(self) -> str:
        addresses = list(self.activations)
        span = f" ({addresses[0]} ... {addresses[-1]})" if len(addresses) > 2 else f" {addresses}"
        gradients = sum(gradient is not None for gradient in self.gradients.values())
        parts = [f"{len(addresses)} activations{span}", f"{gradients} gradients"]
        if self.ambiguous:
            parts.append(f"{len(self.ambiguous)} ambiguous")
        return f"<Trace: {', '.join(parts)}>"


def made_on(trace: Trace) -> str | None:
    """The fingerprint of the inputs that a trace was made on, if that is known."""
    return trace._inputs() if trace._inputs else None


class RetainedGradients(Mapping[str, torch.Tensor | None]):
    """What the caller's own backward passes have left on the activations so far."""

    def __init__(self, activations: ByAddress[torch.Tensor]) -> None:
        self._activations = activations

    def __getitem__(self, address: str) -> torch.Tensor | None:
        tensor = self._activations[address]
        return tensor.grad if getattr(tensor, "requires_grad", False) else None

    def __iter__(self) -> Iterator[str]:
        return iter(self._activations)

    def __len__(self) -> int:
        return len(self._activations)
