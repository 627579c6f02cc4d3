"""What `pt2 check` and `pt2 export` share: a model from its source, and the check itself."""

from __future__ import annotations

import inspect
import re
from typing import TYPE_CHECKING

import click
from msgspec import Struct

from pt2kit._cli.shared import inputs as feeding
from pt2kit._cli.shared import options
from pt2kit._cli.shared.console import note, progress
from pt2kit._data import user_code
from pt2kit._data.processors.tasks import AUTO_CLASSES, DTYPES
from pt2kit._errors import InputError

if TYPE_CHECKING:
    import torch

    from pt2kit._data.model_factory import ModelAndInputs
    from pt2kit._export.pretrained import HubOptions
    from pt2kit._judge.policy import Criteria
    from pt2kit._report.results.check import CheckReport
    from pt2kit._runtime.bridge.frames import Place


def _ranges(_: click.Context, __: object, texts: tuple[str, ...]) -> dict[str, tuple[int, int]]:
    ranges = {}
    for text in texts:
        match = re.fullmatch(r"(\w+:[0-9]+)=([0-9]+)\.\.([0-9]+)", text)
        if not match or int(match[2]) >= int(match[3]):
            raise click.BadParameter("write INPUT:AXIS=LOW..HIGH, as in input_ids:1=2..128")
        ranges[match[1]] = int(match[2]), int(match[3])
    return ranges


OPTIONS = (
    click.option(
        "--task",
        type=click.Choice(list(AUTO_CLASSES)),
        metavar="TASK",
        help=f"Load hf:ID for this task: {', '.join(AUTO_CLASSES)}.",
    ),
    click.option(
        "--dtype",
        type=click.Choice(DTYPES),
        default="float32",
        help="Load hf:ID in this dtype.",
    ),
    click.option(
        "--dim",
        "ranges",
        multiple=True,
        metavar="INPUT:AXIS=LOW..HIGH",
        callback=_ranges,
        help="The range of a size of hf:ID. Repeatable.",
    ),
)


class Checking(Struct):
    strict: bool = False
    decompose: bool = False
    texts: tuple[str, ...] = ()
    images: tuple[str, ...] = ()
    processor: str | None = None
    imports: tuple[str, ...] = ()
    task: str | None = None
    dtype: str = "float32"
    ranges: dict[str, tuple[int, int]] = {}
    rtol: float | None = None
    atol: float | None = None

    @property
    def criteria(self) -> Criteria:
        from pt2kit._judge.policy import Criteria

        return Criteria(rtol=self.rtol, atol=self.atol)

    @property
    def hub(self) -> HubOptions:
        from pt2kit._export.pretrained import HubOptions

        return HubOptions(
            task=self.task, dtype=self.dtype, dims=self.ranges, processor=self.processor
        )

    def check(self, source: str) -> CheckReport:
        origin, given = self._model(source)
        from pt2kit._export.check.check import examine

        with progress("checking") as update:
            report, _ = examine(
                origin,
                given.model,
                given.args,
                given.kwargs,
                dynamic_shapes=given.dynamic_shapes,
                more_inputs=given.more_inputs,
                strict=self.strict,
                decompose=self.decompose,
                criteria=self.criteria,
                progress=update,
            )
        _refuse_odd_paths(report)
        return report

    def export(self, source: str, *, fix: bool | str) -> CheckReport:
        origin, given = self._model(source)
        from pt2kit._data.processors.hugging_face import is_pretrained
        from pt2kit._export.repair.repair import export_report

        with progress("exporting") as update:
            report = export_report(
                origin,
                given,
                fix=fix,
                plain_outputs=is_pretrained(source),
                strict=self.strict,
                decompose=self.decompose,
                criteria=self.criteria,
                progress=update,
            )
        _refuse_odd_paths(report)
        return report

    def _model(self, source: str) -> tuple[Place, ModelAndInputs]:
        """A model and inputs from `script.py:func`, `hf:ID` or a folder, and where it was made."""
        from pt2kit._data.processors.hugging_face import is_pretrained

        if not is_pretrained(source) and not user_code.is_reference(source):
            is_archive = source.endswith(".pt2")
            raise InputError(
                f"{source!r} is {'exported already' if is_archive else 'not a model source'}",
                "Write script.py:func, hf:OWNER/NAME, or the path of a model's folder.",
            )
        from pt2kit._data.model_factory import model_and_inputs
        from pt2kit._runtime.bridge.frames import ROOT, Place, definition

        options.Opening(imports=self.imports).import_modules()
        origin = Place(ROOT, "", 0)
        if is_pretrained(source):
            from pt2kit._export.pretrained import pretrained_model

            model = pretrained_model(source, self.hub, note)
            given = self._processed(model, self.processor or source)
        else:
            self.hub.refuse_for_a_module()
            function = user_code.function(source)
            is_processed = bool(self.texts or self.images)
            given = model_and_inputs(function(), source, needs_inputs=not is_processed)
            origin = (
                definition(inspect.getclosurevars(function).nonlocals.get("found"), ROOT) or origin
            )
            if is_processed:
                given = self._processed(given.model, feeding.named_processor(self.processor))
        return origin, given

    def _processed(self, model: torch.nn.Module, processor: str) -> ModelAndInputs:
        from pt2kit._export.pretrained import with_example

        given = with_example(model, processor, self.ranges, self.texts, self.images)
        inputs = given.kwargs or {}
        shapes = ", ".join(f"{name} {list(tensor.shape)}" for name, tensor in inputs.items())
        note(f"{type(model).__name__}, with the example {shapes}")
        return given


def _refuse_odd_paths(report: CheckReport) -> None:
    """Torch fails on every line of such a file, which is no fault of the model's."""
    from pt2kit._archive.source import is_utf8

    for finding in report.findings if report.exported is None else ():
        if not is_utf8(finding.file):
            raise InputError(
                f"torch can't trace the code in {finding.file!r}, since that path isn't UTF-8",
                "Rename the file, or its folder.",
            )


checking = options.grouped(
    "checking",
    Checking,
    click.option("--strict", is_flag=True, help="Judge strict export, which uses dynamo."),
    click.option("--decompose", is_flag=True, help="Also judge lowering to core ATen."),
    click.option(
        "--rtol", type=float, help="The relative tolerance. By default it follows the dtype."
    ),
    click.option("--atol", type=float, help="The absolute one. By default it follows the values."),
    *feeding.PROCESSOR_OPTIONS,
    *OPTIONS,
    options.import_option,
)
