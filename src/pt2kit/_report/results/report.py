"""What every report shares."""

from msgspec import Struct


class Report(Struct, frozen=True):
    """Prints as its command does, without colour. One that has `ok` is true only if that is."""

    def __bool__(self) -> bool:
        return bool(getattr(self, "ok", True))

    def __repr__(self) -> str:
        from pt2kit._report.text.render import plain_text

        return plain_text(self)

    def _rendered(self, part: str) -> str:
        from pt2kit._report.text.render import renderer_of

        return str(getattr(renderer_of(self), part)(self))
