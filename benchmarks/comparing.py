"""The memory of `compare` as its dataset grows."""

from benchmarks.timing import markdown, python

CODE = """
import sys, torch, pt2kit
from benchmarks.timing import peak_megabytes

layers = [torch.nn.Linear(1024, 1024) for _ in range(3)]
sizes = ({0: torch.export.Dim.AUTO},)
exported = torch.export.export(
    torch.nn.Sequential(*layers), (torch.randn(2, 1024),), dynamic_shapes=sizes
)
changed = pt2kit.with_weights(exported, {"1.weight": layers[1].weight * 1.1})
samples = (torch.randn(1024) for _ in range(int(sys.argv[1])))
print(peak_megabytes(lambda: pt2kit.compare(exported, changed, dataset=samples)))
"""


def table():
    few, many = python(CODE, 500), python(CODE, 5000)
    row = (f"{few:.0f} MB", f"{many:.0f} MB", f"{many / few:.2f}")
    return markdown(("Private memory at 500 samples", "At 5,000", "Ratio"), [row])
