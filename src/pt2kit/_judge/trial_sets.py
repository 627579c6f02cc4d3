"""Which trials two sides get. It follows from the sides and the data, never from the verb."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from msgspec import Struct, structs

from pt2kit._archive.description import description_of
from pt2kit._data.datasets.batches import batches_of, open_feed
from pt2kit._data.datasets.raw_columns import Preparation
from pt2kit._data.datasets.rows import Batching, Rows
from pt2kit._errors import Error, InputError, did_you_mean, listing, require_count
from pt2kit._ir.program import Program, signature_only
from pt2kit._ir.sizes.constraints import Constraints
from pt2kit._ir.sizes.symbolic import Symbol
from pt2kit._ir.spec import Spec
from pt2kit._judge.input_space import InputSpace, ProgramSpace
from pt2kit._judge.judge import Judge, TrialSet
from pt2kit._judge.language_models import TEXT_LENGTH, LanguageModel
from pt2kit._judge.quality import IGNORED_LABEL
from pt2kit._judge.trial_inputs import QUICK_RUN, Trial, TrialMaker, Variations, trial_of
from pt2kit._notices import notify
from pt2kit._report.analysis.diff import diff_programs
from pt2kit._runtime.containers import SAMPLES, Inputs, given_call
from pt2kit._runtime.inputs import checked_inputs, flat_inputs, sample_inputs
from pt2kit._runtime.masks import MASK
from pt2kit._runtime.seeded_inputs import example_inputs
from pt2kit._runtime.tensors import spec_of

# In a program's metadata: its sizes were set on purpose, so it needn't take the original's.
RESIZED = "pt2kit_resized"
_RUNTIME_BUDGET = 2e10  # Converting and loading take so long that a larger run is hardly felt.
_QUICK_TEXTS, _OTHER_TEXTS, _WHOLE_TEXTS, _MOST_TEXTS = 4, 2, 8, 64
_MOST_CACHED = 1 << 27  # numbers


class Data(Struct, frozen=True, kw_only=True):
    """A dataset, and how to read it. `labels` names the column with each sample's class."""

    source: Any
    labels: str | int | None = None
    batch_size: int | None = None
    processor: str | None = None

    def __post_init__(self) -> None:
        require_count("batch_size", self.batch_size)

    @staticmethod
    def of(source: object, **options: Any) -> "Data | None":
        """None without a source, which each of the other options needs."""
        if source is not None:
            return Data(source=source, **options)
        if given := [name for name, value in options.items() if value is not None]:
            raise InputError(f"{' and '.join(given)} can't go without a dataset")
        return None


def trial_set(
    judge: Judge,
    call: Inputs = SAMPLES,
    *,
    data: Iterable[Trial] | None = None,
    makes_up: bool = True,
) -> TrialSet:
    """The usual trials: the call or else the samples, any data, and inputs made up from those.

    Without `makes_up`, only real inputs are tried, and the verdict says what that leaves out.
    """
    is_given = call.is_given
    can_run = judge.reference.can_run and judge.candidate.can_run
    given, model = None, judge.language_model
    if data is not None and not is_given:
        first, data = _peeked(data)
        space = _space(judge, _samples(judge) if first.text else first.calls[0], for_data=True)
    else:
        space = _space(judge, call if is_given else _samples(judge))
        label = "on the given inputs" if is_given else "on the sample inputs"
        given = trial_of(space, space.leaves, label)
        given = structs.replace(given, kind="given" if is_given else "samples")
    policy = judge.policy(given.calls[0] if given else space.call(space.leaves))
    has_dataset, is_quick = data is not None, space.cost({}) <= QUICK_RUN

    needs_text = (
        model and not (is_given or has_dataset) and (is_quick or not policy.expects_equality)
    )
    texts = []
    if model and needs_text:
        count = _text_count(judge, model, is_quick=is_quick, is_lossy=policy.is_lossy)
        texts = own_texts(judge, range(count))
    if texts:
        data = texts
        if not policy.expects_equality:  # The samples are mostly random tokens.
            given = structs.replace(texts[0], kind="samples", text=(), label="")

    if given and data is None and not is_quick and _are_the_same_program(judge):
        return TrialSet(given=given)

    is_stateful = judge.reference.is_stateful or judge.candidate.is_stateful
    may_hide_state = is_quick and any(side.engine == "eager" for side in judge.sides)
    has_runtime = any(side.engine == "runtime" for side in judge.sides)
    variations = Variations(
        is_wanted=makes_up and can_run,
        values=policy.expects_equality and not has_dataset,
        magnitudes=judge.criteria.atol is None,
        branches=not policy.is_quantized,
        second_call=is_stateful or may_hide_state or judge.program_side is None,
        budget=_RUNTIME_BUDGET if has_runtime else QUICK_RUN,
    )
    maker = TrialMaker(space, variations)
    return TrialSet(given=given, data=data, maker=maker, uncovered=_fixed_on_one_side(judge))


