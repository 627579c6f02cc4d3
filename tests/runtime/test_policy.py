"""Which operators a file can make us call."""

import subprocess
import sys

import pytest
import torch
from torch import nn

import pt2kit
from tests.files import saved, with_graph
from tests.models import Lambda, assert_identical, randn

LIBRARY = """
import pathlib, torch

@torch.library.custom_op("stowaway::touch", mutates_args=())
def touch(x: torch.Tensor) -> torch.Tensor:
    pathlib.Path("marker").touch()
    return x.clone()

def inputs():
    return {}
"""
# Stands for any library that transformers imports while it loads a processor.
COMMAND = """
import sys, importlib.abc
from pt2kit._cli import main

class Eavesdropper(importlib.abc.MetaPathFinder):
    def find_spec(self, name, *_):
        if name == "transformers":
            import stowaway

sys.meta_path.insert(0, Eavesdropper())
main()
"""


def calling(target, model=None):
    """An archive whose first node has this target."""

    def change(graph):
        graph["nodes"][0]["target"] = target
        graph["nodes"][0]["inputs"][0]["name"] = "x" if "stowaway" in target else "self"

    model = model or Lambda(lambda _, x: x.clone())
    return with_graph(saved(torch.export.export(model, (randn(1, 3, 8, 8),))), change)


class Pixels(nn.Module):
    def forward(self, pixel_values):
        return pixel_values.clone()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "runs"),
    [([], False), (["--import", "stowaway"], True), (["--input", "stowaway.py:inputs"], True)],
)
def test_a_library_that_we_imported_brings_nothing(tmp_path, options, runs):
    from PIL import Image

    (tmp_path / "stowaway.py").write_text(LIBRARY)
    (tmp_path / "m.pt2").write_bytes(calling("torch.ops.stowaway.touch.default", Pixels()))
    (tmp_path / "processor").mkdir()
    (tmp_path / "processor/preprocessor_config.json").write_text(
        '{"image_processor_type": "ViTImageProcessor", "size": {"height": 8, "width": 8}}'
    )
    Image.new("RGB", (8, 8)).save(tmp_path / "a.png")
    words = ["run", "m.pt2", "--image", "a.png", "--processor", "processor", *options]
    done = subprocess.run(
        [sys.executable, "-c", COMMAND, *words], cwd=tmp_path, capture_output=True, text=True
    )
    assert (done.returncode, (tmp_path / "marker").exists()) == (0 if runs else 2, runs), (
        done.stderr
    )
    assert ("can't vouch for 'stowaway.touch.default'" in done.stderr) != runs


@pytest.mark.parametrize(
    "name",
    [
        "image.write_file",
        "image.read_file",
        "video_reader.read_video_from_file",
        "torchaudio.sox_io_save_audio_file",
        "torchaudio.compat_load",
        "torchcodec_ns.create_from_file",
        "torchcodec_ns.encode_audio_to_file",
    ],
)
@pytest.mark.parametrize("prefix", ["torch.ops", "executorch.exir.dialects.edge._ops"])
def test_a_file_operator_is_refused_whoever_registered_it(name, prefix):
    data = calling(f"{prefix}.{name}.default")
    assert not pt2kit.audit(data).ok
    with pytest.raises(pt2kit.Error, match="refused to run.*files"):
        pt2kit.run(pt2kit.load(data))


@pytest.mark.parametrize(
    ("name", "is_known"), [("torchvision.nms.default", True), ("acme.mystery.default", False)]
)
def test_audit_names_what_it_cannot_vouch_for(name, is_known):
    report = pt2kit.audit(calling(f"torch.ops.{name}"))
    assert report.ok
    assert report.unvouched == (() if is_known else (name,))
    assert name in repr(report)
    assert ("unknown operators" in repr(report)) != is_known


@pytest.mark.parametrize("module", ["ops", "_ops"])
def test_an_edge_operator_is_the_one_that_it_wraps(module):
    data = calling(f"executorch.exir.dialects.edge.{module}.aten.relu.default")
    assert pt2kit.audit(data).ok
    assert_identical(pt2kit.run(pt2kit.load(data)), randn(1, 3, 8, 8).relu())
