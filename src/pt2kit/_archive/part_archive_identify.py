"""Names a file that isn't a .pt2 for what it is."""

from collections.abc import Collection

from pt2kit._errors import ArchiveError

_EXPORT = "Load the model in PyTorch, then torch.export.export and torch.export.save it."
_TORCH_MAGIC = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"


def not_a_zip(label: str, head: bytes) -> ArchiveError:
    """An error that says what the file is instead, judged by its first bytes."""
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if not head:
        sort = "empty", "Download or export it again."
    elif text.startswith(b"version https://git-lfs"):
        sort = "a Git LFS pointer", "Run `git lfs pull` to fetch the file itself."
    elif text.startswith((b"<!doctype", b"<html", b"<head", b"<?xml", b"<body")):
        sort = "an HTML page", "The download fetched a web page. Use the link to the raw file."
    elif head[8:9] == b"{" and head[4:8] == bytes(4):
        sort = "a safetensors file", f"It holds weights but no graph. {_EXPORT}"
    elif _TORCH_MAGIC in head[:32]:
        sort = "a torch.save checkpoint in the legacy format", _EXPORT
    elif head[:1] == b"\x80" and head[1:2] in b"\x02\x03\x04\x05":
        sort = "a Python pickle", _EXPORT
    elif head[4:6] == b"ET":
        sort = "an ExecuTorch program (.pte)", "Use the .pt2 that it was lowered from."
    elif head.startswith(b"GGUF"):
        sort = "a GGUF file", _EXPORT
    elif head.startswith(b"\x1f\x8b"):
        sort = "a gzip file", "Decompress it first."
    elif head[:1] == b"\x08" and head[2:3] in (b"\x12", b"\x1a", b"\x22", b"\x28", b"\x3a", b"B"):
        sort = "an ONNX model", "Open it with ONNX tools, or export the original model to .pt2."
    else:
        sort = "of an unknown format", "A .pt2 is the zip file that torch.export.save writes."
    return _wrong_sort(label, *sort)


def other_zip(label: str, names: Collection[str]) -> ArchiveError:
    bases = {name.rpartition("/")[2] for name in names}
    if "constants.pkl" in bases:
        return _wrong_sort(label, "a TorchScript model", _EXPORT)
    if "data.pkl" in bases:
        return _wrong_sort(label, "a torch.save checkpoint", f"It holds no graph. {_EXPORT}")
    if any(name.endswith(".pt2") for name in names):
        return _wrong_sort(label, "a zip with a .pt2 inside", "Unzip it first.")
    if bases and all(name.endswith(".npy") for name in bases):
        return _wrong_sort(label, "a NumPy .npz file", "Pass it with --input.")
    return _wrong_sort(label, "a zip with no exported program", "Check where it came from.")


def _wrong_sort(label: str, sort: str, hint: str) -> ArchiveError:
    return ArchiveError(f"{label} is {sort}, not a .pt2 archive", hint)
