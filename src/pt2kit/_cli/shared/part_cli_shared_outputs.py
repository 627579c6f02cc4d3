"""Checks, before any work, that no file which a verb will write is one that it must keep."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from pt2kit._errors import InputError

# By the names of the verbs' parameters.
_OUTPUTS = {
    "out": "-o",
    "html": "--html",
    "script": "--script",
    "timeline": "--timeline",
    "save_weights": "--save-weights",
}
_ARCHIVES = ("file", "files", "like")
_FUNCTIONS = ("grad", "steps", "backend", "backends", "pool")
_INPUTS = (
    *_ARCHIVES,
    *_FUNCTIONS,
    *("old", "new", "reference", "candidate", "source", "inputs", "images", "patches"),
    *("load_weights", "processor", "imports", "test", "dataset", "replacements"),
)
# The verbs whose -o is a new version of the archive that they read.
_EDITING_IN_PLACE = "pack rename extract expose decompose rewrite resize cast quantize".split()
_PRETRAINED_FILE = re.compile(
    r"(.*config|.*token.*|vocab|merges|.*piece.*|(pytorch_)?model)([-.].*)?"
    r"\.(json|txt|model|safetensors|bin)"
)


def check_outputs(verb: str, values: Mapping[str, object]) -> None:
    """`values` has the verb's parameters by name."""
    outputs = {flag: str(values[name]) for name, flag in _OUTPUTS.items() if values.get(name)}
    if not outputs:
        return
    from pt2kit._archive.atomic import check_writable, is_same_file

    flags: dict[str, str] = {}
    for flag, out in outputs.items():
        if not os.path.isdir(Path(out).absolute().parent):
            raise InputError(f"can't write {out!r}: its folder doesn't exist", "Create it first.")
        check_writable(out)
        other = flags.setdefault(os.path.normcase(os.path.realpath(out)), flag)
        if other != flag:
            raise InputError(f"{other} and {flag} both name {out!r}", "Give each its own path.")
        if not os.path.isfile(out):  # A store checks its own folder.
            continue
        may_replace = _ARCHIVES if flag == "-o" and verb in _EDITING_IN_PLACE else ()
        for name in _INPUTS:
            is_read = any(is_same_file(out, path) for path in _paths(name, values.get(name)))
            if is_read and name not in may_replace and not _renews_capture(verb, flag, out):
                raise InputError(f"the output {out!r} is also the input", "Choose another path.")


def _paths(name: str, value: object) -> Iterator[str]:
    """Every file that an option's value may name."""
    texts = value if isinstance(value, tuple) else (value,)
    for text in (text for text in texts if isinstance(text, str)):
        if name in _FUNCTIONS and ":" not in text:
            continue
        words = [word.strip("'\"") for word in text.split()] if name == "test" else [text]
        for word in words:
            for place in {word, word.partition("=")[2], word.rpartition("=")[2]}:  # NAME=FILE
                module = place.rpartition(":")[0] or place  # script.py:func
                yield from (place, module, module.replace(".", os.sep) + ".py")
        if name in ("source", "processor") and os.path.isdir(text):
            files = filter(_PRETRAINED_FILE.fullmatch, os.listdir(text))
            yield from (os.path.join(text, file) for file in files)


def _renews_capture(verb: str, flag: str, out: str) -> bool:
    if (verb, flag) != ("capture", "-o"):
        return False
    from pt2kit._data.capture_file import is_own_capture

    return is_own_capture(out)
