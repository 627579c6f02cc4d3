"""pt2 export --cache"""

from pathlib import Path

from pt2kit._cli.shared.checking import Checking
from pt2kit._cli.shared.console import note, show
from pt2kit._errors import InputError
from pt2kit._report.results.edits import Packed


def export_with_cache(source: str, out: str, checking: Checking, as_json: bool) -> None:
    from pt2kit._api.save import save
    from pt2kit._export.caches import pretrained_with_cache
    from pt2kit._export.pretrained import pretrained_model
    from pt2kit._data.processors.hugging_face import is_pretrained

    if not is_pretrained(source):
        raise InputError("--cache needs a Hugging Face model", "Write hf:OWNER/NAME, or a folder.")
    usable = ("processor", "task", "dtype", "rtol", "atol")
    if checking != Checking(**{name: getattr(checking, name) for name in usable}):
        raise InputError(
            "--cache makes its own example",
            "It goes with --processor, --task, --dtype, --rtol and --atol.",
        )
    model = pretrained_model(source, checking.hub, note)
    programs = pretrained_with_cache(model, source, checking.hub, checking.criteria)
    note(f"{type(model).__name__}: with its cache, it gives the scores that it gives with none")
    save(programs, out)
    weights = sum(parameter.nbytes for parameter in model.parameters())
    show(Packed(out, tuple(programs), weights, Path(out).stat().st_size, {}), as_json)
