"""The logit lens."""

from collections import defaultdict

import torch

from pt2kit._errors import InputError
from pt2kit._interpret.explain.prediction import Prediction
from pt2kit._interpret.explain.prediction import is_same
from pt2kit._ir.select import selection
from pt2kit._ir.calls.call_tree import Call
from pt2kit._ir.calls.call_tree import is_torch_leaf
from pt2kit._ir.calls.part_ir_guesses import notify_of_guesses
from pt2kit._ir.program import Program


def lens(prediction: Prediction, layer: str | None) -> dict[str, torch.Tensor]:
    """For each block, the scores that come out when its result stands in for the last block's.

    That is the model's own head only if the answer depends on nothing but the last block's result,
    which a run on a blank input shows. `layer` picks other tensors to read, through the same head.
    """
    if prediction.positions is None or not prediction.has_classes:
        raise InputError("the logit lens needs a language model", "Try integrated-gradients.")
    program = prediction.program
    blocks = [call.address for call in _blocks(program)]
    if not blocks and layer is None:
        raise InputError("found no run of like blocks", "Name them with layer, as in 'layers.*'.")
    targets = selection.select(program, layer or blocks)
    notify_of_guesses("reading", [(target.address, target.doubt) for target in targets])
    last = blocks[-1] if blocks else targets[-1].address
    picks = [target.address for target in targets]
    results = prediction.run(prediction.leaves, [*picks, last], output=False).activations
    blank = prediction.blank_leaves()

    def through_head(address: str) -> torch.Tensor:
        if results[address].shape != results[last].shape:
            raise InputError(
                f"{address!r} has another shape than {last!r}, so the head can't read it",
                "Name like blocks with layer, as in 'layers.*'.",
            )
        return prediction.scores_in(prediction.run(blank, replace={last: results[address]}).output)

    if not is_same(through_head(last), prediction.scores):
        raise InputError(
            f"the answer depends on more than the result of {last!r}, so no head can be told apart",
            "Try integrated-gradients.",
        )
    return {address: through_head(address) for address in picks}


def _blocks(program: Program) -> list[Call]:
    """The last of the outermost runs of numbered modules. Their classes may alternate."""
    runs: dict[str, list[Call]] = defaultdict(list)
    for call in program.calls.all:
        container, _, number = call.path.rpartition(".")
        if number.isdecimal() and not is_torch_leaf(call):
            runs[container].append(call)
    several = [run for run in runs.values() if len(run) > 1]
    return min(reversed(several), key=lambda run: run[0].depth, default=[])