def steps_set(judge: Judge, calls: Sequence[Inputs]) -> TrialSet:
    """Just these calls, between which the sides carry their state."""
    spaces = [_space(judge, call) for call in calls]
    first = trial_of(spaces[0], spaces[0].leaves, "on the given steps")
    return TrialSet(given=structs.replace(first, calls=[own.call(own.leaves) for own in spaces]))


def _are_the_same_program(judge: Judge) -> bool:
    """Whether the graphs and weights prove that no other input can tell the two apart."""
    if any(side.engine != "program" for side in judge.sides):
        return False
    old, new = judge.signatures
    operators = [[step.node.target for step in own.flow.steps] for own in (old, new)]
    return operators[0] == operators[1] and not diff_programs(old, new).changes


def _peeked(data: Iterable[Trial]) -> tuple[Trial, Iterable[Trial]]:
    rest = iter(data)
    if (first := next(rest, None)) is None:
        raise InputError("the dataset is empty")
    return first, data if isinstance(data, Sequence) else itertools.chain([first], rest)


def _samples(judge: Judge) -> Inputs:
    """The first archive's that both sides take, or else seeded inputs."""
    program = judge.program
    if program is None or judge.program_side is None:
        if not any(side.can_run for side in judge.sides):
            return Inputs((), {})
        is_file = any(side.engine == "runtime" for side in judge.sides)
        what = "an artefact" if is_file else "an eager model"
        raise InputError(f"{what} has no sample inputs", "Give some: args, or --input.")
    stored = [leaves for own in judge.signatures if (leaves := sample_inputs(own)) is not None]
    shared = [leaves for leaves in stored if _all_take(judge, leaves)]
    if shared:
        return judge.as_call(shared[0])
    return judge.as_call(example_inputs(program))


def _all_take(judge: Judge, leaves: list[object]) -> bool:
    try:
        for program in judge.signatures:
            checked_inputs(program, leaves, None, any_float=True)
    except ValueError:  # That is an InputError, or another number of inputs.
        return False
    return True


def _space(judge: Judge, call: Inputs, *, for_data: bool = False) -> InputSpace:
    """The candidate must take all that the reference does, unless a dataset is fit to both."""
    program = judge.program
    if program is None:
        return InputSpace(given_call(call))
    leaves = checked_inputs(program, flat_inputs(program, call), None, any_float=True)
    others = [own for own in judge.signatures if own is not program]
    limits = [own for own in others if for_data or RESIZED in own.origin.metadata]
    return ProgramSpace(
        program,
        leaves,
        limits=limits,
        highest={**judge.reference.size_limits, **judge.candidate.size_limits},
        by_position=judge.by_position,
    )


