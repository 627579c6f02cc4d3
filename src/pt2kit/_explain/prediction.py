"""One run of a program, the answer that it gave, and the inputs that could explain it."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from msgspec import Struct

from pt2kit._dataset.rows import Batching
from pt2kit._errors import InputError, did_you_mean, listing
from pt2kit._ir.addresses import Address, value_address
from pt2kit._ir.aliasing import PASS_THROUGH, VIEWS
from pt2kit._ir.flow import Step
from pt2kit._ir.graph import Ref
from pt2kit._ir.program import Program
from pt2kit._observe.capture import capture
from pt2kit._observe.padding import MASK
from pt2kit._runtime.axes.tracking import track
from pt2kit._runtime.containers import unflatten
from pt2kit._runtime.devices import DeviceLike
from pt2kit._runtime.runner import named_outputs
from pt2kit._runtime.trace import Trace

_NOT_DATA = ("mask", "position", "token_type")
_MOST_STACKED = 2**21  # elements of the varied input in one run


class DataInput(Struct, frozen=True):
    """An input, and the `address` where it first has a gradient: itself, or its embedding."""

    name: str
    place: int
    address: str
    kind: str  # tokens, image or features


class Prediction:
    """`targets` has the class that is explained, for each row."""

    def __init__(
        self, program: Program, leaves: list[Any], output: str | None, device: DeviceLike
    ) -> None:
        self.program = program
        self.leaves = leaves
        self.sources = list(_sources(program))
        if not self.sources:
            raise InputError("the program has no float input, and no ids that it embeds")
        self.output = _scores_output(program, output)
        self._device = device
        self._named = dict(zip(program.user_inputs, leaves, strict=True))
        self.scores = self.scores_in(self.run(leaves).output).detach()
        self.targets = self.scores.argmax(-1)

    @property
    def is_sequence(self) -> bool:
        """Whether there is an answer for each token, of which the last is explained."""
        return len(next(p for p in self.program.outputs if p.name == self.output).spec.shape) == 3

    def aim_at(self, target: int) -> None:
        classes = self.scores.shape[-1]
        if not 0 <= target < classes:
            raise InputError(f"the target {target} is not among the {classes:,} classes")
        self.targets = torch.full_like(self.targets, target)

    def real_tokens(self, source: DataInput) -> torch.Tensor:
        """False at padding."""
        ids = self.leaves[source.place]
        mask = self._named.get(f"decoder_{MASK}" if source.name.startswith("decoder_") else MASK)
        fits = isinstance(mask, torch.Tensor) and mask.shape == ids.shape
        return mask != 0 if fits else torch.ones_like(ids, dtype=torch.bool)  # type: ignore[return-value]

    def last_tokens(self) -> torch.Tensor | None:
        """Where each row's answer is read, if that is at a token."""
        texts = [source for source in self.sources if source.kind == "tokens"]
        if not (self.is_sequence and texts):
            return None
        source = next((own for own in texts if own.name.startswith("decoder_")), texts[0])
        return self.real_tokens(source).cumsum(1).argmax(1)

    def scores_in(self, result: Any) -> torch.Tensor:
        """`[rows, classes]`. The rows may be several copies of the batch, one after another."""
        scores: torch.Tensor = named_outputs(self.program, result)[self.output]
        if scores.dim() != 3:
            return scores.reshape(len(scores), -1) if scores.dim() else scores.view(1, 1)
        if (last := self.last_tokens()) is None:
            return scores[:, -1]
        return scores[torch.arange(len(scores)), last.repeat(len(scores) // len(last))]

    def target_scores(self, result: Any) -> torch.Tensor:
        """Each row's score for its target."""
        scores = self.scores_in(result)
        targets = self.targets.repeat(len(scores) // len(self.targets))
        return scores.gather(1, targets[:, None])[:, 0]

    def run(
        self,
        leaves: list[Any],
        select: Sequence[str] = (),
        replace: Mapping[str, Any] | None = None,
        *,
        gradients: bool = False,
    ) -> Trace:
        args, kwargs = unflatten(self.program.in_tree, iter(leaves))
        with torch.no_grad():
            trace: Trace = capture(
                self.program,
                args,
                kwargs,
                select=select,
                replace=replace,
                grad_of=(lambda result: self.target_scores(result).sum()) if gradients else None,
                through_no_grad=True,
                any_batch=True,
                device=self._device,
            )
        return trace

    def copies(self, count: int) -> list[Any]:
        """The inputs of `count` copies of the batch in one run."""
        rows = len(self.targets)
        return [
            torch.cat([leaf] * count)
            if isinstance(leaf, torch.Tensor) and leaf.shape[:1] == (rows,)
            else leaf
            for leaf in self.leaves
        ]

    def most_copies(self, elements: int) -> int:
        """How many go in one run. Several are faster for a short text, if the batch is dynamic."""
        batching = Batching(self.program)
        if batching.fixed:
            return 1
        values = zip(self.program.user_inputs.values(), batching.batched, strict=True)
        marks = track(self.program, {value.name: 0 for value, is_own in values if is_own}).marks
        answer = self.program.flow.root.resolve([self.program.user_outputs[self.output]])[0]
        if answer not in marks or marks[answer].mixed or marks[answer].unsure:
            return 1
        return max(1, min(batching.most // len(self.targets), _MOST_STACKED // elements, 32))


def _sources(program: Program) -> Iterator[DataInput]:
    for place, (port, value) in enumerate(
        zip(program.inputs, program.user_inputs.values(), strict=True)
    ):
        if (
            not isinstance(value, Ref)
            or not port.spec.shape
            or any(w in port.name for w in _NOT_DATA)
        ):
            continue
        if "float" in port.spec.dtype:
            kind = "image" if len(port.spec.shape) == 4 else "features"
            yield DataInput(port.name, place, str(Address("input", port.name)), kind)
        elif len(port.spec.shape) == 2 and (lookup := _embedding_of(program, value.name)):
            yield DataInput(port.name, place, value_address(lookup.name), "tokens")


def _embedding_of(program: Program, ids: str) -> Step | None:
    for step in program.flow.users[ids]:
        if step.node.op == "embedding":
            return step
        keeps_ids = step.node.op in PASS_THROUGH | VIEWS and step.defines
        if keeps_ids and (found := _embedding_of(program, step.name)):
            return found
    return None


def _scores_output(program: Program, wanted: str | None) -> str:
    floats = [port.name for port in program.outputs if "float" in port.spec.dtype]
    if wanted is None:
        if not floats:
            raise InputError("the program has no float output to explain")
        return next((name for name in floats if "logit" in name), floats[0])
    if wanted not in floats:
        hint = f"{did_you_mean(wanted, floats)}Its float outputs are {listing(floats)}."
        raise InputError(f"the program has no float output {wanted!r}", hint)
    return wanted
