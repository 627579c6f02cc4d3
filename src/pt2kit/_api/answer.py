"""pt2kit.answer and pt2kit.prepare"""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np
from msgspec import structs

from pt2kit._api.run import main_program, no_samples, runnable_programs
from pt2kit._archive.description import Description, description_of
from pt2kit._archive.source import DeviceLike, Loadable
from pt2kit._data.decoder import DECODER, ENCODER
from pt2kit._data.processors.hugging_face import EMBEDDING, Processor, processor_for
from pt2kit._data.processors.images import upright_rgb
from pt2kit._data.processors.raw_inputs import RawInputs, completed, input_for, longest_text
from pt2kit._data.processors.stored import StoredProcessor
from pt2kit._errors import InputError, listing
from pt2kit._interpret.answers import Passage, RunScores, answers, context_windows
from pt2kit._ir.program import Program
from pt2kit._notices import notify
from pt2kit._report.results.runs import Answer, RunReport, TensorRow
from pt2kit._runtime.arrays import TensorOrArray, is_tensor, to_array
from pt2kit._runtime.artefact import Artefact
from pt2kit._runtime.calls import named_results
from pt2kit._runtime.containers import unflatten
from pt2kit._runtime.masks import MASK, real_tokens


class _PillowImage(Protocol):
    def getbands(self) -> tuple[str, ...]: ...


File: TypeAlias = str | os.PathLike[str]
Picture: TypeAlias = File | _PillowImage
_SPAN_WINDOW = 384  # Models are trained on this many tokens, and miss a span that lies later.
_SMALL = 32  # An output with at most this many elements is given in full.


def prepare(
    program: Loadable,
    text: str | Sequence[str] | None = None,
    *,
    text_pair: str | Sequence[str] | None = None,
    image: Picture | Sequence[Picture] | None = None,
    audio: File | Sequence[File] | None = None,
    inputs: Mapping[str, object] | None = None,
    truncate: bool = False,
    processor: str | None = None,
) -> dict[str, object]:
    """Turn texts, images or sounds into a program's inputs, as the model's own processor does.

    Args:
        program: Anything that `run` takes.
        text: A text, or several for a batch.
        text_pair: For each text a second one, such as a question's context.
        image: An image file or a PIL image, or several.
        audio: A WAV file, or several.
        inputs: By name, the inputs that the processor doesn't make.
        truncate: Cut a text that is longer than the model takes.
        processor: `hf:ID` or a folder, whose processor is used in place of the archive's.

    Returns:
        The keyword inputs for `run` or `capture`. For an artefact they are NumPy arrays.

    Raises:
        InputError: There is no processor for such an input, a text is too long, or padding would
            change a result.

    Example:
        kwargs = pt2kit.prepare("classifier.pt2", text=["a good film", "bad"])
        output = pt2kit.run("classifier.pt2", (), kwargs)
    """
    loaded = main_program(program)
    raw = _raw(text, text_pair, image, audio, truncate)
    if not raw:
        raise InputError("there is nothing to prepare", "Give a text, an image or a sound.")
    made = raw.tensors(loaded, processor_for(loaded, processor))
    leaves = completed(loaded, made, [(inputs or {}, "inputs", None)])
    args, kwargs = unflatten(loaded.in_tree, iter(leaves))
    return {**dict(zip(loaded.arguments, args, strict=False)), **kwargs}


