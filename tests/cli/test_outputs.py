"""Nothing is lost or left behind, whatever happens to an output."""

import json
import os
import shutil
import signal
import struct
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import pt2kit
from tests.files import members, zipped
from tests.models import convnet

linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's devices and signals")
COMMAND = [sys.executable, "-m", "pt2kit"]
ODD = "caf\udce9"


@pytest.fixture
def files(pt2, convnet_file):
    """A folder with one file of each kind that a verb reads."""
    shutil.copy(convnet_file, "m.pt2")
    save_file({"x": convnet()[1][0]}, "in.safetensors")
    save_file(convnet()[0].state_dict(), "w.safetensors")
    os.link("m.pt2", "link.html")
    Path("hub").mkdir()
    for name in ("code.py", "a.png", "hub/config.json"):
        Path(name).write_text("# mine")


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "command",
    [
        "run m.pt2 --input x=in.safetensors -o ./in.safetensors",
        "run m.pt2 --import code.py --timeline code.py",
        "run m.pt2 --image a.png -o a.png",
        "run m.pt2 --profile -o same --html same",
        "capture m.pt2 --patch head=in.safetensors -o in.safetensors",
        "capture m.pt2 --grad code:loss --html code.py",
        "compare m.pt2 code.py:model --html code.py",
        "edit extract m.pt2 head --input in.safetensors -o in.safetensors",
        "pack m.pt2 --load-weights w.safetensors --save-weights w.safetensors -o new.pt2",
        "pack a=m.pt2 --save-weights m.pt2",
        "reduce m.pt2 --test code.py -o code.py",
        "export hub -o hub/config.json",
        "view m.pt2 -o link.html",
    ],
)
def test_an_output_never_replaces_an_input(pt2, files, command):
    before = contents()
    message = pt2(*command.split(), status=2)
    assert "is also the input" in message or "both name" in message
    assert contents() == before


def test_a_file_may_be_replaced_by_its_own_kind(pt2, files):
    pt2("edit", "rename", "m.pt2", "x=image", "-o", "m.pt2")
    assert pt2kit.load("m.pt2").inputs[0].name == "image"
    pt2("capture", "m.pt2", "--select", "stem", "-o", "c.safetensors")
    pt2("capture", "m.pt2", "--patch", "c.safetensors", "-o", "c.safetensors")
    assert "head" in load_file("c.safetensors")


def test_a_page_is_not_saved_over_its_archive(files):
    for source in ("m.pt2", pt2kit.load("m.pt2")):
        with pytest.raises(pt2kit.Error, match="is the archive"):
            pt2kit.view(source).save("link.html")


def test_a_read_only_file_is_kept(pt2, files):
    Path("a.png").chmod(0o444)
    assert "read-only" in pt2("run", "m.pt2", "-o", "a.png", status=2)
    with pytest.raises(pt2kit.Error, match="read-only"):
        pt2kit.save(pt2kit.load("m.pt2"), "a.png")
    assert Path("a.png").read_text() == "# mine"


@linux
@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP", "SIGINT", "SIGKILL"])
def test_a_signal_leaves_no_temporary_file_for_good(pt2, files, name):
    code = f"""
import signal
from pt2kit._archive.atomic import replacing
signal.signal(signal.SIGHUP, signal.SIG_DFL)
signal.signal(signal.SIGINT, signal.default_int_handler)
with replacing("m.pt2") as partial:
    partial.write_text("half")
    signal.raise_signal(signal.{name})
"""
    before = contents()
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, check=False)
    assert done.returncode == -getattr(signal, name)
    if name == "SIGKILL":
        assert len(contents()) == len(before) + 1
        pt2("view", "m.pt2", "-o", "next.html")
        Path("next.html").unlink()
    assert contents() == before


def test_a_live_writers_temporary_file_is_left_alone(files):
    from pt2kit._archive.atomic import replacing

    with replacing("a.txt") as partial:
        partial.write_text("whole")
        pt2kit.view("m.pt2").save("a.txt")
    assert Path("a.txt").read_text() == "whole"


