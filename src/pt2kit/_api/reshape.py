"""pt2kit.rewrite, pt2kit.resize, pt2kit.cast and pt2kit.quantize"""

import math
from collections.abc import Callable, Mapping, Sequence

import torch
from msgspec import Struct, structs

from pt2kit._api.program_set import (
    Loadables,
    OneOrMore,
    ProgramSet,
    programs_in,
    taker,
    typed_by_source,
)
from pt2kit._data.datasets.files import DatasetLike
from pt2kit._data.decoder import ENCODER
from pt2kit._deliver import precision
from pt2kit._deliver import rewrite as rewriting
from pt2kit._deliver.acceptance import Acceptance
from pt2kit._deliver.layer_search import Choice
from pt2kit._deliver.quantize.search import Goal, quantized
from pt2kit._deliver.resize import Resizing
from pt2kit._errors import InputError
from pt2kit._ir.program import Program
from pt2kit._ir.select.selection import Selectors
from pt2kit._ir.weights import bytes_in_use
from pt2kit._judge.policy import Criteria
from pt2kit._judge.trial_sets import Data
from pt2kit._judge.verdict import worst_output
from pt2kit._notices import Progress, notify, progress_to
from pt2kit._report.results.comparison import Comparison
from pt2kit._report.results.edits import EditCheck
from pt2kit._report.text.edits import shortfall
from pt2kit._runtime.spec_inference import with_inferred_specs
from pt2kit._runtime.tensors import short_name

_MAX_SAMPLES = 512


@typed_by_source
def rewrite(
    program: Loadables,
    select: Selectors | Mapping[str, Callable[..., object]],
    function: Callable[..., object] | None = None,
    *,
    dataset: DatasetLike | None = None,
    labels: str | int | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    min_sqnr: float | None = None,
    min_agreement: float | None = None,
    max_kl: float | None = None,
    force: bool = False,
    processor: str | None = None,
    max_samples: int = _MAX_SAMPLES,
    report: Callable[[EditCheck], object] | None = None,
    name: str | None = None,
) -> OneOrMore:
    """Replace operators or module calls with what a function or an `nn.Module` computes.

    Args:
        program: Anything that `load` takes, or `{name: program}`.
        select: The selectors of the operators, values or module calls. Or `{selector: function}`,
            for several rewrites in turn that are measured as one.
        function: It is traced for each. For an operator it gets that operator's arguments, or just
            the tensors if it takes no more. For a module call it gets the call's tensors. A module
            is traced in eval mode, unless the program trains.
        dataset: Where to measure how far the outputs move. By default, on the sample inputs.
        labels: As for `compare`.
        rtol: A limit on how far they may move, as for `compare`. By default there is none.
        atol: Likewise.
        min_sqnr: Likewise.
        min_agreement: Likewise.
        max_kl: Likewise.
        force: Return the result even if it misses a limit.
        processor: As for `compare`.
        max_samples: The most samples to read from the dataset.
        report: Is called with how far the outputs moved.
        name: Which of several programs to edit. By default, all, and they come as a dict.

    Returns:
        A new `Program`, with the same dynamic sizes.

    Raises:
        NotFoundError: A selector picks nothing.
        InputError: The function can't be traced, differs from its trace, or fixes a dynamic size.
            Or the result misses a limit.
        RunError: A later node can't take what the function returns.

    Example:
        fast = pt2kit.rewrite("model.pt2", "op:gelu", lambda x: x * torch.sigmoid(1.702 * x))
    """
    job = EditJob(
        programs=ProgramSet(program, name),
        criteria=Criteria(
            rtol=rtol, atol=atol, min_sqnr=min_sqnr, min_agreement=min_agreement, max_kl=max_kl
        ),
        data=Data.of(dataset, labels=labels, processor=processor),
        max_samples=max_samples,
        force=force,
        report=report,
    )
    if isinstance(select, Mapping) and function is None:
        return _rewrite_each(job, list(select.items()))
    if isinstance(select, Mapping) or function is None:
        raise InputError("give a selector and a function, or a dict of them")
    return _rewrite_each(job, [(select, function)])


