"""Whether saved tensors were made on the inputs that they are compared on."""

from msgspec import structs

from pt2kit._judge import verdict
from pt2kit._judge.judge import Judge
from pt2kit._judge.sides.protocol import Arguments
from pt2kit._judge.sides.saved import SavedSide
from pt2kit._errors import listing
from pt2kit._notices import notify
from pt2kit._runtime.probes.part_observe_fingerprint import fingerprints
from pt2kit._report.results.comparison import Comparison
from pt2kit._torch.pytree import tree_leaves


def minding_saved_inputs(result: Comparison, judge: Judge, call: Arguments) -> Comparison:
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
