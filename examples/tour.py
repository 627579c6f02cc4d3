"""A tour of pt2 on the model in tiny.py, from a failed export to ONNX. It writes into out/."""

import shlex
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# What each command shows, the command, and the exit status that it should have.
STOPS = [
    ("Why a model won't export", "check examples/tiny.py:unexportable", 1),
    ("Repair it", "export examples/tiny.py:unexportable --fix -o out/repaired.pt2", 0),
    ("Export one that has no fault", "export examples/tiny.py:model -o out/tiny.pt2", 0),
    ("What is in the file", "inspect out/tiny.pt2", 0),
    (
        "Activations and gradients, from the file alone",
        "capture out/tiny.pt2 --select 'blocks.*' --grad 'logits[:,argmax]' -o out/a.safetensors",
        0,
    ),
    ("Why it answered as it did", "explain out/tiny.pt2 --html out/why.html", 0),
    ("The first wrong layer", "compare out/tiny.pt2 examples/tiny.py:broken", 1),
    ("Free the batch size", "edit resize out/tiny.pt2 --dim image:0=1..64 -o out/served.pt2", 0),
    ("Halve the weights", "edit cast out/served.pt2 --dtype float16 -o out/half.pt2", 0),
    ("A checked ONNX file", "lower out/served.pt2 --backend onnxruntime -o out/tiny.onnx", 0),
    ("Ready to hand to a stranger", "pack out/served.pt2 --strip -o out/public.pt2", 0),
    ("A page to open in a browser", "view out/tiny.pt2 -o out/tiny.html", 0),
]

if __name__ == "__main__":
    (ROOT / "out").mkdir(exist_ok=True)
    for title, command, expected in STOPS:
        print(f"\n# {title}\n$ pt2 {command}", flush=True)
        words = [sys.executable, "-m", "pt2kit", *shlex.split(command)]
        if subprocess.run(words, cwd=ROOT, check=False).returncode != expected:
            sys.exit(f"pt2 {command} didn't exit with {expected}")
