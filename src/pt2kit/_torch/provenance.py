"""Who registered each operator: the user, or a library that pt2kit imported for its own ends.

Torch doesn't record that, so we do. At any moment the process runs either the user's code or
ours, and whenever that changes, the operators that have appeared go to the side that was running.
In the user's own process their code runs unless we say otherwise. In the `pt2` command ours does.

This module doesn't import torch: until something has, no operator exists.
"""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager


class _Ledger:
    def __init__(self) -> None:
        self.is_users_turn = True
        self.is_users: dict[str, bool] = {}  # by `namespace::name.overload`

    def settle(self) -> None:
        if torch := sys.modules.get("torch"):
            new = set(torch._C._dispatch_get_all_op_names()) - self.is_users.keys()
            self.is_users.update(dict.fromkeys(new, self.is_users_turn))

    @contextmanager
    def turn(self, *, is_users: bool) -> Iterator[None]:
        before = self.is_users_turn
        if before == is_users:
            yield
            return
        self.settle()
        self.is_users_turn = is_users
        try:
            yield
        finally:
            self.settle()
            self.is_users_turn = before


_LEDGER = _Ledger()


def our_imports() -> AbstractContextManager[None]:
    """Operators that appear in this block were not brought by the user."""
    return _LEDGER.turn(is_users=False)


def users_imports() -> AbstractContextManager[None]:
    """Operators that appear in this block were brought by the user."""
    return _LEDGER.turn(is_users=True)


def user_brought(namespace: str, name: str, overload: str) -> bool:
    """Whether the user's own code, or something that it imported, registered the operator."""
    _LEDGER.settle()
    suffix = "" if overload == "default" else f".{overload}"
    return _LEDGER.is_users.get(f"{namespace}::{name}{suffix}", False)
