"""A value from inside a finished artefact, with the modules that the exporter says it left."""

from typing import Any

from msgspec import Struct


class ScopeOutput(Struct, frozen=True, kw_only=True):
    """`modules` are the paths of those that it leaves, deepest first.

    `sources` names the other such values that it is computed from, and `weights` all that its own
    node reads, among which are the weights under their names in the model.
    """

    name: str
    modules: tuple[str, ...]
    value: Any
    sources: tuple[str, ...]
    weights: tuple[str, ...]
