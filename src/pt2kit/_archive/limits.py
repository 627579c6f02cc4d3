"""Caps on what a file may ask of the reader. docs/security.md lists them for users."""

from pt2kit._errors import UnsafeError

JSON_BYTES = 1 << 30
PICKLE_BYTES = 64 << 20
NODES = 2_000_000
NESTING = 32
FREE_INFLATION = 256 << 20
INFLATION_RATIO = 200


def enforce(what: str, amount: int, limit: int) -> None:
    if amount > limit:
        raise UnsafeError(
            f"refused the archive: {what} is {amount:,}, over the limit of {limit:,}",
            "pt2kit reads nothing over this limit, which is far above what real models need.",
        )
