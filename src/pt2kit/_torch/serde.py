"""Torch's own serialiser, for programs that are in memory."""

import importlib
import json
import typing
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from torch.utils._pytree import TreeSpec

from pt2kit._notices import quiet_logs


@contextmanager
def remembered_type_hints() -> Iterator[None]:
    """Torch's decoder resolves a class's annotations again for every object that it reads, which is
    a large part of `torch.export.load`.
    """
    decoder: Any = importlib.import_module("torch._export.serde.serialize")
    hints: dict[type, dict[str, Any]] = {}

    def hints_of(kind: type, **namespaces: Any) -> dict[str, object]:
        if kind not in hints:
            hints[kind] = typing.get_type_hints(kind, **namespaces)
        return hints[kind]

    usual = decoder.typing
    decoder.typing = SimpleNamespace(**vars(typing) | {"get_type_hints": hints_of})
    try:
        yield
    finally:
        decoder.typing = usual


def import_serialiser() -> None:
    """Pay now for the imports of `from_json`, which take seconds."""
    importlib.import_module("torch._export.serde.serialize")
    importlib.import_module("torch._dynamo")


def graph_json(
    exported: torch.export.ExportedProgram, encode_tree: Callable[[TreeSpec], str]
) -> tuple[bytes, dict[str, object]]:
    """The program's JSON without touching a weight, and the custom objects that it names."""
    from torch._export.serde import schema, serialize

    serializer: Any = serialize.GraphModuleSerializer(
        exported.graph_signature, exported.module_call_graph
    )
    serializer.serialize_treespec = encode_tree  # Torch's refuses containers that have no name.
    with quiet_logs():
        document = schema.ExportedProgram(
            graph_module=serializer.serialize(exported.graph_module),
            opset_version={"aten": torch._C._get_max_operator_version()},
            range_constraints=serialize.serialize_range_constraints(exported.range_constraints),
            schema_version=schema.SchemaVersion(*schema.SCHEMA_VERSION),
            verifiers=[verifier.dialect for verifier in exported.verifiers],
            torch_version=str(torch.__version__),
            guards_code=exported._guards_code,
        )
    return serialize._to_json_bytes(document), serializer.custom_objs


def from_json(
    data: bytes, state: dict[str, Any], constants: dict[str, Any], examples: Any
) -> torch.export.ExportedProgram:
    """An ExportedProgram. Given live objects in place of bytes, torch unpickles nothing."""
    from torch._export.serde import schema, serialize

    with quiet_logs(), remembered_type_hints():
        document = serialize._dict_to_dataclass(schema.ExportedProgram, json.loads(data))
        return serialize.ExportedProgramDeserializer().deserialize(
            document, state, constants, examples
        )