@linux
@pytest.mark.parametrize("command", ["diff m.pt2 m.pt2", "pack m.pt2 -o new.pt2 --json", "--help"])
def test_a_stream_that_fails_gives_its_own_status(files, command):
    def run(**streams):
        return subprocess.run([*COMMAND, *command.split()], check=False, text=True, **streams)

    reader, writer = os.pipe()
    os.close(reader)
    closed = run(stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (closed.returncode, closed.stderr) == (141, "")
    with open("/dev/full", "w") as disk:
        full = run(stdout=disk, stderr=subprocess.PIPE)
        assert run(stdout=disk, stderr=disk).returncode == full.returncode == 2
    assert full.stderr == "error: can't write to standard output: No space left on device\n"


def test_a_full_disk_anywhere_is_an_error_like_any_other(pt2, files, monkeypatch):
    def full(**_):
        raise OSError(28, "No space left on device", "scratch")

    monkeypatch.setattr("tempfile.mkdtemp", full)
    assert "No space left on device: 'scratch'" in pt2("view", "m.pt2", status=2)


@linux
def test_a_name_need_not_be_utf8(pt2, files):
    os.rename("m.pt2", f"{ODD}.pt2")
    os.rename("in.safetensors", f"{ODD}.safetensors")
    for command in (
        "inspect @.pt2",
        "audit @.pt2",
        "view @.pt2 -o @.html",
        "diff @.pt2 @.pt2 --html @.html",
        "run @.pt2 --input @.safetensors -o @2.safetensors --timeline @.json --html @.html",
        "capture @.pt2 --input @.safetensors -o @2.safetensors --html @.html",
        "compare @.pt2 @2.safetensors --input @.safetensors --html @.html",
        "capture @.pt2 --dataset @.safetensors -o store",
        "pack @.pt2 link.html -o @2.pt2",
        "edit expose @.pt2 head -o @2.pt2",
    ):
        for options in ([], ["--json"]):
            pt2(*command.replace("@", ODD).split(), *options)
    command = f"capture {ODD}.pt2 --dataset {ODD}.safetensors -o {ODD}"
    assert "UTF-8" in pt2(*command.split(), status=2)


@pytest.mark.parametrize("metadata", [None, {"shape": "1x1"}, {"step": 3, "tags": [None]}, "text"])
def test_safetensors_may_have_any_metadata(pt2, metadata):
    entry = {"dtype": "F32", "shape": [1, 1], "data_offsets": [0, 4]}
    for name in ("weight", "input"):
        header = json.dumps({"__metadata__": metadata, name: entry}).encode()
        data = struct.pack("<Q", len(header)) + header + struct.pack("<f", 3)
        Path(f"{name}.safetensors").write_bytes(data)
    model = torch.nn.Linear(1, 1, bias=False)
    pt2kit.save(torch.export.export(model, (torch.ones(1, 1),)), "m.pt2")
    pt2("pack", "m.pt2", "--load-weights", "weight.safetensors", "-o", "m.pt2")
    pt2("run", "m.pt2", "--input", "input.safetensors", "-o", "out.safetensors")
    assert load_file("out.safetensors")["output"].item() == 9


def test_the_stump_of_a_failed_save_is_damaged(convnet_file):
    stump = {name: data for name, data in members(convnet_file).items() if "/models/" not in name}
    with pytest.raises(pt2kit.Error, match="damaged: it holds no program"):
        pt2kit.load(zipped(stump))


@pytest.mark.slow
@linux
def test_a_loaded_file_is_let_go_where_a_mapped_one_cannot_be_replaced(pt2, files, monkeypatch):
    """Windows has that rule. Here it is imitated."""
    rename = Path.replace

    def strict_rename(partial, target):
        opened = (os.path.realpath(link) for link in Path("/proc/self/fd").iterdir())
        if bytes(target) in Path("/proc/self/maps").read_bytes() or str(target) in opened:
            raise PermissionError(13, "Access is denied")
        return rename(partial, target)

    monkeypatch.setattr(Path, "replace", strict_rename)
    program = pt2kit.load("m.pt2")
    expected = pt2kit.run(program)
    pt2kit.save(pt2kit.rename(program, {"x": "image"}), "m.pt2")
    renamed = pt2kit.load("m.pt2")
    assert renamed.inputs[0].name == "image"
    assert torch.equal(pt2kit.run(program), expected) and torch.equal(pt2kit.run(renamed), expected)
    pt2("pack", "m.pt2", "--strip", "-o", "m.pt2")
    pt2("edit", "decompose", "m.pt2", "-o", "m.pt2")
    with open("m.pt2", "rb"), pytest.raises(pt2kit.Error, match="another process has it open"):
        pt2kit.save(program, "m.pt2")


@linux
def test_a_script_whose_name_torch_cannot_take_is_not_the_models_fault(pt2):
    Path(f"{ODD}.py").write_text(
        "import torch\n"
        "class Model(torch.nn.Module):\n"
        "    def forward(self, x):\n"
        "        return x.sin() + 1\n"
        "def build():\n"
        "    return Model(), (torch.ones(2),)\n"
    )
    assert "isn't UTF-8" in pt2("check", f"{ODD}.py:build", status=2)
