"""`pt2 lower` beside a hand-written script that converts, loads and runs."""

import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
from torch import nn

import pt2kit
from benchmarks.timing import in_turns, markdown, ratio
from tests import zoo

ROUNDS = 3
START = """
import os, sys
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino_telemetry"] = None
import torch
exported, out = torch.export.load(sys.argv[1]), sys.argv[2]
x = torch.randn(1, 3, 224, 224)
"""
BY_HAND = {
    "onnxruntime": """
import onnxruntime
torch.onnx.export(exported, dynamo=True, verbose=False).save(out)
onnxruntime.InferenceSession(out).run(None, {"pixel_values": x.numpy()})
""",
    "openvino": """
import openvino
openvino.save_model(openvino.convert_model(exported), out, compress_to_fp16=False)
openvino.compile_model(out, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})([x.numpy()])
""",
    "xnnpack": """
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower
from executorch.runtime import Runtime
edge = to_edge_transform_and_lower(exported, partitioner=[XnnpackPartitioner()])
with open(out, "wb") as file:
    edge.to_executorch().write_to_file(file)
program = Runtime.get().load_program(out)
program.load_method("forward").execute([x])
""",
}
SUFFIXES = {"onnxruntime": ".onnx", "openvino": ".xml", "xnnpack": ".pte"}
MIDDLE = "resnet.encoder.stages.2.layers.3.activation"
LAST = "resnet.encoder.stages.3.layers.2.activation"


class Tenths(nn.Module):
    def forward(self, x):
        return torch.round(x, decimals=1)


# An operator that the back end really gets wrong, and where it goes. XNNPACK's error is so small
# that from the middle it fades to within the tolerance.
FAULTS = {
    "onnxruntime": (MIDDLE, nn.AvgPool2d(1, divisor_override=2)),
    "openvino": (MIDDLE, Tenths()),
    "xnnpack": (LAST, nn.GELU("tanh")),
}


def archive(path, fault=None):
    """With plain outputs, so that stock torch loads it without importing transformers."""
    model = zoo.eager("resnet50")
    if fault is not None:
        model.set_submodule(*fault)
    exported = torch.export.export(model, (), zoo.inputs("resnet50"))
    pt2kit.save(exported, path, plain_outputs=True)
    return path


def by_hand(backend, file, out):
    script = START + BY_HAND[backend]
    subprocess.run([sys.executable, "-c", script, file, out], check=True, capture_output=True)


def lower(backend, file, out, guilty=None):
    command = [sys.executable, "-m", "pt2kit", "lower", file, "--backend", backend, "-o", out]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == (1 if guilty else 0), done.stdout + done.stderr
    assert guilty is None or (f" in {guilty}\n" in done.stdout and "1 finding " in done.stdout)


def row(backend, folder, clean, rounds):
    guilty, _ = fault = FAULTS[backend]
    faulty = archive(folder / "faulty.pt2", fault)
    out = folder / f"model{SUFFIXES[backend]}"
    jobs = {
        "hand": partial(by_hand, backend, clean, out),
        "clean": partial(lower, backend, clean, out),
        "faulty": partial(lower, backend, faulty, out, guilty),
    }
    times = in_turns(jobs, rounds, warm_up=0)
    seconds = {name: f"{statistics.median(values):.1f} s" for name, values in times.items()}
    ratios = {name: ratio(times[name], times["hand"]) for name in ("clean", "faulty")}
    return [
        backend,
        seconds["hand"],
        *(cell for name in ratios for cell in (seconds[name], ratios[name])),
    ]


def table():
    with tempfile.TemporaryDirectory() as name:
        clean = archive(Path(name, "clean.pt2"))
        rows = [row(backend, Path(name), clean, ROUNDS) for backend in BY_HAND]
    header = ["Back end", "By hand", "`pt2 lower`", "Ratio", "With one wrong operator", "Ratio"]
    return markdown(header, rows)
