"""What every report shares."""

from msgspec import Struct


class Report(Struct, frozen=True):
    """Prints as its command does, without colour."""

    def __repr__(self) -> str:
        from pt2kit._render.text import plain_text

        return plain_text(self)
