"""Private memory, and how loading grows with the graph. Each figure has a fresh process."""

import tempfile
from pathlib import Path

from benchmarks.timing import markdown, python
from tests.archive.test_scale import chain

PEAK = """
import torch
from benchmarks.timing import peak_megabytes, private_megabytes
bare = private_megabytes()
import pt2kit
from tests import zoo
inputs = zoo.inputs("gpt2")
{}
print(peak_megabytes(lambda: {}) - bare)
"""
BOTH = """
from benchmarks.capturing import *
import transformers.models.gpt2.modeling_gpt2
bare = private_megabytes()
"""
LOADED = "pt2kit.load(zoo.archive('gpt2'))"
CASES = {
    "A plain run": (
        PEAK.format("", f"pt2kit.run({LOADED}, (), inputs)"),
        PEAK.format(BOTH, "torch.export.load(zoo.archive('gpt2')).module()(**inputs)"),
    ),
    "Every module's activation and gradient": (
        PEAK.format(BOTH, f"our_gradients({LOADED}, inputs)"),
        PEAK.format(
            BOTH + "\nmodel = zoo.eager('gpt2')\nbare = private_megabytes()",
            "retained_gradients(model, inputs)",
        ),
    ),
}
SCALE = """
import sys, time, torch, pt2kit
from benchmarks.timing import private_megabytes
pt2kit.run(pt2kit.load(sys.argv[2]))
start, before = time.perf_counter(), private_megabytes()
pt2kit.run(program := pt2kit.load(sys.argv[1]))
print(time.perf_counter() - start if sys.argv[3] == "time" else private_megabytes() - before)
"""


def table():
    rows = [[name, *(f"{python(code):,.0f} MB" for code in codes)] for name, codes in CASES.items()]
    growth = []
    with tempfile.TemporaryDirectory() as folder:
        for nodes in (10, 10_000, 100_000):
            Path(folder, str(nodes)).write_bytes(chain(nodes))
        for nodes in (10_000, 100_000):
            time, memory = (
                python(SCALE, Path(folder, str(nodes)), Path(folder, "10"), what)
                for what in ("time", "memory")
            )
            growth.append(
                [f"{nodes:,}", f"{time / nodes * 1e6:.0f} µs", f"{memory / nodes * 1e3:.1f} kB"]
            )
    peaks = markdown(["GPT-2, peak above the imports", "Ours", "Stock, or eager hooks"], rows)
    return f"{peaks}\n\n{markdown(['Nodes', 'Load and run, per node', 'Memory per node'], growth)}"
