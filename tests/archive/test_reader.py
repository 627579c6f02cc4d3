import io
import os
import pickle
import shutil
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.export.pt2_archive._package import package_pt2

import pt2kit
from tests.files import ARCHIVES, altered, in_new_process, members, recorded, zipped
from tests.models import assert_identical, randn

CNN = ARCHIVES / "torch-2.13/cnn.pt2"


def assert_is_cnn(source):
    inputs, (expected,) = recorded("torch-2.13/cnn.pt2")
    torch.testing.assert_close(pt2kit.run(pt2kit.load(source), inputs), expected)


def test_reading_imports_nothing_heavy():
    code = """
import sys, pt2kit
for path in sys.argv[1:]:
    program = pt2kit.load(path)
    program.signature, program.read_samples(), pt2kit.audit(path)
print([name for name in ("torch", "numpy", "rich", "sympy") if name in sys.modules])
"""
    assert in_new_process(code, CNN, ARCHIVES / "torch-2.6/dynamic.pt2") == "[]"


@pytest.mark.parametrize("release", ["2.5", "2.8", "2.13"])
def test_roles_ties_and_views(release):
    weights = pt2kit.load(ARCHIVES / f"torch-{release}/tied.pt2").weights
    roles = {name: weights[name].role for name in ("gain", "shift", "offset")}
    assert roles == {"gain": "parameter", "shift": "buffer", "offset": "constant"}
    assert (
        weights["embed.weight"].storage
        == weights["head.weight"].storage
        != weights["table"].storage
    )
    assert weights["window"].storage == weights["table"].storage
    assert (weights["window"].spec.stride, weights["gain"].spec.dtype) == ((8, 1), "bfloat16")


def test_the_signature_lists_mutations_and_gradients_apart():
    stateful = pt2kit.load(ARCHIVES / "torch-2.13/stateful_core.pt2")
    assert [port.name for port in stateful.inputs] == ["x", "cache"]
    assert {(port.name, port.role) for port in stateful.signature.outputs} == {
        ("total", "buffer_mutation"),
        ("calls", "buffer_mutation"),
        ("cache", "user_input_mutation"),
        ("output", "user_output"),
    }
    joint = pt2kit.load(ARCHIVES / "special/joint.pt2")
    assert [port.role for port in joint.signature[-3:]] == ["loss", *["gradient_to_parameter"] * 2]
    assert len(joint.outputs) == 1


@pytest.mark.parametrize(
    ("name", "message"),
    [("torch-2.1/cnn.pt2", "prototype format"), ("torch-2.5/cond.pt2", "3 operands, but gets 1")],
)
def test_two_old_files_are_refused_with_a_reason(name, message):
    with pytest.raises(pt2kit.Error, match=message):
        pt2kit.load(ARCHIVES / name)


@pytest.mark.parametrize("release", ["2.3", "2.8", "2.13"])
@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_a_rezipped_archive_reads_the_same(release, compression, tmp_path):
    contents = members(ARCHIVES / f"torch-{release}/cnn.pt2")
    litter = {f"__MACOSX/._{name}": b"\0\5\26\7" for name in contents} | {"модель/": b""}
    moved = {"модель/" + name.removeprefix("cnn/"): data for name, data in contents.items()}
    path = tmp_path / "my 模型.zip"
    path.write_bytes(zipped(litter | moved, compression))
    path.chmod(0o400)
    assert_is_cnn(path)


def test_bytes_and_file_objects():
    written = io.BytesIO()
    written.write(CNN.read_bytes())
    with CNN.open("rb") as file:
        for source in (CNN.read_bytes(), file, written, str(CNN)):
            assert_is_cnn(source)


