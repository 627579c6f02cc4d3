"""A program as the Python source of an `nn.Module`.

Nothing from the file is copied into it. Names are our own, operators are checked against the
registered ones, and every literal is printed afresh from its value.
"""

import base64
import math
import textwrap
import zlib
from collections.abc import Callable, Iterator
from itertools import count

import torch

from pt2kit._edit.rebuild import free_name, is_valid_name
from pt2kit._errors import unsupported
from pt2kit._ir.graph import control, policy
from pt2kit._ir.graph.flow import Scope, Step
from pt2kit._ir.graph.nodes import Device, Operand, Ref, Subgraph, TorchEnum, refs
from pt2kit._ir.program import Program
from pt2kit._ir.weights import Role
from pt2kit._runtime.executor.operators import bind, kernels
from pt2kit._runtime.tensors import torch_constant
from pt2kit._runtime.weights import Weights

TensorSource = Callable[[torch.Tensor], str]
UNPACK = """
def unpack(dtype, shape, text):
    data = bytearray(zlib.decompress(base64.b85decode(text)))
    return torch.frombuffer(data, dtype=dtype).reshape(shape)
"""
_MOST_LISTED = 16
_INDENT = "    "


def made_up(tensor: torch.Tensor) -> str:
    """An expression for a tensor of the same shape and spread. A small one keeps its values."""
    if tensor.numel() <= _MOST_LISTED or tensor.is_complex():
        return exact(tensor)
    shape, dtype = list(tensor.shape), tensor.dtype
    if not tensor.is_floating_point():
        return f"torch.randint({int(tensor.min())}, {int(tensor.max()) + 1}, {shape}).to({dtype})"
    values = tensor.double()
    if not values.isfinite().all():
        return exact(tensor)
    if (low := float(values.min())) >= 0:
        text = f"torch.rand({shape}) * {float(values.max()) - low:.3g} + {low:.3g}"
    else:
        text = f"torch.randn({shape}) * {float(values.std()):.3g}"
    return text if dtype is torch.float32 else f"({text}).to({dtype})"


def exact(tensor: torch.Tensor) -> str:
    """An expression for this very tensor. A large one needs `UNPACK`."""
    shape = list(tensor.shape)
    if tensor.numel() == 0:
        return f"torch.zeros({shape}, dtype={tensor.dtype})"
    if tensor.numel() <= _MOST_LISTED and not tensor.is_complex():
        return f"torch.tensor({literal(tensor.tolist())}, dtype={tensor.dtype})"
    data = tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()
    return f"unpack({tensor.dtype}, {shape}, {base64.b85encode(zlib.compress(data)).decode()!r})"


def literal(value: object) -> str:
    if isinstance(value, float) and not math.isfinite(value):
        return f"float({str(value)!r})"
    if isinstance(value, complex):
        return f"complex({literal(value.real)}, {literal(value.imag)})"
    if value is None or type(value) in (bool, int, float, str):
        return ascii(value)
    if isinstance(value, tuple | list):
        return f"[{', '.join(map(literal, value))}]"
    if isinstance(value, TorchEnum):
        return str(torch_constant(value.name))
    if isinstance(value, Device):
        return f"torch.device({value.name!a})"
    raise unsupported(f"a script with an argument of type {type(value).__name__}", "")


def module_source(program: Program, tensor_source: TensorSource) -> str:
    """The class `Model`, which takes the program's flat inputs and returns a list."""
    return _Writer(program, tensor_source).source()


