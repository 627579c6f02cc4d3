"""The one way to follow an eager model's module calls, numbered as a program's addresses are."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import nn

from pt2kit._runtime.bridge.frames import CallId
from pt2kit._torch.containers import Args, Kwargs
from pt2kit._torch.tracing import around_module_calls


class CallFollower:
    """Sends each call of the model and of its submodules through `around`, hooks and all.

    Nothing is attached to the model, so a failure or an interrupt leaves nothing on it.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.reached: set[str] = set()
        self.open_calls: list[CallId] = []
        self.in_operator = False  # A module that an operator calls is part of that operator.
        self._counts: Counter[str] = Counter()
        # Export wraps a shared module in a proxy, which has the same __dict__.
        self._modules: dict[int, tuple[str, nn.Module]] = {
            id(vars(module)): (path, module) for path, module in model.named_modules()
        }

    def around(
        self,
        call: CallId,
        module: nn.Module,
        run: Callable[..., object],
        args: Args,
        kwargs: Kwargs,
    ) -> object:
        """Make one call, by `run(*args, **kwargs)`, and return its result."""
        return run(*args, **kwargs)

    @contextmanager
    def following(self) -> Iterator[None]:
        with around_module_calls(self._follow):
            yield

    def path_of(self, module: object) -> str | None:
        """The module's path, if it is part of the model."""
        if not isinstance(module, nn.Module) or id(vars(module)) not in self._modules:
            return None
        return self._modules[id(vars(module))][0]

    def _follow(
        self, original: Callable[..., object], module: torch.nn.Module, args: Args, kwargs: Kwargs
    ) -> object:
        path, own = self._modules.get(id(vars(module)), (None, module))
        if path is not None:
            self.reached.add(path)
        if path is None or self.in_operator or (path and not self.open_calls):
            return original(module, *args, **kwargs)
        call = (path, self._counts[path])
        self._counts[path] += 1
        self.open_calls.append(call)
        try:
            return self.around(call, own, lambda *a, **k: original(module, *a, **k), args, kwargs)
        finally:
            self.open_calls.pop()
