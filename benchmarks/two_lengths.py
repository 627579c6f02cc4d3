"""Packing two exports of GPT-2, and comparing two at 512 tokens."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import pt2kit
from benchmarks.allocator import keep_freed_memory
from benchmarks.timing import in_turns, markdown, private_megabytes, python, ratio
from tests import zoo

PEAK = """
import sys, torch, pt2kit
from benchmarks.timing import peak_megabytes, private_megabytes
a, b = map(pt2kit.load, sys.argv[1:3])
pt2kit.compare, pt2kit.capture
before = private_megabytes()
traces = lambda: [pt2kit.capture(a), pt2kit.capture(b)]
print(peak_megabytes(traces if sys.argv[3] == "traces" else lambda: pt2kit.compare(a, b)) - before)
"""


def packing(short, long, folder):
    out, copies = folder / "both.pt2", folder / "copies"
    pack = [sys.executable, "-m", "pt2kit", "pack", f"a={short}", f"b={long}", "-o", out]
    copies.mkdir()

    def fresh(command):
        for path in (out, *copies.iterdir()):
            path.unlink(missing_ok=True)
        start = time.perf_counter()
        subprocess.run(command, check=True, capture_output=True)
        return time.perf_counter() - start

    times = in_turns({"cp": ["cp", "--reflink=never", short, long, copies], "pack": pack}, 5, fresh)
    peak = 0
    with subprocess.Popen(pack, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            peak = max(peak, private_megabytes(process.pid))
    return [
        [
            "Two exports packed / one, in bytes",
            f"{os.path.getsize(out) / os.path.getsize(short):.3f}",
        ],
        ["`pt2 pack` / `cp` of the inputs, in time", ratio(times["pack"], times["cp"])],
        ["`pt2 pack`, peak private memory", f"{peak:.0f} MB"],
    ]


def comparing(good, bad):
    memory = [python(PEAK, good, bad, what) for what in ("compare", "traces")]
    keep_freed_memory()
    a, same, b = map(pt2kit.load, (good, good, bad))
    with torch.no_grad():
        work = {
            "run": lambda: pt2kit.run(a),
            "same": lambda: pt2kit.compare(a, same),
            "fault": lambda: pt2kit.compare(a, b),
        }
        times = in_turns(work, 5)
    return [
        [
            f"`compare` / a plain run ({statistics.median(times['run']):.2f} s), when they agree",
            ratio(times["same"], times["run"]),
        ],
        ["The same, with one fault to locate", ratio(times["fault"], times["run"])],
        ["`compare` / holding both traces, in private memory", f"{memory[0] / memory[1]:.2f}"],
    ]


def table():
    model, inputs = zoo.eager("gpt2"), zoo.inputs("gpt2", length=512)
    with tempfile.TemporaryDirectory() as name:
        good, bad = Path(name, "good.pt2"), Path(name, "bad.pt2")
        exported = torch.export.export(model, (), inputs)
        torch.export.save(exported, good)
        model.transformer.h[3].mlp.c_fc.weight.data.mul_(1.1)
        torch.export.save(exported, bad)
        rows = packing(zoo.archive("gpt2"), good, Path(name)) + comparing(good, bad)
    return markdown(["GPT-2", "Measured"], rows)
