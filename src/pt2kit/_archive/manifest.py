"""Our own member, for what the stock format can't say. docs/formats.md describes it."""

from msgspec import Raw, Struct

from pt2kit._archive import limits, wire
from pt2kit._archive.container import Member
from pt2kit._errors import ArchiveError

MEMBER = "pt2kit/manifest.json"
VERSION = 1
# In a program's metadata, this key names its description's member. In an artefact's, it holds it.
DESCRIPTION = "pt2kit_description"


class Home(Struct, frozen=True):
    """Where a weight really lies, when stock torch has to be given a separate copy."""

    member: str
    storage_offset: int


class Notes(Struct, omit_defaults=True):
    """About one program."""

    homes: dict[str, Home] = {}
    copies: dict[str, int] = {}  # members that are shared by content alone: whose copy this is
    ties: dict[str, str] = {}  # among weights without data
    output_names: dict[str, str] = {}
    placeholder_samples: bool = False
    calls: Raw = Raw()  # what `_ir.call_records` decodes, which has a version of its own


class ArchiveManifest(Struct):
    version: int = VERSION
    programs: dict[str, Notes] = {}


class _Versioned(Struct):
    version: int


def read_manifest(member: Member | None) -> ArchiveManifest:
    if member is None:
        return ArchiveManifest()
    data = member.read(limits.JSON_BYTES)
    if (version := wire.decode(data, _Versioned, "pt2kit's manifest").version) > VERSION:
        raise ArchiveError(
            f"a newer pt2kit wrote this archive (manifest {version})", "Upgrade pt2kit."
        )
    return wire.decode(data, ArchiveManifest, "pt2kit's manifest")