def _rewrite_each(
    job: "EditJob", replacements: Sequence[tuple[Selectors, Callable[..., object]]]
) -> OneOrMore:
    shares = [(job.programs.selectors(select), function) for select, function in replacements]

    def rewritten(program: Program) -> Program:
        edited, replaced = program, list[str]()
        for picks, function in shares:
            if picks[program.name] or not any(picks.values()):
                sites = rewriting.sites_of(edited, picks[program.name])
                replaced += [site.address for site in sites]
                edited = with_inferred_specs(rewriting.rewritten(edited, sites, function))
        if not replaced:
            return program
        outcome = job.acceptance(program).measured(edited)
        check = _check_of(program, edited, outcome.verdict, outcome.source)
        if check.sqnr == -math.inf and not job.report:
            notify(f"after the rewrite, the output {check.output!r} is not finite")
        # A rewrite is meant to change the outputs, so only the user's own limit can fail it.
        is_ok = check.ok or job.criteria.is_default
        job.hand_over(structs.replace(check, ok=is_ok, replaced=tuple(replaced)))
        return edited

    return job.programs.edited(rewritten)


@typed_by_source
def resize(
    program: Loadables,
    dims: Mapping[str, int | tuple[int, int | None]],
    *,
    rtol: float | None = None,
    atol: float | None = None,
    min_sqnr: float | None = None,
    report: Callable[[EditCheck], object] | None = None,
    name: str | None = None,
) -> OneOrMore:
    """Pin a dynamic size, narrow its range, or make a fixed batch or length dynamic.

    Args:
        program: Anything that `load` takes, or `{name: program}`.
        dims: For each `"input:axis"`, a size or a range `(low, high)`, both ends included. Inputs
            that share the size follow.
        rtol: The tolerance of the check, as for `compare`.
        atol: Likewise.
        min_sqnr: Likewise.
        report: Is called with what the result was checked on.
        name: Which of several programs to edit. By default, all, and they come as a dict.

    Returns:
        A new `Program`, which has given the original's outputs.

    Raises:
        InputError: The size can't be freed. The message names the node and its line.

    Example:
        served = pt2kit.resize("model.pt2", {"input_ids:0": (1, 16), "input_ids:1": 32})
    """
    if not isinstance(dims, Mapping) or not dims:
        raise InputError("give the sizes as a dict", "For example, {'x:0': (1, 64)}.")
    programs, criteria = (
        ProgramSet(program, name),
        Criteria(rtol=rtol, atol=atol, min_sqnr=min_sqnr),
    )
    shares = programs.sizes(dims)

    def resized(own: Program) -> Program:
        if not shares[own.name]:
            return own
        resizing = Resizing(own, shares[own.name], criteria)
        edited = resizing.run()
        if report:
            report(_check_of(own, edited, resizing.verdicts[-1], ", and ".join(resizing.checks)))
        return edited

    return programs.edited(resized)


