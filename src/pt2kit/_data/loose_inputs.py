"""Fits inputs as people save them to a program: by name or by position, and to its dtypes."""

import re
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from pt2kit._errors import InputError, did_you_mean, listing
from pt2kit._ir.graph.nodes import Ref
from pt2kit._ir.program import Program
from pt2kit._ir.spec import Spec, is_inexact
from pt2kit._runtime.arrays import Array, is_array, is_tensor, numpy_dtype, to_array
from pt2kit._runtime.artefact import Artefact
from pt2kit._runtime.containers import as_call, flatten_argument, flatten_arguments

if TYPE_CHECKING:
    import torch


_NUMBERED = re.compile(r"(?:in\.|arr_)(\d{1,6})")
_LEAF_TYPES = (np.generic, list, int, float, str, type(None))
Note = Callable[[str], None]


class LooseInputs:
    """Collects values from any number of sources, then gives the program's flat inputs."""

    def __init__(self, program: Program, note: Note = lambda _: None) -> None:
        self._program = program
        self._note = note
        self._names = list(program.user_inputs)
        self._given: dict[str, Any] = {}
        self._aliases = {name: name for name in self._names}
        for name, path in zip(self._names, program.input_paths, strict=True):
            value = program.user_inputs[name]
            spellings = [f"input:{name}", ".".join(map(str, path)), getattr(value, "name", name)]
            self._aliases = dict.fromkeys(spellings, name) | self._aliases

    def knows(self, name: str) -> bool:
        return name in self._aliases or name in self._program.arguments

    def add(self, content: object, source: str, name: str | None = None) -> None:
        """Take what one file or function held. Unnamed values fill the first open inputs."""
        if name is not None:
            if isinstance(content, Mapping) and name in self._aliases:
                if name not in content and len(content) != 1:
                    raise InputError(f"{source} has no {name!r}", f"It has {listing(content)}.")
                content = content[name] if name in content else next(iter(content.values()))
            self._put(name, content, source)
        elif isinstance(content, Mapping):
            self._add_named(content, source)
        elif isinstance(content, tuple) and (call := as_call(content, self._program)):
            for own, leaf in zip(self._names, flatten_arguments(self._program, call), strict=True):
                self._put(own, leaf, source)
        else:
            open_names = self._open()
            if not open_names:
                raise InputError(
                    f"{source} is one input too many", f"The inputs are {listing(self._names)}."
                )
            argument, *inner = self._program.input_paths[self._names.index(open_names[0])]
            if inner and not (is_array(content) or isinstance(content, _LEAF_TYPES)):
                self._put_container(argument, content, source)
            else:
                self._put(open_names[0], content, source)

    def leaves(self) -> list[object]:
        if missing := self._open():
            raise InputError(
                f"the input {listing(missing)} is missing",
                f"The program takes {listing(self._names)}. Add --input NAME=FILE.",
            )
        fit = _fitted_array if isinstance(self._program, Artefact) else fitted
        return [
            fit(port.name, self._given[port.name], port.spec, self._note)
            if port.name in self._given
            else port.spec.value
            for port in self._program.inputs
        ]

    def _open(self) -> list[str]:
        inputs = self._program.user_inputs.items()
        return [
            name for name, value in inputs if isinstance(value, Ref) and name not in self._given
        ]

    def _add_named(self, content: Mapping[str, object], source: str) -> None:
        keys = [key for key in content if str(key).startswith("input:")]
        numbered = {key: int(m[1]) for key in content if (m := _NUMBERED.fullmatch(str(key)))}
        if numbered and not any(map(self.knows, content)):
            for key, position in numbered.items():
                self._put(
                    self._names[position] if position < len(self._names) else key,
                    content[key],
                    source,
                )
            return
        for key in keys or content:  # A capture holds other addresses beside its inputs.
            self._put(str(key), content[key], source)

    def _put(self, key: str, value: object, source: str) -> None:
        tree = self._program.arguments.get(key)
        if key not in self._aliases and tree is None:
            raise InputError(
                f"{source} gives {key!r}, but the program has no such input",
                f"{did_you_mean(key, self._names)}It takes {listing(self._names)}.",
            )
        if key not in self._aliases:
            self._put_container(key, value, source)
        elif self._given.setdefault(self._aliases[key], value) is not value:
            raise InputError(f"the input {self._aliases[key]!r} was given twice")

    def _put_container(self, argument: object, value: object, source: str) -> None:
        """Its leaves, checked as in a call. The rows of one array may stand in for a list."""
        inputs = zip(self._names, self._program.input_paths, strict=True)
        paths = {name: path for name, path in inputs if path[0] == argument}
        if is_array(value):
            leaves = [_follow(value, path, source) for path in paths.values()]
        else:
            leaves = flatten_argument(value, self._program.arguments[argument], str(argument))
        for name, leaf in zip(paths, leaves, strict=True):
            self._put(name, leaf, source)


