"""Pretrained models on the real runtimes. CI, which names its models, takes the quickest case."""

import os
import subprocess
import sys
from functools import cache

import numpy as np
import pytest
import torch

import pt2kit
from tests import zoo
from tests.judge.backends.setups import need

pytestmark = pytest.mark.download
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
START = """
import os, sys
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino_telemetry"] = None
import numpy as np
path, inputs = sys.argv[1], dict(np.load(sys.argv[2]))
"""
ALONE = {
    "onnxruntime": """
import onnxruntime
outputs = onnxruntime.InferenceSession(path).run(None, inputs)
""",
    "openvino": """
import openvino
model = openvino.compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
outputs = model(inputs).to_tuple()
""",
    "xnnpack": """
import torch
from executorch.runtime import Runtime
program = Runtime.get().load_program(path)
outputs = program.load_method("forward").execute(list(map(torch.from_numpy, inputs.values())))
""",
}
END = "np.savez(sys.argv[3], *map(np.asarray, outputs)); assert 'pt2kit' not in sys.modules"
SUFFIXES = {"onnxruntime": ".onnx", "openvino": ".xml", "xnnpack": ".pte"}


def tokens(batch, length):
    inputs = zoo.inputs("distilbert", batch, length)
    inputs["attention_mask"][-1, length // 2 :] = 0
    return inputs


@cache
def case(name):
    """The model, its program, and inputs that it wasn't exported with."""
    if name == "resnet50":
        other = {"pixel_values": torch.randn(1, 3, 224, 224)}
        return zoo.eager(name), pt2kit.load(zoo.archive(name)), other
    import transformers

    model = transformers.AutoModel.from_pretrained(MINILM) if name == "minilm" else zoo.eager(name)
    sizes = {0: torch.export.Dim("batch", max=8), 1: torch.export.Dim("length", max=128)}
    inputs = tokens(2, 16)
    exported = torch.export.export(model, (), inputs, dynamic_shapes=dict.fromkeys(inputs, sizes))
    return model, pt2kit.load(exported), tokens(5, 37)


@pytest.mark.parametrize("backend", ALONE)
@pytest.mark.parametrize("name", ["resnet50", "distilbert", "minilm"])
def test_the_runtime_alone_gives_what_eager_does(name, backend, tmp_path):
    chosen = os.environ.get("PT2KIT_MODELS", "").split()
    if (chosen and name not in chosen) or (os.environ.get("CI") and backend != "openvino"):
        pytest.skip("it isn't among the chosen cases")
    model, program, inputs = case(name)
    out = tmp_path / f"model{SUFFIXES[backend]}"
    report = pt2kit.lower(program, need(backend), out=out)
    assert report.ok, report
    np.savez(tmp_path / "in.npz", **{key: value.numpy() for key, value in inputs.items()})
    files = (out, tmp_path / "in.npz", tmp_path / "out.npz")
    subprocess.run([sys.executable, "-c", START + ALONE[backend] + END, *files], check=True)
    with torch.no_grad():
        expected = list(model(**inputs).values())
    got = [torch.from_numpy(array) for array in np.load(files[2]).values()]
    torch.testing.assert_close(got, expected, rtol=1e-3, atol=1e-4)


def test_a_spoilt_weight_in_a_finished_resnet_is_traced(tmp_path):
    need("onnxruntime")
    if os.environ.get("CI"):
        pytest.skip("the small models of tests/judge/backends stand for it")
    import onnx

    model, program, inputs = case("resnet50")
    path = tmp_path / "model.onnx"
    torch.onnx.export(model, (), path, kwargs=inputs, dynamo=True, external_data=False)
    assert pt2kit.compare(program, path).ok
    for module, factor in (
        ("resnet.encoder.stages.2.layers.3.layer.1.convolution", 1.1),
        ("resnet.encoder.stages.1.layers.0.shortcut.convolution", 1.002),
        ("classifier.1", -1),
    ):
        proto = onnx.load(path)
        weight = next(own for own in proto.graph.initializer if own.name == f"{module}.weight")
        spoilt = onnx.numpy_helper.to_array(weight) * np.float32(factor)
        weight.CopyFrom(onnx.numpy_helper.from_array(spoilt, weight.name))
        onnx.save(proto, tmp_path / "spoilt.onnx")
        assert pt2kit.compare(program, tmp_path / "spoilt.onnx").culprit == module