@typed_by_source
def cast(
    program: Loadables,
    dtype: torch.dtype | str,
    *,
    keep: Selectors = (),
    dataset: DatasetLike | None = None,
    labels: str | int | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    min_sqnr: float | None = None,
    min_agreement: float | None = None,
    max_kl: float | None = None,
    force: bool = False,
    processor: str | None = None,
    max_samples: int = _MAX_SAMPLES,
    progress: Progress | None = None,
    report: Callable[[EditCheck], object] | None = None,
    name: str | None = None,
) -> OneOrMore:
    """Convert to half precision. Layers stay in float32 where the quality needs it.

    Args:
        program: Anything that `load` takes, or `{name: program}`.
        dtype: `torch.float16` or `torch.bfloat16`.
        keep: The selectors of what stays in float32.
        dataset: Where to look for overflows, and to measure. By default, on the sample inputs, or
            on text that a language model writes itself.
        labels: As for `compare`.
        rtol: A limit, as for `compare`. Layers are kept in float32 until the limits are met.
            Without any, the result must pass `compare` under its defaults.
        atol: Likewise.
        min_sqnr: Likewise: the least signal-to-noise ratio of every output, in decibels.
        min_agreement: Likewise: the least share of rows with the same top class.
        max_kl: Likewise: the most mean KL divergence of the scores, in nats.
        force: If no choice of layers meets the target, return the edit with none of them kept.
        processor: As for `compare`.
        max_samples: The most samples to read from the dataset. Every second one is held out.
        progress: As for `compare`.
        report: Is called with the verdict, the sizes, and what was kept, also on a miss.
        name: Which of several programs to edit. By default, all, and they come as a dict.

    Returns:
        A new `Program`, whose float inputs have the new dtype.

    Raises:
        InputError: The target can't be met, or the program has nothing in float32.

    Example:
        half = pt2kit.cast("model.pt2", torch.float16, keep="type:LayerNorm")
    """
    narrow = short_name(dtype)
    if narrow not in ("float16", "bfloat16"):
        raise InputError(f"can't cast to {narrow}", "Choose float16 or bfloat16.")
    job = EditJob(
        programs=ProgramSet(program, name),
        criteria=Criteria(
            rtol=rtol, atol=atol, min_sqnr=min_sqnr, min_agreement=min_agreement, max_kl=max_kl
        ),
        data=Data.of(dataset, labels=labels, processor=processor),
        max_samples=max_samples,
        force=force,
        report=report,
    )
    kept = job.programs.selectors(keep)
    shared = job.programs.shared_state() | job.programs.shared_ports()

    def halved(own: Program) -> Program:
        acceptance = job.acceptance(own)
        found = precision.cast(acceptance, narrow, kept[own.name], shared)
        return job.chosen(own, found)

    with progress_to(progress):
        return job.programs.edited(halved)


@typed_by_source
def quantize(
    program: Loadables,
    dataset: DatasetLike | None = None,
    *,
    bits: int = 8,
    max_size: int | None = None,
    keep: Selectors = (),
    dynamic: bool = False,
    labels: str | int | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    min_sqnr: float | None = None,
    min_agreement: float | None = None,
    max_kl: float | None = None,
    force: bool = False,
    processor: str | None = None,
    max_samples: int = _MAX_SAMPLES,
    progress: Progress | None = None,
    report: Callable[[EditCheck], object] | None = None,
    name: str | None = None,
) -> OneOrMore:
    """Put linear layers, convolutions and embeddings in 8 or 4 bits, as far as the quality allows.

    Args:
        program: Anything that `load` takes, or `{name: program}`.
        dataset: Any source that `record` takes. Half of it calibrates, and half checks. A language
            model needs none, since it writes its own text.
        bits: 8 or 4: the width that the weights start from. Those that need more get more.
        max_size: The most bytes that the saved archive may have. The weights that matter least go
            to 4 bits until it fits. Unless a limit below is given too, no quality is required.
        keep: The selectors of what stays in float.
        dynamic: Scale the activations anew in each run. That needs no dataset, and leaves the
            convolutions in float. A language model's are always scaled so.
        labels: As for `compare`.
        rtol: As for `cast`.
        atol: As for `cast`.
        min_sqnr: As for `cast`.
        min_agreement: As for `cast`.
        max_kl: As for `cast`. A language model then starts from 4 bits, to be as small as it can.
        force: As for `cast`.
        processor: As for `compare`.
        max_samples: The most samples to read from the dataset.
        progress: As for `compare`.
        report: As for `cast`.
        name: Which of several programs to edit. By default, all, and they come as a dict.

    Returns:
        A new `Program`, with PT2E's operators, less the float weights that it replaced.

    Raises:
        InputError: The target or the size can't be met, or there is no dataset.

    Example:
        small = pt2kit.quantize("model.pt2", "samples.npz", min_agreement=0.99)
    """
    job = EditJob(
        programs=ProgramSet(program, name),
        criteria=Criteria(
            rtol=rtol, atol=atol, min_sqnr=min_sqnr, min_agreement=min_agreement, max_kl=max_kl
        ),
        data=Data.of(dataset, labels=labels, processor=processor),
        max_samples=max_samples,
        force=force,
        report=report,
    )
    if bits not in (4, 8):
        raise InputError(f"can't quantise to {bits!r} bits", "Choose 8 or 4.")
    is_size = isinstance(max_size, int | float) and 1 <= max_size < math.inf
    if max_size is not None and not is_size:
        raise InputError(f"max_size is a number of bytes, not {max_size!r}")
    programs, selectors = job.programs, job.programs.selectors(keep)
    jobs = {}
    with progress_to(progress):
        for own_name, own in programs_in(programs.picked).items():
            with programs.naming(own_name):
                steps = precision.picked_steps(own, selectors[own_name])
                jobs[own_name] = job.acceptance(own), {own.flow.steps[i].name for i in steps}
        has_scores = any(acceptance.language_model for acceptance, _ in jobs.values())
        goal = Goal(
            bits=bits,
            max_size=None if max_size is None else int(max_size),
            max_kl=max_kl,
            dynamic=dynamic,
            is_for_text=has_scores or ENCODER in programs.all,
        )
        choices = quantized(jobs, programs.all, goal)

    def chosen(own: Program) -> Program:
        if own.name not in choices:
            return own
        # As any limit of the user's does, a size replaces the default target.
        is_free = max_size is not None and jobs[own.name][0].criteria.is_default
        return job.chosen(own, choices[own.name], is_free=is_free)

    return programs.edited(chosen)


