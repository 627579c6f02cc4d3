"""A user's script, which must pass `mypy --strict` and run."""

import sys
from pathlib import Path

import torch

import pt2kit
from pt2kit.errors import NotFoundError
from pt2kit.results import Comparison, NodeInfo, Trace


def hidden_states(path: Path) -> torch.Tensor:
    trace = pt2kit.capture(path, select="layers.*")
    return trace.activations["layers.1"]  # Strict mypy refuses to return an Any.


def two_steps(program: pt2kit.Program, ids: torch.Tensor) -> list[Trace]:
    return pt2kit.capture(program, steps=[ids, ids])


def exported(path: Path) -> torch.export.ExportedProgram:
    return pt2kit.to_exported(path)


def weight_of(node: NodeInfo) -> str:
    return next(value.weight for value in node.inputs if value.weight)


def doubled(program: pt2kit.Program, name: str) -> Comparison:
    weight: torch.Tensor = program.weights[name].tensor()
    return pt2kit.compare(program, pt2kit.with_weights(program, {name: weight * 2}))


def mistakes(program: pt2kit.Program) -> None:
    """Strict mypy reports an ignore that isn't needed, so each of these must be an error."""
    pt2kit.load(3)  # type: ignore[arg-type]
    pt2kit.capture(program).activation  # type: ignore[attr-defined]  # noqa: B018


if __name__ == "__main__":
    program = pt2kit.load(sys.argv[1])
    try:
        pt2kit.nodes(program, "op:conv2d")
    except NotFoundError:
        node = pt2kit.nodes(program, "op:linear")[0]
        result = doubled(program, weight_of(node))
        print(result.culprit == node.call, list(hidden_states(Path(sys.argv[1])).shape))