def answer(
    source: Loadable | Mapping[str, Program],
    text: str | Sequence[str] | None = None,
    *,
    text_pair: str | Sequence[str] | None = None,
    image: Picture | Sequence[Picture] | None = None,
    audio: File | Sequence[File] | None = None,
    inputs: Mapping[str, object] | None = None,
    truncate: bool = False,
    processor: str | None = None,
    top: int = 5,
    any_batch: bool = False,
    device: DeviceLike = None,
) -> RunReport:
    """Run a model on texts, images or sounds, and give its answer in words.

    A model with an encoder and a decoder generates its answer, under its own settings.

    Args:
        source: Anything that `run` takes, or what `load_all` gave.
        text: As for `prepare`.
        text_pair: As for `prepare`. A question's context may have any length.
        image: As for `prepare`.
        audio: As for `prepare`.
        inputs: As for `prepare`. With no input of any kind, the archive's samples are used.
        truncate: As for `prepare`.
        processor: As for `prepare`. Its labels serve where the archive stores none.
        top: How many of the likeliest choices to rank. A classifier's `scores` has them all.
        any_batch: As for `run`.
        device: As for `run`.

    Returns:
        A `RunReport`, with `scores`, `text`, `embedding` and `entities`. Those that don't apply are
        None. For a batch, index it first.

    Raises:
        InputError: As for `prepare`.
        RunError: A node failed.

    Example:
        said = pt2kit.answer("classifier.pt2", text="a good film")
        print(said.scores)
    """
    raw = _raw(text, text_pair, image, audio, truncate)
    if top < 1:
        raise InputError(f"top must be 1 or more, not {top}")
    programs = runnable_programs(source)
    if raw and not inputs and _generates(programs):
        return _generated(programs, raw, processor, device)
    program = main_program(programs)
    description = description_of(program) or Description()
    if processor and not description.task:
        from pt2kit._data.processors.describe import model_description

        description = structs.replace(model_description(processor), text=description.text)
    words = processor_for(program, processor) if raw else StoredProcessor(description)
    passages = _passages(program, words, raw, description)
    phrase = _phrase(raw) if raw or inputs is not None else "the archive's sample inputs"
    if description.task == "span" and raw.texts:
        has_windows = len(passages) > len(raw.texts)
        any_batch = any_batch or (has_windows and not isinstance(program, Artefact))
        questions = [raw.texts[passage.row] for passage in passages]
        contexts = [passage.text for passage in passages]
        raw = structs.replace(raw, texts=questions, text_pairs=contexts, truncate=True)
    made = raw.tensors(program, words) if raw else {}
    if raw or inputs is not None:
        leaves = completed(program, made, [(inputs or {}, "inputs", None)])
    elif isinstance(program, Artefact):
        raise no_samples(program)
    else:
        from pt2kit._runtime.inputs import flat_inputs

        leaves = flat_inputs(program)
    outputs = named_results(program, leaves, any_batch=any_batch, device=device)

    plain = {name: value for name, value in outputs.items() if _is_plain(value)}
    columns = {**made, **dict(zip(program.user_inputs, leaves, strict=True))}
    scores = RunScores(program=program, description=description, words=words, outputs={})
    rows, rankings = answers(_with_arrays(scores, plain, columns, passages), top)
    if raw and description.labels and description.task != "objects" and not (rows or rankings):
        notify(f"no one output has a score for each of the {len(description.labels)} labels")
    return RunReport(
        inputs=phrase,
        outputs=tuple(_summary(*item) for item in outputs.items()),
        values={
            name: own.tolist() for name, own in plain.items() if math.prod(own.shape) <= _SMALL
        },
        answers=tuple(rankings),
        rows=tuple(rows),
        tensors=outputs,
    )


def _raw(text: object, pair: object, image: object, audio: object, truncate: bool) -> RawInputs:
    def several(given: object) -> list[Any]:
        if isinstance(given, Iterable) and not isinstance(given, str | bytes):
            return list(given)
        return [] if given is None else [given]

    def path(given: object, kinds: str) -> str:
        if not isinstance(given, str | os.PathLike):
            raise InputError(f"can't read a {type(given).__name__}", f"Give {kinds}.")
        return str(os.fspath(given))

    images: list[Any] = []
    for each in several(image):
        if hasattr(each, "getbands"):
            images.append(upright_rgb(each, "that was given"))
        else:
            images.append(path(each, "an image's path, or a PIL image"))
    return RawInputs(
        texts=several(text),
        text_pairs=several(pair),
        images=images,
        sounds=[path(each, "the path of a WAV file") for each in several(audio)],
        truncate=truncate,
    )


def _phrase(raw: RawInputs) -> str:
    given = [*raw.texts, *raw.text_pairs, *raw.sounds]
    given += [each if isinstance(each, str) else "an image" for each in raw.images]
    return f"inputs from {listing(given, 4)}" if given else "the given inputs"


