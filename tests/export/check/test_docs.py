"""Every kind in docs/check.md has an example that gives it, and a fix that gives nothing."""

import random
import re
import runpy
from collections import namedtuple
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import pt2kit
from pt2kit._report.results.check import KINDS

PAGE = (Path(__file__).parents[3] / "docs" / "check.md").read_text()
EXAMPLES = dict(re.findall(r"^### (\S+)\n.*?^```python\n(.*?)^```", PAGE, re.S | re.M))
NAMES = {
    "torch": torch,
    "nn": torch.nn,
    "np": np,
    "namedtuple": namedtuple,
    "random": random,
    "SimpleNamespace": SimpleNamespace,
}


@pytest.mark.parametrize("kind", KINDS)
def test_the_example_and_its_fix(kind, tmp_path):
    script = tmp_path / "example.py"
    script.write_text(EXAMPLES[kind])
    made = runpy.run_path(str(script), NAMES)
    faulty, fixed = (made.get(name) or made[name.title()]().eval() for name in ("faulty", "fixed"))
    args, shapes = (torch.randn(4, 8),), made.get("shapes")
    (finding,) = pt2kit.check(faulty, args, dynamic_shapes=shapes).findings
    assert (finding.kind, finding.file) == (kind, str(script))
    assert pt2kit.check(fixed, args, dynamic_shapes=shapes).ok