def _follow(value: Any, path: tuple[object, ...], source: str) -> object:
    try:
        for key in path[1:]:
            value = value[key]
    except (LookupError, TypeError):
        raise InputError(f"{source} has no {'.'.join(map(str, path))}") from None
    return value


def fitted(name: str, value: object, spec: Spec, note: Note) -> Any:
    """The value as a tensor of the input's dtype, unless the cast would change its meaning."""
    import torch

    from pt2kit._runtime.tensors import short_name, torch_constant

    if spec.kind != "tensor":
        return value.item() if isinstance(value, torch.Tensor) and value.numel() == 1 else value
    tensor = as_tensor(name, value)
    dtype = torch_constant(spec.dtype)
    if tensor.dtype == dtype:
        return tensor
    if tensor.is_complex() and not dtype.is_complex:
        raise InputError(f"input {name!r} must be {spec.dtype}, but is complex")
    cast = tensor.to(dtype)
    if is_inexact(spec.dtype):
        lost = tensor.cpu().isfinite() & ~cast.cpu().to(torch.complex128).isfinite()
    else:
        lost = cast.cpu().double() != tensor.cpu().double()
    if lost.any():
        raise _unrepresentable(name, spec, tensor.cpu()[lost][0].item())
    if isinstance(value, torch.Tensor | np.ndarray):  # JSON's numbers have no dtype to speak of.
        note(f"cast input {name!r} from {short_name(tensor.dtype)} to {spec.dtype}")
    return cast


def _fitted_array(name: str, value: object, spec: Spec, note: Note) -> object:
    """As `fitted`, for an artefact. A file from another pipeline may not state the dtype."""
    if spec.kind != "tensor":
        return value.item() if is_array(value) and not value.shape else value
    array = _as_array(name, value)
    if spec.dtype in ("", array.dtype.name):
        return array
    if array.dtype.kind == "c" and "complex" not in spec.dtype:
        raise InputError(f"input {name!r} must be {spec.dtype}, but is complex")
    with np.errstate(all="ignore"):
        cast = array.astype(numpy_dtype(spec.dtype))
    lost = np.isfinite(array) & ~np.isfinite(cast) if is_inexact(spec.dtype) else cast != array
    if lost.any():
        raise _unrepresentable(name, spec, array[lost][0].item())
    if is_array(value):
        note(f"cast input {name!r} from {array.dtype.name} to {spec.dtype}")
    return cast


def _unrepresentable(name: str, spec: Spec, number: object) -> InputError:
    return InputError(
        f"input {name!r} must be {spec.dtype}, but holds {number}, which that can't represent",
        "Check that this is the right data for this input.",
    )


def as_tensor(name: str, value: object) -> "torch.Tensor":
    from pt2kit._runtime.tensors import from_numpy

    return value if is_tensor(value) else from_numpy(_as_array(name, value))


def _as_array(name: str, value: object) -> Array:
    try:
        array = to_array(value)
    except ValueError:
        raise InputError(f"input {name!r} has rows of different lengths", "Pad them.") from None
    if array.dtype.kind in "OUS":
        odd = next(
            (v for v in np.asarray(value, dtype=object).flat if not isinstance(v, int | float)),
            value,
        )
        raise InputError(f"input {name!r} must hold numbers, but has {str(odd)[:40]!r}")
    return array