def _generates(programs: Mapping[str, Program]) -> bool:
    """Whether its text comes from a decoder, which neither program gives in one call."""
    main = next(iter(programs.values())) if len(programs) == 1 else programs.get(DECODER)
    if main is None or "decoder_input_ids" not in main.user_inputs:
        return False
    if len(programs) > 1:
        return ENCODER in programs
    description = description_of(main) or Description()
    return not description.task and "encoder_states" not in main.user_inputs


def _generated(
    programs: Mapping[str, Program], raw: RawInputs, processor: str | None, device: DeviceLike
) -> RunReport:
    from pt2kit._api.generate import generate

    if raw.images or raw.text_pairs or (raw.texts and raw.sounds):
        raise InputError("this model generates from one text or one sound", "Give only those.")
    prompts: list[dict[str, Any]] = [{"prompt": text} for text in raw.texts]
    prompts += [{"audio": sound} for sound in raw.sounds]
    rows = []
    for own in prompts:
        made = generate(programs, truncate=raw.truncate, processor=processor, device=device, **own)
        rows.append(Answer(text=made.text))
    return RunReport(inputs=_phrase(raw), outputs=(), rows=tuple(rows))


def _passages(
    program: Program, words: Processor | StoredProcessor, raw: RawInputs, description: Description
) -> list[Passage]:
    """The texts in which an answer has its place. A long context becomes several windows."""
    if not raw.texts or description.task not in ("tags", "span"):
        return []
    if description.task == "span" and not raw.text_pairs:
        raise InputError(
            "this model finds the answer to a question in a second text",
            "Give that with --text-pair (text_pair=).",
        )
    longest = min(longest_text(program), words.max_length or longest_text(program))
    passages = []
    for row, text in enumerate(raw.texts):
        pair = raw.text_pairs[row] if raw.text_pairs else None
        if description.task == "tags" or pair is None:
            encoding = words.encoding(text, pair, most=longest if raw.truncate else None)
            passages.append(Passage(row=row, text=text, encoding=encoding))
            continue
        whole, most = words.encoding(text, pair), min(longest, _SPAN_WINDOW)
        windows = context_windows(whole, most) if len(whole) > most else [(0, len(pair))]
        for start, end in windows:
            encoding = words.encoding(text, pair[start:end], most=longest)
            passages.append(Passage(row=row, text=pair[start:end], encoding=encoding, offset=start))
    return passages


def _is_plain(value: object) -> bool:
    if not is_tensor(value):
        return isinstance(value, np.ndarray) and value.dtype.kind != "c"
    import torch

    if type(value) is not torch.Tensor or value.layout != torch.strided:
        return False
    return not (value.is_complex() or value.is_quantized or value.is_meta)


def _summary(name: str, value: object) -> TensorRow:
    if is_tensor(value):
        from pt2kit._runtime.probes.summaries import summarize

        return summarize(name, value)
    if not isinstance(value, np.ndarray):
        return TensorRow(name, value=value)
    values = (np.abs(value) if value.dtype.kind == "c" else value).astype(np.float64)
    numbers = values[~np.isnan(values)]
    row = TensorRow(name, "", value.shape, value.dtype.name, nan_count=value.size - numbers.size)
    if not numbers.size:
        return row
    with np.errstate(invalid="ignore"):
        low, mean, high = map(float, (numbers.min(), numbers.mean(), numbers.max()))
    return structs.replace(row, min=low, mean=mean, max=high)


def _with_arrays(
    scores: RunScores,
    outputs: Mapping[str, TensorOrArray],
    columns: Mapping[str, Any],
    passages: Sequence[Passage],
) -> RunScores:
    """With the run's floats, and its tokens and their padding, as NumPy arrays."""
    if not scores.description.task and EMBEDDING not in outputs:
        return scores
    name = input_for(scores.program, "input_ids")
    ids = to_array(columns[name]) if name else None
    real = real_tokens(scores.program, columns, name) if name else None
    if real is None and MASK in columns:
        real = columns[MASK] != 0
    elif real is None and ids is not None:
        real = np.ones_like(ids, bool)
    floats = {}
    for output, value in outputs.items():
        if "float" in str(value.dtype):
            floats[output] = (
                value.astype("f4") if isinstance(value, np.ndarray) else to_array(value.float())
            )
    return structs.replace(
        scores,
        outputs=floats,
        ids=ids,
        real=None if real is None else to_array(real),
        passages=passages,
    )
