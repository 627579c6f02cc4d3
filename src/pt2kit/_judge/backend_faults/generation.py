"""Delivered files generate together, and the archive's programs read the text that they wrote."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from msgspec import structs

from pt2kit._data.decoder import ENCODER
from pt2kit._errors import Error
from pt2kit._ir.program import Program
from pt2kit._judge.backends.backend import Backend
from pt2kit._judge.backends.failure import Failure
from pt2kit._judge.backends.reading import TextToRead, scores_along
from pt2kit._judge.judge import Judge
from pt2kit._judge.language_models import LanguageModel
from pt2kit._judge.policy import Criteria
from pt2kit._judge.sides.compiled import CompiledSide
from pt2kit._judge.sides.program import ProgramSide
from pt2kit._judge.sides.protocol import Ending, Side, judging
from pt2kit._judge.trial_sets import text_trial
from pt2kit._judge.verdict import failed
from pt2kit._report.results.comparison import Comparison, Discrepancy
from pt2kit._runtime.inputs import sample_inputs
from pt2kit._runtime.seeded_inputs import seeded_inputs

LENGTH = 24


def generation_verdict(
    programs: Mapping[str, Program], backend: Backend, path: Path, criteria: Criteria
) -> Comparison | None:
    """None unless the first program is a decoder whose cache is among its inputs."""
    main, encoder = next(iter(programs.values())), programs.get(ENCODER)
    reference = ProgramSide(main, backend.device)
    judge = Judge(reference, CompiledSide(reference, backend), criteria)
    model = judge.language_model
    if model is None or not model.has_cache or reference.is_stateful:
        return None
    source = model.context
    if encoder:
        samples = sample_inputs(encoder) or seeded_inputs(encoder)
        source = dict(zip(encoder.user_inputs, samples, strict=True))
    opening = model.opening(torch.Generator().manual_seed(0))
    reading = TextToRead(source=source, ids=model.ids, tokens=opening, length=LENGTH)
    with judging():
        try:
            text, scores = backend.written(path, reading)
        except Error as error:
            reason = error.reason if isinstance(error, Failure) else error.message
            try:
                scores_along(programs, reading, backend.device)
            except Error:
                return None  # The archive doesn't generate either.
            return failed(Comparison(ok=False), Discrepancy(kind="refused", detail=reason))
        reading = structs.replace(reading, tokens=text, length=len(text))
        _, expected = scores_along(programs, reading, backend.device)
        trial = text_trial(judge, model, text)
        judge.language_model = _Read(model, {reference: expected, judge.candidate: scores})
        return judge.on_trial(trial, False, is_aside=True)


class _Read(LanguageModel):
    """A language model whose sides have read the text already."""

    def __init__(self, model: LanguageModel, scores: Mapping[Side, torch.Tensor]) -> None:
        vars(self).update(vars(model))
        self._scores = scores

    def reading(self, side: Side, text: Sequence[int], *, is_lossy: bool) -> Ending:
        return Ending({self.scores: self._scores[side]})
