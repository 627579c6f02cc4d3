"""ExecuTorch with its portable kernels."""

from pathlib import Path
from typing import Any

from executorch.exir import ExecutorchBackendConfig, to_edge_transform_and_lower
from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass
from executorch.runtime import Runtime
from torch.export import ExportedProgram

from pt2kit._backends.adapters import Feed, Names, Runnable, fed_by_position


def convert(exported: ExportedProgram, names: Names, path: Path) -> None:
    write(to_edge_transform_and_lower(exported), path)


def write(edge: Any, path: Path) -> None:
    # Without this pass, a buffer that the program writes to starts out as garbage.
    signature = edge.exported_program().graph_signature
    written = set(signature.buffers_to_mutate.values())
    inputs = [name for name, buffer in signature.inputs_to_buffers.items() if buffer in written]
    config = ExecutorchBackendConfig(passes=[InitializedMutableBufferPass(inputs)])
    with path.open("wb") as file:
        edge.to_executorch(config).write_to_file(file)


def load(path: Path) -> Runnable:
    program = Runtime.get().load_program(path.read_bytes())
    names = program.method_names
    method = program.load_method(next(iter(names)) if len(names) == 1 else "forward")
    count = method.metadata.num_inputs()

    def run(feed: Feed, _keeps_alive: object = program) -> Any:
        return list(method.execute(fed_by_position(feed, count, f"{count} input(s)")))

    return run