class _Writer:
    def __init__(self, program: Program, tensor_source: TensorSource) -> None:
        self._program = program
        self._kernels = kernels(program)
        self._tensor_source = tensor_source
        self._names: dict[str, str] = {}
        self._taken = {"math", "operator", "float", "complex", "round"}
        self._bodies = count()

    def source(self) -> str:
        program, root = self._program, self._program.flow.root
        given = [self._define(root, value, "x") for value in program.user_inputs.values()]
        setup = ["super().__init__()", *self._weights()]
        returned = tuple(program.results_among(program.graph.outputs))
        body = [*self._statements(root), f"return {self._operand(root, returned)}"]
        methods = [
            "def __init__(self):",
            *_indented(setup),
            "",
            f"def forward({', '.join(['self', *given])}):",
            *_indented(body),
        ]
        return "\n".join(["class Model(torch.nn.Module):", *_indented(methods)])

    def _weights(self) -> Iterator[str]:
        program = self._program
        weights = Weights.of(program, torch.device("cpu"))
        for number, (value, name) in enumerate(program.weight_inputs.items()):
            tensor = weights.mapped(name)
            if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
                raise unsupported(f"a script for the weight {name!r}, which is no plain tensor", "")
            self._names[value] = f"self.w{number}"
            text = self._tensor_source(tensor.detach())
            if program.weights[name].role is Role.PARAMETER:
                yield f"self.w{number} = torch.nn.Parameter({text}, requires_grad=False)"
            else:
                yield f'self.register_buffer("w{number}", {text})'

    def _statements(self, scope: Scope) -> Iterator[str]:
        for step in scope.steps:
            if step.control is None:
                yield self._assignment(step, self._call(step))
            elif step.node.target == control.AUTOCAST_BLOCK:
                yield f"with torch.autocast({', '.join(map(literal, step.control.settings))}):"
                yield from _indented([*self._statements(step.bodies[0])] or ["pass"])
            elif step.control.kind == "block":
                yield from self._statements(step.bodies[0])
            else:
                yield from self._control(step)

    def _control(self, step: Step) -> Iterator[str]:
        """A branch or loop, with a local function for each subgraph."""
        functions = iter(step.bodies)
        arguments = []
        for operand in step.node.operands:
            if not isinstance(operand, Subgraph):
                text = self._operand(step.scope, operand)
                arguments.append(f"tuple({text})" if isinstance(operand, tuple) else text)
                continue
            body, name = next(functions), f"body_{next(self._bodies)}"
            outer = dict(self._names)
            parameters = [self._define(body, ref, "x") for ref in body.graph.inputs]
            yield f"def {name}({', '.join(parameters)}):"
            statements = list(self._statements(body))
            results = self._operand(body, body.graph.outputs)
            is_test = body.prefix.endswith("/cond/")
            ending = f"return {results}[0]" if is_test else f"return tuple({results})"
            yield from _indented([*statements, ending])
            self._names = outer
            arguments.append(name)
        call = f"torch.ops.{step.node.target}({', '.join(arguments)})"
        names = [self._define(step.scope, ref, "y") for ref in control.flat_results(step.node)]
        yield f"[{', '.join(names)}] = {call}"

    def _call(self, step: Step) -> str:
        target = step.node.target
        if target in policy.SCALAR_FUNCTIONS:
            function = target.removeprefix("_").removeprefix("builtins.")
        elif (name := policy.split_operator(target)) and all(map(str.isidentifier, name)):
            function = f"torch.ops.{'.'.join(name)}"
        else:
            raise unsupported(f"a script that calls {target!r}", "")
        kernel = self._kernels[target]
        args, kwargs = bind(step.node, kernel)
        texts = [self._operand(step.scope, operand) for operand in args]
        for keyword, operand in kwargs.items():
            text = self._operand(step.scope, operand)
            texts.append(
                f"{keyword}={text}" if is_valid_name(keyword) else f"**{{{keyword!a}: {text}}}"
            )
        return f"{function}({', '.join(texts)})"

    def _assignment(self, step: Step, call: str) -> str:
        def pattern(result: Operand) -> str:
            if isinstance(result, tuple):
                return f"[{', '.join(map(pattern, result))}]"
            return self._define(step.scope, result, step.node.op)

        if not refs(step.node.results):
            return call
        return f"{', '.join(map(pattern, step.node.results))} = {call}"

    def _define(self, scope: Scope, operand: Operand, stem: str) -> str:
        name = free_name(stem if is_valid_name(stem) else "y", self._taken)
        self._taken.add(name)
        if isinstance(operand, Ref):
            self._names[scope.names[operand.name]] = name
        return name

    def _operand(self, scope: Scope, operand: Operand) -> str:
        if isinstance(operand, Ref):
            return self._names[scope.names[operand.name]]
        if isinstance(operand, tuple):
            return f"[{', '.join(self._operand(scope, item) for item in operand)}]"
        return literal(operand)


def _indented(lines: list[str]) -> list[str]:
    return [textwrap.indent(line, _INDENT) for line in lines]
