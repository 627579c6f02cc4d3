"""The modules' outputs in a finished .onnx, by the scopes that torch's exporter records."""

import ast
from collections import Counter
from pathlib import Path
from typing import Any

import onnx
import onnxruntime
from msgspec import Struct

from pt2kit._judge.backends.interface import ScopeOutput
from pt2kit._judge.backends.sessions import Feed, dense_array, fed_by_name

_SCOPES = "pkg.torch.onnx.name_scopes"


class _Scoped(Struct):
    """A node, with the modules around it, outermost first."""

    node: Any
    modules: list[str]


def scope_outputs(path: Path, feed: Feed) -> list[ScopeOutput]:
    """Run the model with every value exposed that leaves a module, and give those in order."""
    model = onnx.load(path, load_external_data=False)
    nodes = [_Scoped(node, _modules(node)) for node in model.graph.node]
    leaving = _leaving(nodes, {port.name for port in model.graph.output})
    if not leaving:
        return []
    del model.graph.output[:]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in leaving)
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry(
        "session.model_external_initializers_file_folder_path", str(path.parent)
    )
    serialised = model.SerializeToString()
    session = onnxruntime.InferenceSession(serialised, options, ["CPUExecutionProvider"])
    names = [port.name for port in session.get_inputs()]
    arrays = map(dense_array, fed_by_name(feed, names))
    values = session.run(list(leaving), dict(zip(names, arrays, strict=True)))
    sources = _nearest_exposed(nodes, set(leaving))
    return [
        ScopeOutput(
            name=name,
            modules=tuple(modules),
            value=value,
            sources=tuple(sources[name]),
            weights=tuple(scoped.node.input),
        )
        for (name, (scoped, modules)), value in zip(leaving.items(), values, strict=True)
    ]


def _modules(node: Any) -> list[str]:
    """The scopes are a list's repr: the root, each module's path, and the name of torch's node."""
    text = next((entry.value for entry in node.metadata_props if entry.key == _SCOPES), "[]")
    try:
        scopes = ast.literal_eval(text)
    except (ValueError, SyntaxError, MemoryError, RecursionError):
        return []
    if not isinstance(scopes, list):
        return []
    return [scope for scope in scopes[:-1] if scope and isinstance(scope, str)]


def _leaving(nodes: list[_Scoped], outputs: set[str]) -> dict[str, tuple[_Scoped, list[str]]]:
    """Each value that is used outside a module that made it, with those modules, deepest first."""
    readers: dict[str, list[_Scoped]] = {}
    for scoped in nodes:
        for name in scoped.node.input:
            readers.setdefault(name, []).append(scoped)
    leaving = {}
    for scoped in nodes:
        for name in filter(None, scoped.node.output):
            users = readers.get(name, [])
            inside = Counter(module for user in users for module in user.modules)
            uses = len(users) + (name in outputs)
            left = [module for module in reversed(scoped.modules) if inside[module] < uses]
            if left:
                leaving[name] = (scoped, left)
    return leaving


def _nearest_exposed(nodes: list[_Scoped], exposed: set[str]) -> dict[str, set[str]]:
    """For each value, the exposed ones that it is computed from with no other in between."""
    sources: dict[str, set[str]] = {}
    for scoped in nodes:
        found: set[str] = set()
        for name in scoped.node.input:
            found |= {name} if name in exposed else sources.get(name, set())
        sources.update(dict.fromkeys(scoped.node.output, found))
    return sources
