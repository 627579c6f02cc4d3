"""What an archive would execute, leaks, needs and wastes, and whether it is damaged."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import PureWindowsPath

from pt2kit._archive import limits, manifest
from pt2kit._archive.container import Member
from pt2kit._archive.decode_graph import short_target
from pt2kit._archive.description import read_description
from pt2kit._archive.pickles import read_pickle
from pt2kit._archive.reader import Archive
from pt2kit._archive.source import Readable
from pt2kit._archive.torch_save import HARMLESS_GLOBALS, find_pickle
from pt2kit._archive.trees import STANDARD_FACTORIES
from pt2kit._errors import Error, InputError, UnsafeError, UnsupportedError
from pt2kit._ir.graph import control, policy
from pt2kit._ir.graph.aliasing import operator_targets
from pt2kit._ir.graph.nodes import ABSOLUTE_PATH, Device, frames, without_dialect
from pt2kit._ir.graph.state import unused_weights
from pt2kit._ir.program import Program
from pt2kit._ir.sizes import expressions
from pt2kit._ir.sizes.constraints import Constraints
from pt2kit._ir.tree import BUILT_IN, Factory
from pt2kit._ir.weights import Weight, bytes_in_use
from pt2kit._notices import notices_to
from pt2kit._report.results.archives import KINDS, Audit, AuditFinding

_BLOB = re.compile(r"data/(weights|constants)/(?!.*(\.json|\.pt)$)")
_UNVOUCHED = "Custom operators that pt2kit can't vouch for. They do whatever their library does:"
_TEMPLATE = (
    "A chat template, which is a program that no audit can judge. Only --chat runs it, in a "
    "sandbox with limits of time, memory and length:"
)


def audit(source: Readable) -> Audit:
    """Examine an archive without executing any of it, and without torch.

    Args:
        source: A path, bytes or a binary file.

    Returns:
        An `Audit`. Its `ok` is False if stock torch would run code from the file, if a stored
        setting is over its limit, or if the file is damaged.

    Raises:
        ArchiveError: The file is missing, or is no archive at all.

    Example:
        assert pt2kit.audit("model.pt2").ok
    """
    archive = Archive(source)
    findings = dangers(archive)
    if broken := [member.name for member in archive.all_members if not _is_intact(member)]:
        findings.append(AuditFinding("damage", "Members that fail their CRC check:", tuple(broken)))
    programs, samples = [], []
    for name in archive.names or ([] if archive.compiled else [None]):  # type: ignore[list-item]
        try:
            program = archive.program(name)
            programs.append(program)
            Constraints.of(program)
            for graph in program.graph.walk():
                dict(graph.specs)
            findings += [*_leaks(program), *_needs(program)]
            samples += _samples(program, findings)
            findings += _description(program)
        except UnsupportedError as error:
            findings.append(AuditFinding("need", f"Not fully examined: {error.message}"))
        except Error as error:
            findings.append(AuditFinding("damage", f"Can't be read: {error.message}"))
    if samples:
        items = tuple(str(weight.spec) for weight in samples)
        findings.append(AuditFinding("leak", "Sample inputs, with their values:", items))
    unvouched = _unvouched(programs)
    findings += _found("need", _UNVOUCHED, unvouched)
    loads_in = _releases(programs, archive)
    findings.append(AuditFinding("need", f"Stock torch that can load it: {loads_in}."))
    waste = list(_waste(archive, programs, samples)) if len(programs) == len(archive.names) else []
    findings += [
        AuditFinding("waste", f"{amount:,} bytes {why}.") for amount, why in waste if amount
    ]
    ordered = sorted(dict.fromkeys(findings), key=lambda finding: KINDS.index(finding.kind))
    ok = not any(finding.kind in ("danger", "damage") for finding in ordered)
    return Audit(
        path=archive.source.path,
        ok=ok,
        findings=tuple(ordered),
        loads_in=loads_in,
        wasted_bytes=sum(amount for amount, _ in waste),
        unvouched=unvouched,
    )


def _is_intact(member: Member) -> bool:
    try:
        return member.is_intact()
    except Error:
        return False


def _samples(program: Program, findings: list[AuditFinding]) -> list[Weight]:
    try:
        with notices_to(lambda message: findings.append(AuditFinding("need", message))):
            return [leaf for leaf in program.read_samples() or () if isinstance(leaf, Weight)]
    except Error:
        if not any(finding.kind == "danger" for finding in findings):
            raise
        return []


def _description(program: Program) -> list[AuditFinding]:
    try:
        description = read_description(program)
    except UnsafeError as error:
        return [
            AuditFinding("danger", "A stored setting that asks for too much:", (error.message,))
        ]
    except InputError as error:
        return [AuditFinding("need", f"Not fully examined: {error.message}")]
    template = description.text.chat_template if description and description.text else ""
    return _found("need", _TEMPLATE, [f"{len(template):,} characters"] if template else [])


def _found(kind: str, message: str, items: Iterable[str]) -> list[AuditFinding]:
    distinct = tuple(dict.fromkeys(items))
    return [AuditFinding(kind, message, distinct)] if distinct else []


def _leaks(program: Program) -> list[AuditFinding]:
    metadata = [step.node.metadata for step in program.flow.steps]
    traces = dict.fromkeys(fields.get("stack_trace", "") for fields in metadata)
    lines = list(dict.fromkeys(frame for trace in traces for frame in frames(trace)))
    texts = dict.fromkeys(
        text
        for fields in (*metadata, program.origin.metadata)
        for key, text in fields.items()
        if key != "stack_trace"
    )
    paths = [frame.file for frame in lines if PureWindowsPath(frame.file).root]
    paths += [path for text in texts for path in ABSOLUTE_PATH.findall(text)]
    return [
        *_found("leak", "Absolute paths:", paths),
        *_found("leak", "Source lines:", (str(frame) for frame in lines if frame.code)),
    ]


def _targets(program: Program) -> list[str]:
    """Every operator, also in the subgraphs of one that we can't run."""
    nodes = (node for graph in program.graph.walk() for node in graph.nodes)
    return list(dict.fromkeys(target for node in nodes for target in operator_targets(node)))