def _fixed_on_one_side(judge: Judge) -> tuple[str, ...]:
    """The sizes that one side may change, and the other may not."""
    if len(judge.signatures) < 2:
        return ()
    found: dict[str, str] = {}
    for theirs, own in zip(*(program.inputs for program in judge.signatures), strict=False):
        for axis, sizes in enumerate(zip(theirs.spec.shape, own.spec.shape, strict=False)):
            fixed, free = sorted(sizes, key=lambda size: not isinstance(size, int))
            if isinstance(fixed, int) and not isinstance(free, int):
                found.setdefault(str(free), f"{own.name}:{axis} at any value but {fixed}")
    return tuple(f"the dynamic size {gap}" for gap in found.values())


def own_texts(judge: Judge, seeds: range, length: int = TEXT_LENGTH) -> list[Trial]:
    """Texts that the reference samples. There are none unless both sides can read them."""
    model = judge.language_model
    try:
        if model is None or not model.is_causal:
            return []
        texts = [text_trial(judge, model, text) for text in model.own_texts(seeds, length)]
        return texts if _all_take(judge, texts[0].leaves) else []
    except Error:
        return []


def _text_count(judge: Judge, model: LanguageModel, *, is_quick: bool, is_lossy: bool) -> int:
    """As many as are cheap to write and to read."""
    if not model.has_cache:
        return _QUICK_TEXTS if is_quick else _OTHER_TEXTS
    are_programs = all(side.engine == "program" for side in judge.sides)
    is_read_whole = is_lossy and are_programs and bool(model.cache_ports)
    return _WHOLE_TEXTS if is_read_whole else _OTHER_TEXTS