def test_several_programs(tmp_path):
    models = {"first": nn.Linear(2, 3), "second": nn.Linear(2, 4)}
    exported = {name: torch.export.export(model, (randn(2),)) for name, model in models.items()}
    package_pt2(str(path := tmp_path / "both.pt2"), exported_programs=exported)
    for name, program in pt2kit.load_all(path).items():
        assert_identical(pt2kit.run(program), models.pop(name)(randn(2)))
    assert not models and pt2kit.load(path, name="second").outputs[0].spec.shape == (4,)
    for name, message in (
        (None, "several programs\n.*'first', 'second'"),
        ("secnd", "mean 'second'"),
    ):
        with pytest.raises(pt2kit.Error, match=message):
            pt2kit.load(path, name=name)


def test_a_newer_minor_schema_is_read_and_a_newer_major_is_refused():
    assert_is_cnn(
        altered(
            CNN, "model.json", lambda d: d.update(novel=1, schema_version={"major": 8, "minor": 99})
        )
    )
    with pytest.raises(pt2kit.Error, match="schema version 9.0"):
        pt2kit.load(
            altered(
                CNN,
                "model.json",
                lambda d: d.update(graph_module=0, schema_version={"major": 9, "minor": 0}),
            )
        )


def written_by(save):
    save(buffer := io.BytesIO())
    return buffer.getvalue()


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: written_by(lambda f: torch.save({"w": randn(2)}, f)), "torch.save checkpoint"),
        (
            lambda: written_by(lambda f: torch.save(1, f, _use_new_zipfile_serialization=False)),
            "legacy",
        ),
        (
            lambda: written_by(lambda f: torch.jit.save(torch.jit.script(nn.ReLU()), f)),
            "TorchScript",
        ),
        (lambda: written_by(lambda f: np.savez(f, x=np.zeros(1))), "NumPy"),
        (lambda: safetensors.torch.save({"w": randn(2)}), "safetensors"),
        (lambda: pickle.dumps([1]), "pickle"),
        (lambda: b"\x08\x09\x12\x07pytorch", "ONNX"),
        (lambda: b"version https://git-lfs.github.com/spec/v1\noid sha256:00", "Git LFS"),
        (lambda: b"\n<!DOCTYPE html><title>Sign in</title>", "HTML"),
        (lambda: CNN.read_bytes()[:20000], "cut off"),
        (lambda: zipped({"m.pt2": CNN.read_bytes()}), "Unzip"),
        (
            lambda: zipped({"m/archive_format": b"pt2", "m/data/aotinductor/model/a.so": b""}),
            "no graph",
        ),
        (lambda: b"", "empty"),
    ],
)
def test_a_file_of_the_wrong_sort_is_named(make, message, tmp_path):
    (tmp_path / "m.pt2").write_bytes(make())
    with pytest.raises(pt2kit.Error, match=message):
        pt2kit.load(tmp_path / "m.pt2")


def test_a_path_that_is_no_file(tmp_path):
    for source, message in (
        (tmp_path / "m.pt2", "doesn't exist"),
        (tmp_path, "folder"),
        (nn.ReLU(), "ReLU"),
    ):
        with pytest.raises(pt2kit.Error, match=message):
            pt2kit.load(source)


@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.parametrize("other", ["torch-2.14/cnn.pt2", "torch-2.13/stateful.pt2"])
def test_a_file_overwritten_in_place_is_noticed(tmp_path, other, warm):
    path = shutil.copy(CNN, tmp_path / "m.pt2")
    program = pt2kit.load(path)
    if warm:
        pt2kit.run(program)
    path.write_bytes((ARCHIVES / other).read_bytes())
    for args in (None, recorded("torch-2.13/cnn.pt2")[0]):
        with pytest.raises(pt2kit.Error, match="overwritten"):
            pt2kit.run(program, args)


@pytest.mark.skipif(os.name == "nt", reason="Windows doesn't replace a mapped file")
def test_a_file_replaced_by_rename_leaves_the_program_whole(tmp_path):
    program = pt2kit.load(shutil.copy(CNN, tmp_path / "m.pt2"))
    shutil.copy(ARCHIVES / "torch-2.13/tied.pt2", tmp_path / "new.pt2").replace(tmp_path / "m.pt2")
    assert_is_cnn(program)
