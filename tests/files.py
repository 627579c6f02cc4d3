"""Making, altering and opening archives in tests."""

import copy
import io
import json
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch

import pt2kit

DATA = Path(__file__).parent / "samples"
ARCHIVES = DATA / "archives"
REFUSED = ("torch-2.1/cnn.pt2", "torch-2.5/cond.pt2")
READABLE = sorted(
    name
    for path in ARCHIVES.glob("*/*.pt2")
    if (name := path.relative_to(ARCHIVES).as_posix()) not in REFUSED
)


def saved(exported):
    """The bytes that stock torch writes."""
    buffer = io.BytesIO()
    torch.export.save(exported, buffer)
    return buffer.getvalue()


def program_of(model, args, kwargs=None, *, decompose=False, **options):
    """The model, exported and saved by stock torch, then loaded by us."""
    exported = torch.export.export(model, args, kwargs, **options)
    return pt2kit.load(saved(exported.run_decompositions() if decompose else exported))


def recorded(name):
    """A reference archive's flat inputs, and the eager model's flat outputs."""
    from safetensors.torch import load_file

    tensors = load_file((ARCHIVES / name).with_suffix(".io.safetensors"))
    return [tuple(tensors[k] for k in sorted(tensors) if k.startswith(s)) for s in ("in", "out")]


def members(source):
    with zipfile.ZipFile(io.BytesIO(source) if isinstance(source, bytes) else source) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def zipped(contents, compression=zipfile.ZIP_STORED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", compression) as archive:
        for name, data in contents.items():
            archive.writestr(name, data)
    return buffer.getvalue()


def altered(source, suffix, change):
    """The archive with one member replaced by bytes, or its JSON changed in place by a function."""
    contents = members(source)
    (name,) = [name for name in contents if name.endswith(suffix)]
    if callable(change):
        document = json.loads(contents[name])
        change(document)
        change = json.dumps(document).encode()
    return zipped(contents | {name: change})


def with_graph(source, change):
    return altered(source, "models/model.json", lambda doc: change(doc["graph_module"]["graph"]))


def in_new_process(code, *args, cwd=None):
    """What the code prints in a fresh interpreter."""
    command = [sys.executable, "-c", code, *map(str, args)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=cwd, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def written(programs, **options):
    """The bytes that we write."""
    pt2kit.save(programs, buffer := io.BytesIO(), **options)
    return buffer.getvalue()


def in_stock(program, **options):
    """The program, saved by us and loaded by stock torch."""
    return torch.export.load(io.BytesIO(written(program, **options)))


def on_samples(exported):
    args, kwargs = copy.deepcopy(exported.example_inputs)
    return exported.module()(*args, **kwargs)


def needs_torch(release, what):
    """Skips the test where stock torch can't make its input."""
    if torch.__version__ < release:
        pytest.skip(f"torch before {release} can't {what}")
