"""The tensors of a trace or a capture file as one side of a comparison."""

from collections.abc import Callable, Collection, Mapping

import torch
from msgspec import structs

from pt2kit._errors import listing
from pt2kit._ir.select.addresses import Address
from pt2kit._judge import verdict
from pt2kit._judge.judge import Judge
from pt2kit._judge.sides.protocol import Ending, Player, Point, Side, Visit, unvisited
from pt2kit._notices import notify
from pt2kit._report.analysis.alignment import Site
from pt2kit._report.analysis.precision import Precision, joined, precision_of
from pt2kit._report.results.comparison import Comparison
from pt2kit._runtime.containers import Inputs
from pt2kit._runtime.probes.capture import fingerprints
from pt2kit._torch.pytree import tree_leaves


class SavedSide(Side):
    """`inputs` is the fingerprint of what it was made on, and `name` what a message calls it.

    The `guessed` addresses may hold another tensor than they name, so they aren't compared.
    """

    engine = "saved"
    can_run = False

    def __init__(
        self,
        tensors: Mapping[str, object],
        gradients: Mapping[str, torch.Tensor | None] | None = None,
        *,
        outputs: dict[str, object] | None = None,
        inputs: str | None = None,
        name: str = "the trace",
        guessed: Collection[str] = (),
    ) -> None:
        self.inputs = inputs
        self.name = name
        self.guessed = [address for address in guessed if address in tensors]
        self._gradients = {a: own for a, own in (gradients or {}).items() if a not in guessed}
        self._tensors = {
            Address.parse(address): tensor
            for address, tensor in tensors.items()
            if isinstance(tensor, torch.Tensor) and address not in guessed
        }
        self._ending = Ending(outputs) if outputs is not None else self._saved_outputs()

    def precisions(self, call: Inputs) -> Mapping[str, Precision]:
        """Which tensor flows into which wasn't saved, so all count for each output."""
        names = {str(tensor.dtype).removeprefix("torch.") for tensor in self._tensors.values()}
        return {"": joined(map(precision_of, names))}

    def _saved_outputs(self) -> Ending:
        named = {a.name: tensor for a, tensor in self._tensors.items() if a.kind == "output"}
        return Ending(named, is_partial=True)

    def sites(self, call: Inputs) -> list[Site]:
        own = (a for a in self._tensors if a.kind in ("module", "value") and a == a.site)
        return [Site(str(address), depth=address.name.count(".") + 1) for address in own]

    def player(self, addresses: Collection[str]) -> Player:
        points = {
            Point(str(address.site), address.side == "in"): tensor
            for address, tensor in self._tensors.items()
            if str(address.site) in addresses and address.side != "probs" and not address.position
        }
        return _Replay(points, self._ending)

    def gradients(
        self,
        call: Inputs,
        addresses: Collection[str],
        grad_of: Callable[[object], torch.Tensor],
        *,
        through_no_grad: bool = False,
    ) -> Mapping[str, torch.Tensor | None]:
        return self._gradients


class _Replay(Player):
    def __init__(self, points: Mapping[Point, torch.Tensor], ending: Ending) -> None:
        self._points = points
        self._ending = ending

    def play(self, call: Inputs, visit: Visit = unvisited) -> Ending:
        for point, tensor in self._points.items():
            visit(point, [tensor])
        return self._ending


def minding_saved_inputs(result: Comparison, judge: Judge, call: Inputs) -> Comparison:
    """Tensors that were made on other inputs differ through no module's fault."""
    saved = [side for side in judge.sides if isinstance(side, SavedSide)]
    if guessed := [address for side in saved for address in side.guessed]:
        gap = f"{listing(dict.fromkeys(guessed), 3)}, whose saved tensor is a guess"
        result = structs.replace(result, uncovered=(*result.uncovered, gap))
    saved = [side for side in saved if side.inputs]
    if not saved or (len(saved) == 1 and not (judge.reference.can_run or judge.candidate.can_run)):
        return result
    if len(saved) == 2:
        # The same inputs have another fingerprint in another dtype.
        is_other, is_sure = saved[0].inputs != saved[1].inputs, not result.is_lossy
    else:
        side = judge.program_side
        is_other = str(saved[0].inputs) not in fingerprints(
            side.leaves(call) if side else tree_leaves(call)
        )
        # A model takes its inputs in any order, and the fingerprint depends on that.
        is_sure = side is not None or len(tree_leaves(call)) == 1
        is_sure = is_sure and not result.is_lossy
    if not is_other:
        return result
    if is_sure and not result.ok:
        reason = f"{saved[-1].name} was made on other inputs. Pass the ones that it was made on."
        return verdict.not_comparable(result, reason)
    doubt = f"{saved[-1].name} may have been made on other inputs"
    notify(doubt)
    return structs.replace(result, uncovered=(*result.uncovered, f"the inputs, since {doubt}"))
