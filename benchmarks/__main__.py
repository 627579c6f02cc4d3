"""`python -m benchmarks [SECTION ...]` measures, and rewrites the tables in docs/performance.md."""

import re
import subprocess
import sys
from pathlib import Path

import torch

PAGE = Path(__file__).resolve().parent.parent / "docs" / "performance.md"
PROCESSOR = torch.cpu.get_capabilities()["cpu_name"]

for section in sys.argv[1:] or re.findall(r"<!-- (\w+) -->", PAGE.read_text("utf-8")):
    # Each has a process of its own, since the allocator's settings can't be undone.
    code = f"from benchmarks.{section} import table; print('<table>', table(), sep='\\n')"
    printed = subprocess.run(
        [sys.executable, "-c", code], check=True, stdout=subprocess.PIPE, text=True
    )
    table = printed.stdout.rpartition("<table>")[2].strip()
    if table == "None":  # This machine lacks what the section needs, so its table stays.
        continue
    table += f"\n\n<sub>{PROCESSOR}</sub>"
    print(f"\n{section}\n\n{table}", flush=True)
    before, marker, rest = PAGE.read_text("utf-8").partition(f"<!-- {section} -->\n")
    PAGE.write_text(f"{before}{marker}{table}\n{rest[rest.index('<!-- /') :]}", "utf-8")
