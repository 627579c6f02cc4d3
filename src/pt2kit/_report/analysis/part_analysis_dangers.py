"""What stock torch would execute on loading an archive.

This reads members directly, so that it sees what our own reader would refuse or never look at.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from pt2kit._archive import limits
from pt2kit._archive.container import Member
from pt2kit._archive.decode_graph import short_target
from pt2kit._archive.pickles import read_pickle
from pt2kit._archive.reader import Archive
from pt2kit._archive.torch_save import HARMLESS_GLOBALS, find_pickle
from pt2kit._archive.trees import STANDARD_FACTORIES
from pt2kit._errors import Error, UnsafeError, UnsupportedError
from pt2kit._ir.sizes import expressions
from pt2kit._ir.graph import policy
from pt2kit._ir.tree import Factory
from pt2kit._report.results.archives import AuditFinding

_LIBRARY = re.compile(r"\.(so|dll|dylib|pyd|cubin|hsaco)(\.\d+)*$", re.IGNORECASE)
_TORCHAO_CLASS = re.compile(r"torchao\.(quantization|dtypes)(\.[a-z_0-9]+)*\.[A-Z]\w*", re.ASCII)
_TORCH_OWN = ("__torch__.torch.classes.", "torch.jit._pickle.")
# Stock load puts these fields' strings into Python source, bare or between quotes.
_BARE_FIELDS = ("name", "as_name", "forward_arg_names")
_QUOTED_FIELDS = ("parameter_name", "buffer_name", "tensor_constant_name", "custom_obj_name")
_BARE = re.compile(r"[\w.]*")
_BREAKS_QUOTES = re.compile(r"""["'\\\n\r]""")
_MESSAGES = {
    "library": ("danger", "Native libraries, which run on load:"),
    "global": ("danger", "Pickled references to code, which are imported and may be called:"),
    "opaque": ("danger", "Pickles that can't be read to their end:"),
    "expression": ("danger", "Expressions that are evaluated, and aren't plain arithmetic:"),
    "operator": ("danger", "Calls that do more than compute tensors:"),
    "name": ("danger", "Names and strings that would break out of generated source:"),
    "import": ("danger", "Modules that the call structure makes it import:"),
    "twin": ("danger", "Members whose names differ only in case, so that one hides the other:"),
    "class": ("need", "Classes that stock torch unpickles:"),
}
Found = Iterator[tuple[str, str]]


def dangers(archive: Archive) -> list[AuditFinding]:
    found: dict[str, dict[str, None]] = {}
    for topic, item in _scan(archive):
        found.setdefault(topic, {})[item] = None
    return [AuditFinding(*_MESSAGES[topic], tuple(items)) for topic, items in found.items()]


def _scan(archive: Archive) -> Found:
    pickled, folded = _pickled_payloads(archive), set()
    for name, member in archive.members.items():
        if name.casefold() in folded:
            yield "twin", name
        folded.add(name := name.casefold())
        if _LIBRARY.search(name):
            yield "library", member.name
        elif name.startswith("models/") or name == "serialized_exported_program.json":
            yield from _in_json(_document(member), "")
        elif name in pickled or _is_pickle(archive, name):
            yield from _in_pickle(member)


def _is_pickle(archive: Archive, name: str) -> bool:
    if name.startswith("data/"):
        is_object = name.startswith(("data/constants/custom_obj_", "data/constants/opaque_obj_"))
        compiled_weight = (
            archive.compiled and not archive.names and name.startswith("data/weights/weight_")
        )
        return is_object or bool(compiled_weight) or name.endswith(".pt")
    return name.startswith("serialized_")


def _document(member: Member) -> Any:
    """Damage is reported from the CRCs and by the reader, so here it means nothing to scan."""
    try:
        limits.enforce("a member's size", member.nbytes, limits.JSON_BYTES)
        return json.loads(bytes(member.view()))
    except (Error, ValueError, RecursionError):
        return None


def _pickled_payloads(archive: Archive) -> set[str]:
    names = set()
    for name, member in archive.members.items():
        match _document(member) if name.casefold().endswith("_config.json") else None:
            case {"config": dict(config)}:
                folder = name.rpartition("/")[0]
                entries = (entry for entry in config.values() if isinstance(entry, dict))
                names |= {f"{folder}/{e.get('path_name')}" for e in entries if e.get("use_pickle")}
    return {name.casefold() for name in names}


def _in_pickle(member: Member) -> Found:
    names: list[str] = []
    try:
        if member.nbytes:
            data, _ = find_pickle(member)
            read_pickle(data, names)
            if len(data) == member.nbytes and data.count(b".\x80"):
                yield "opaque", member.name  # The legacy format: more pickles follow the first.
    except Error:
        yield "opaque", member.name
    for name in names:
        if _TORCHAO_CLASS.fullmatch(name) or name.startswith(_TORCH_OWN[0]):
            yield "class", name
        elif name not in HARMLESS_GLOBALS and not name.startswith(_TORCH_OWN[1] + "build_"):
            yield "global", f"{name} in {member.name}"


def _in_json(document: Any, field: str) -> Found:
    pending = [(field, document)]
    while pending:
        key, item = pending.pop()
        if isinstance(item, str):
            yield from _in_string(key, item)
        elif isinstance(item, list):
            pending += [(key, element) for element in reversed(item)]
        elif isinstance(item, dict) and key != "metadata":
            module, factory = item.get("default_factory_module"), item.get("default_factory_name")
            if module and Factory(str(module), str(factory)) not in STANDARD_FACTORIES:
                yield "import", str(module)
            if "__enum__" in item:
                yield "import", str(item.get("fqn"))
            if key == "value" and _BREAKS_QUOTES.search(str(item.get("as_string") or "")):
                yield "name", str(item["as_string"])
            pending += reversed(item.items())


def _in_string(key: str, text: str) -> Found:
    """What is dangerous in one string of the graph's JSON. Its key says how torch would use it."""
    if key in ("expr_str", "guards_code"):
        try:
            expressions.parse(text)
        except UnsafeError:
            yield "expression", text
        except UnsupportedError:
            return  # It is arithmetic, with a function that we don't know.
    elif key in ("target", "as_operator"):
        if reason := policy.danger(short_target(text)):
            yield "operator", f"{text} {reason}"
    elif key in ("in_spec", "out_spec", "context"):
        try:
            yield from _in_json(json.loads(text), "key" if key == "context" else "")
        except (ValueError, RecursionError):
            return
    elif (key in _BARE_FIELDS and not _BARE.fullmatch(text)) or (
        key in (*_QUOTED_FIELDS, "key") and _BREAKS_QUOTES.search(text)
    ):
        yield "name", text