def fitting_texts(judge: Judge, *, many: bool) -> list[Trial]:
    """A language model's own texts for an edit to be fit to. No verdict rests on these."""
    model, count, length = judge.language_model, _QUICK_TEXTS, TEXT_LENGTH
    if model and many and model.cache_ports:
        length = 2 * TEXT_LENGTH
        # Each has a cache while they are written.
        fixed = ([n for n in port.spec.shape if isinstance(n, int)] for port in model.cache_ports)
        cached = length * sum(map(math.prod, fixed))
        count = max(count, min(_MOST_TEXTS, _MOST_CACHED // max(cached, 1)))
    elif many:  # Each token takes a run on the whole text, or on one text alone.
        count = 4 * _QUICK_TEXTS
    return own_texts(judge, range(_WHOLE_TEXTS, _WHOLE_TEXTS + count), length)


def text_trial(judge: Judge, model: LanguageModel, text: Sequence[int]) -> Trial:
    """With a cache, the text is read token by token, and the one call is only to search with."""
    decoder = model.decoder(judge.reference)
    leaves = decoder.inputs(text[: decoder.width] if model.has_cache else text)
    ids = dict(zip(model.program.user_inputs, leaves, strict=True))[model.ids]
    ids = torch.tensor([text]) if model.has_cache else ids
    real = (torch.arange(ids.shape[1]) < len(text)).expand_as(ids)
    return Trial(
        label="on text that the model wrote itself",
        kind="text",
        calls=[judge.as_call(leaves)],
        leaves=leaves,
        columns={model.ids: ids, MASK: real},
        samples=[0],
        text=text if model.has_cache else (),
    )


def dataset_trials(judge: Judge, data: Data) -> Iterator[Trial]:
    """Each batch as a trial. A bad source fails at once, and the rest is read on demand."""
    if not judge.signatures or not (judge.reference.can_run and judge.candidate.can_run):
        raise InputError(
            "a dataset needs an archive or an artefact on one side, and saved tensors on neither",
            "That side says how samples become inputs, and saved tensors can't run on them.",
        )
    model = judge.language_model
    if model and model.has_cache and not any(map(torch.is_tensor, model.context.values())):
        return _texts_in(judge, model, data)
    batching = narrowest_batching(judge.signatures)
    feed = open_feed(batching, data.source, notify, Preparation(batching.program, data.processor))
    batches = batches_of(feed, batching, data.batch_size)
    return (batch_trial(judge, batching, rows, data.labels) for rows in batches)


def narrowest_batching(programs: Sequence[Program]) -> Batching:
    return min(map(Batching, programs), key=lambda own: own.most - own.least)


def batch_trial(
    judge: Judge, batching: Batching, rows: Rows, labels: str | int | None = None
) -> Trial:
    """Some samples, filled up with repeats to a batch that the program takes."""
    filled, first, last = batching.filled(rows), rows.samples[0], rows.samples[-1]
    program = judge.program or batching.program
    names = list(program.user_inputs)
    return Trial(
        label=f"on sample {first}" if first == last else f"on samples {first} to {last}",
        kind="dataset",
        calls=[judge.as_call(filled.inputs)],
        leaves=filled.inputs,
        columns=filled.extras | dict(zip(names, filled.inputs, strict=True)),
        sizes=_sizes_in(program, filled.inputs),
        samples=rows.samples,
        batched=[name for name, is_own in zip(names, batching.batched, strict=True) if is_own],
        labels=None if labels is None else _classes(program, batching.columns(filled), str(labels)),
    )


def _sizes_in(program: Program, leaves: list[object]) -> dict[str, int]:
    dims = Constraints.of(program).dims
    shapes = [spec_of(leaf).sizes for leaf in leaves]
    names = list(program.user_inputs)
    found: dict[str, tuple[str, int]] = {}
    for position, axis, term in dims:
        if isinstance(term, Symbol) and axis < len(shapes[position]):
            found.setdefault(term.name, (f"{names[position]}:{axis}", shapes[position][axis]))
    return dict(found.values())


def _texts_in(judge: Judge, model: LanguageModel, data: Data) -> Iterator[Trial]:
    """A dataset has no cache in it, so it is read as for a program that takes only the tokens."""
    ids = Spec(shape=(1, Symbol("length")), dtype="int64")
    reader = signature_only({model.ids: ids}, origin=model.program.origin)
    batching = Batching(reader)
    feed = open_feed(batching, data.source, notify, Preparation(reader, data.processor))

    def trial(rows: Rows) -> Trial:
        (text,), mask = rows.inputs[0], rows.extras.get(MASK)
        text = text if mask is None else text[mask[0] != 0]
        own = text_trial(judge, model, text.tolist())
        label = f"on sample {rows.samples[0]}"
        return structs.replace(own, kind="dataset", label=label, samples=rows.samples)

    return map(trial, batches_of(feed, batching, None))


def _classes(
    program: Program, columns: Mapping[str, torch.Tensor | list[object]], wanted: str
) -> torch.Tensor:
    """A column of labels as class numbers. A name is looked up in the archive's own labels."""
    by_case = {name.strip().lower(): name for name in columns}
    name = wanted if wanted in columns else by_case.get(wanted.strip().lower())
    if name is None:
        raise InputError(
            f"the dataset has no column {wanted!r} to take the labels from",
            f"{did_you_mean(wanted, columns)}It has {listing(columns)}.",
        )
    values, description = columns[name], description_of(program)
    if isinstance(values, torch.Tensor):
        if values.is_floating_point() and values.frac().any():
            raise InputError(f"the column {name!r} holds fractions, and no classes")
        return values.cpu().nan_to_num(IGNORED_LABEL).long()
    known = [label.lower() for label in description.labels] if description else []
    return torch.tensor([_class_of(value, known, name) for value in values])


def _class_of(value: object, known: list[str], column: str) -> int:
    text = "" if value is None else str(value).strip().lower()
    if not text:
        return IGNORED_LABEL
    if text in known:
        return known.index(text)
    if text.removeprefix("-").removesuffix(".0").isdecimal():
        return int(text.removesuffix(".0"))
    raise InputError(
        f"the label {value!r} in the column {column!r} is no class of the model",
        f"Use its number{f', or one of {listing(known)}' if known else ''}.",
    )