class EditJob(Struct, frozen=True, kw_only=True):
    """The programs to edit, and how the results are judged and reported."""

    programs: ProgramSet
    criteria: Criteria
    data: Data | None
    max_samples: int
    force: bool
    report: Callable[[EditCheck], object] | None

    def acceptance(self, program: Program) -> Acceptance:
        """As in `compare`, one program takes the dataset, and the main one has the scores."""
        picked = programs_in(self.programs.picked)
        is_main = program.name == next(iter(picked))
        criteria = self.criteria if is_main else self.criteria.without_scores()
        data = self.data if program.name == taker(picked) else None
        return Acceptance(program, criteria, data, self.max_samples)

    def chosen(self, original: Program, found: Choice, *, is_free: bool = False) -> Program:
        check = _check_of(original, found.program, found.outcome.verdict, found.outcome.source)
        before = worst_output(found.before.verdict)
        is_searched = found.outcome is not found.before
        if is_free and not check.ok and not self.report:
            notify(f"at this size, `compare` fails the result. {shortfall(check)}")
        self.hand_over(
            structs.replace(
                check,
                ok=check.ok or is_free,
                bits=dict(found.bits),
                float_activations=tuple(found.float_activations),
                kept=tuple(found.layers),
                overflowed=tuple(found.overflowed),
                sqnr_without_kept=before.sqnr if is_searched and before is not None else None,
                best=found.best.verdict if found.best else None,
            )
        )
        return found.program

    def hand_over(self, check: EditCheck) -> None:
        """Report the check, and refuse a miss unless it is forced."""
        if self.report:
            self.report(check)
        if not check.ok and not self.force:
            raise InputError(
                f"the target can't be met. {shortfall(check)}",
                "Set another limit, such as max_kl or min_sqnr, or take it anyway with force=True.",
            )
        if not check.ok and not self.report:
            notify(f"the edit misses its target. {shortfall(check)}")


def _check_of(original: Program, edited: Program, verdict: Comparison, inputs: str) -> EditCheck:
    outputs = [row for row in verdict.rows if row.kind == "output"]
    worst = worst_output(verdict)
    return EditCheck(
        program=original.name,
        ok=verdict.ok,
        comparison=verdict,
        inputs=inputs,
        output="" if worst is None else worst.address.removeprefix("output:"),
        sqnr=None if worst is None else worst.sqnr,
        max_abs=max((row.max_abs for row in outputs if not row.problem), default=0.0),
        agreement=verdict.agreement,
        reshaped=tuple(row.address.removeprefix("output:") for row in outputs if row.problem),
        bytes_before=bytes_in_use(original.weights.values()),
        bytes_after=bytes_in_use(edited.weights.values()),
    )
