"""How long until a file is ready to run, or described."""

import statistics
import subprocess
import sys

from benchmarks.timing import in_turns, markdown, median_ratio, milliseconds, python, ratio
from tests import zoo

ROUNDS = 5
# Our clock stops when the first layer is about to run, so it includes reading the sample inputs.
OURS = """
import sys, time, torch

class StopAtFirstLayer(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__.startswith(("conv", "embedding", "linear")):
            print(time.perf_counter() - start)
            raise SystemExit
        return function(*args, **(kwargs or {}))

start = time.perf_counter()
import pt2kit
program, run = pt2kit.load(sys.argv[1]), pt2kit.run
with StopAtFirstLayer():
    run(program)
"""
# Stock load needs the output's class. Registering a stand-in spares it importing transformers.
PRELUDE = """
import sys, time, torch
torch.utils._pytree.register_pytree_node(
    type("Output", (), {}), None, lambda values, keys: values, serialized_type_name=sys.argv[2]
)
start = time.perf_counter()
"""
STOCK = PRELUDE + "torch.export.load(sys.argv[1]).module(); print(time.perf_counter() - start)"
PRINTED = PRELUDE + "print(torch.export.load(sys.argv[1]), 0)"


def measured(name):
    import pt2kit

    path = zoo.archive(name)
    output = pt2kit.load(path).out_tree.type
    command = [sys.executable, "-m", "pt2kit", "inspect", path]
    ready = {"ours": lambda: python(OURS, path), "stock": lambda: python(STOCK, path, output)}
    shown = {
        "ours": lambda: subprocess.run(command, check=True, capture_output=True),
        "stock": lambda: python(PRINTED, path, output),
    }
    return in_turns(ready, ROUNDS, lambda run: run(), warm_up=0), in_turns(shown, ROUNDS, warm_up=0)


def table():
    results = {name: measured(name) for name in zoo.MODELS}
    rows = [
        [
            name,
            *(
                cell
                for t in pair
                for cell in (
                    f"{milliseconds(t['ours'])} / {milliseconds(t['stock'])}",
                    ratio(t["stock"], t["ours"]),
                )
            ),
        ]
        for name, pair in results.items()
    ]
    means = [
        statistics.geometric_mean(
            median_ratio(pair[i]["stock"], pair[i]["ours"]) for pair in results.values()
        )
        for i in (0, 1)
    ]
    rows.append(["geometric mean", "", f"{means[0]:.0f}", "", f"{means[1]:.0f}"])
    return markdown(
        [
            "Model",
            "Ready to run: ours / stock",
            "Times faster",
            "`pt2 inspect` / stock load and print",
            "Times faster",
        ],
        rows,
    )
