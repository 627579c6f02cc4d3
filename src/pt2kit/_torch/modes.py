"""The modes that a thread can be in, and what running or exporting a model can leave changed:
torch's switches and random generators.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from types import ModuleType
from typing import Any, TypeGuard

import torch
from torch.distributions import Distribution
from torch.utils._python_dispatch import TorchDispatchMode

_C: Any = torch._C


def is_plain_values(value: object) -> TypeGuard[torch.Tensor]:
    """Whether it is a dense tensor on any real device, whose bytes are its values."""
    if type(value) is not torch.Tensor and type(value) is not torch.nn.Parameter:
        return False
    if value.layout is not torch.strided or value.is_meta:
        return False
    return not (value.is_quantized or value.is_nested or value.is_conj() or value.is_neg())


def is_plain_tensor(value: object) -> TypeGuard[torch.Tensor]:
    """The same, in the CPU's memory."""
    return is_plain_values(value) and value.is_cpu


class Watching(TorchDispatchMode):
    """Shows `watch` each operator that runs, by name, with its arguments and its result."""

    supports_higher_order_operators = True

    def __init__(self, watch: Callable[[str, object, object], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._watch = watch

    def __torch_dispatch__(
        self,
        func: Callable[..., object],
        types: object,
        args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        result = func(*args, **(kwargs or {}))
        self._watch(str(func), (args, kwargs), result)
        return result


@contextmanager
def full_float32() -> Iterator[None]:
    """On a GPU, convolutions round float32 to 10 bits by default, and products may be told to."""
    backends: Any = torch.backends
    owners = (backends.cuda.matmul, backends.mkldnn.matmul, backends.cudnn.conv, backends.cudnn.rnn)
    before = [owner.fp32_precision for owner in owners]
    # Torch has two sets of switches. The older set both, and can't be read if the two disagree.
    products, convolutions = "highest", True
    with suppress(RuntimeError):
        products = torch.get_float32_matmul_precision()
    with suppress(RuntimeError):
        convolutions = backends.cudnn.allow_tf32
    torch.set_float32_matmul_precision("highest")
    _C._set_cudnn_allow_tf32(False)  # The public switch refuses once torch's test tools are loaded.
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(products)
        _C._set_cudnn_allow_tf32(convolutions)
        for owner, setting in zip(owners, before, strict=True):
            owner.fp32_precision = setting


def below_autograd() -> AbstractContextManager[object]:
    """Skips autograd's kernels, for a run in which they would record nothing."""
    guard: AbstractContextManager[Any] = _C._AutoDispatchBelowAutograd()
    return guard


@contextmanager
def quiet_vmap() -> Iterator[None]:
    """Otherwise vmap warns at each call of an operator that it has to loop over."""
    functorch: Any = torch._C._functorch
    functorch._set_vmap_fallback_warning_enabled(False)
    try:
        yield
    finally:
        functorch._set_vmap_fallback_warning_enabled(True)


Switch = tuple[Callable[[], Any], Callable[[Any], Any]]


def _attribute(owner: object, name: str) -> Switch:
    return lambda: getattr(owner, name), lambda value: setattr(owner, name, value)


SWITCHES: tuple[Switch, ...] = (
    _attribute(Distribution, "_validate_args"),
    _attribute(torch.backends.cudnn, "enabled"),
    _attribute(torch.backends.cudnn, "benchmark"),
    _attribute(torch.backends.cudnn, "deterministic"),
    _attribute(torch.backends.mkldnn, "enabled"),
    (torch.is_grad_enabled, torch.set_grad_enabled),
    (torch.get_default_dtype, torch.set_default_dtype),
    (torch.get_num_threads, torch.set_num_threads),
    (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
    (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
    (torch.backends.mha.get_fastpath_enabled, torch.backends.mha.set_fastpath_enabled),
)


def write_count(tensor: torch.Tensor) -> int:
    """How often the tensor was written in place. Writes through `.data` aren't counted."""
    return 0 if tensor.is_inference() else tensor._version


# Torch's global random generators: seeded for a block, and then put back as they were.
#
# `torch.manual_seed` won't do. It also queues a seed for each device that hasn't started yet, which
# no saved state undoes.


_LAZY_KINDS = ("cuda", "xpu")


def _started_devices() -> list[tuple[ModuleType, torch.device]]:
    """Each accelerator that this process has started, with the module that serves it."""
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is None:
        return []
    module = torch.get_device_module(accelerator)
    if not getattr(module, "is_initialized", module.is_available)():
        return []
    return [(module, torch.device(accelerator.type, i)) for i in range(module.device_count())]


def seed_generators(seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    for module, device in _started_devices():
        module.set_rng_state(torch.Generator(device).manual_seed(seed).get_state(), device)


class GeneratorStates:
    """The state of every generator now, and the seeds that wait for a device to start."""

    def __init__(self) -> None:
        self._cpu = torch.get_rng_state()
        self._devices = [(m, device, m.get_rng_state(device)) for m, device in _started_devices()]
        trackers = (vars(getattr(torch, kind)).get("_lazy_seed_tracker") for kind in _LAZY_KINDS)
        self._waiting = [(tracker, dict(vars(tracker))) for tracker in trackers if tracker]

    def have_moved(self) -> bool:
        """Whether anything has been drawn since."""
        pairs = [(module.get_rng_state(device), old) for module, device, old in self._devices]
        return not all(torch.equal(*pair) for pair in (*pairs, (torch.get_rng_state(), self._cpu)))

    def restore(self) -> None:
        torch.set_rng_state(self._cpu)
        for module, device, state in self._devices:
            module.set_rng_state(state, device)
        for tracker, fields in self._waiting:
            vars(tracker).update(fields)


@contextmanager
def seeded_generators(seed: int) -> Iterator[None]:
    states = GeneratorStates()
    try:
        seed_generators(seed)
        yield
    finally:
        states.restore()