def _unvouched(programs: list[Program]) -> tuple[str, ...]:
    """The operators that are neither known to be harmless nor reported as dangerous."""
    targets = dict.fromkeys(target for program in programs for target in _targets(program))
    unknown = (t for t in targets if not policy.is_vouched_for(t) and not policy.danger(t))
    return tuple(map(without_dialect, unknown))


def _needs(program: Program) -> list[AuditFinding]:
    nodes = [step.node for step in program.flow.steps]
    targets = _targets(program)
    custom = [
        without_dialect(t) for t in targets if policy.is_custom(t) and policy.is_vouched_for(t)
    ]
    trees = (*program.in_tree.walk(), *program.out_tree.walk())
    types = [tree.type for tree in trees if tree.type and tree.type not in BUILT_IN]
    devices = [weight.spec.device for weight in program.weights.values()]
    devices += [port.spec.device for port in program.inputs]
    devices += [value.name for node in nodes for value in node.operands if type(value) is Device]
    weights = program.weights.items()
    return [
        *_found("need", "Custom operators that only compute tensors:", custom),
        *_found("need", "Types that stock torch must have registered (pt2kit doesn't):", types),
        *_found("need", "Devices (--device changes them):", (d for d in devices if d != "cpu")),
        *_found("need", "Weights that have no data:", (n for n, w in weights if not w.has_data)),
    ]


def _releases(programs: list[Program], archive: Archive) -> str:
    if not programs:
        return "none as a graph; it is compiled" if archive.compiled else "none"
    if any(without_dialect(target) != target for target in _targets(programs[0])):
        return "none; it is in one of ExecuTorch's dialects"
    origin = programs[0].origin
    if origin.schema < (8, 0):
        return f"only {origin.torch_version or 'the release that wrote it'}"
    blocks = (control.GRAD_BLOCK, control.AUTOCAST_BLOCK)
    nodes = (step.node for step in programs[0].flow.steps)
    if origin.schema < (8, 7) and any(node.target in blocks for node in nodes):
        return "2.6 and 2.7"
    first = {"rooted-raw": "2.9", "rooted-pickle": "2.8"}.get(origin.layout)
    return f"{first or ('2.6' if origin.schema < (8, 7) else '2.7')} and later"


def _waste(
    archive: Archive, programs: list[Program], samples: list[Weight]
) -> Iterator[tuple[int, str]]:
    """Bytes that packing would save, each amount with its reason.

    Repeats across programs are known by size and recorded CRC, so no weight is read.
    """

    def spare(weights: list[Weight]) -> int:
        storages = {leaf.storage for weight in weights for leaf in weight.leaves()}
        held = [weight for weight in weights if weight.has_data]
        return max(0, sum(storage.nbytes for storage in storages) - bytes_in_use(held))

    weights = [weight for program in programs for weight in program.weights.values()]
    yield spare(weights), "of weights' storages that no tensor reads"
    unused = [program.weights[name] for program in programs for name in unused_weights(program)]
    yield (
        bytes_in_use(weight for weight in unused if weight.has_data),
        "of weights that no node reads (`pt2 pack --drop-unused` drops them)",
    )
    yield spare(samples), "of sample inputs' storages that no tensor reads"
    used = {getattr(w.pickled.storage if w.pickled else w.storage, "name", "") for w in weights}
    blobs = [member for name, member in archive.members.items() if _BLOB.match(name)]
    if programs and not archive.compiled and manifest.MEMBER not in archive.members:
        yield (
            sum(blob.nbytes for blob in blobs if blob.name not in used),
            "in members that nothing names",
        )
    contents: Counter[tuple[int, int]] = Counter()
    seen: set[str] = set()
    for program in programs:
        own = {w.storage for w in program.weights.values() if isinstance(w.storage, Member)}
        contents.update({(s.nbytes, s.recorded_crc) for s in own if s.name not in seen})
        seen |= {storage.name for storage in own}
    repeated = sum(size * (times - 1) for (size, crc), times in contents.items() if crc)
    yield repeated, "of weights that several programs each store (`pt2 pack` stores them once)"


# What stock torch would execute on loading an archive.
#
# This reads members directly, so that it sees what our own reader would refuse or never look at.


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


def _document(member: Member) -> object:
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


def _in_json(document: object, field: str) -> Found:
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
