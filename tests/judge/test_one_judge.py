"""What one verb writes under its defaults passes every other's judgement, and what one fails, all
fail. The modules are random, and eager PyTorch says which faults are real."""

import ast
import copy
import random
import re
from pathlib import Path

import pytest
import torch
from torch import nn

import pt2kit
from tests.files import program_of
from tests.judge.backends.setups import need
from tests.models import Lambda, randn

WIDTH = 16
SIZES = ({0: torch.export.Dim("batch", max=24)},)
LAYERS = [
    lambda: nn.Linear(WIDTH, WIDTH),
    lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.ReLU()),
    lambda: nn.LayerNorm(WIDTH),
    lambda: nn.GELU(),
    lambda: Lambda(lambda m, x: x + m.inner(x).tanh(), inner=nn.Linear(WIDTH, WIDTH)),
    lambda: Lambda(lambda _, x: x * x.softmax(1) + x.flip(1)),
]
FAULTS = {
    "always": lambda x, y: y * 1.01,
    "at one row": lambda x, y: y + (1 - min(x.shape[0] - 1, 1)),
    "at the bound": lambda x, y: y + x.shape[0] // 24,
    "on large values": lambda x, y: y + (x.abs().max() > 10),
}
EDITS = {
    "decompose": pt2kit.decompose,
    "float16": lambda program: pt2kit.cast(program, torch.float16),
    "int8": lambda program: pt2kit.quantize(program, randn(64, WIDTH, seed=5)),
    "resize": lambda program: pt2kit.resize(program, {"input:0": 5}),
    "rewrite": lambda program: pt2kit.rewrite(program, "0", lambda x: x.sigmoid() * x),
}
SEEDS = [0, 1, *(pytest.param(seed, marks=pytest.mark.exhaustive) for seed in range(2, 12))]


def random_model(seed):
    torch.manual_seed(seed)
    layers = [build() for build in random.Random(seed).choices(LAYERS, k=3)]
    return nn.Sequential(nn.SiLU(), *layers, nn.Linear(WIDTH, 6)).eval(), (randn(4, WIDTH),)


@pytest.mark.slow
@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("seed", SEEDS)
def test_what_an_edit_writes_passes_every_verb(seed, edit, tmp_path):
    model, args = random_model(seed)
    if edit == "int8":
        need("xnnpack")
    program = pt2kit.export(model, args, dynamic_shapes=SIZES)
    edited, path = EDITS[edit](program), tmp_path / "model.onnx"
    assert pt2kit.compare(program, edited)
    report = pt2kit.lower(edited, need("onnxruntime"), out=path, force=True, search_time=0)
    assert report.ok or edit == "int8", report
    verdicts = [pt2kit.compare(edited, path, outputs_only=True).ok]
    verdicts.append(pt2kit.compare(edited, backend="onnxruntime", outputs_only=True).ok)
    assert verdicts == [report.ok] * 2
    if edit not in ("int8", "resize"):
        assert pt2kit.compare(program, path) and pt2kit.compare(model, edited)


class Faulty(nn.Module):
    """It has the fault only when it is exported."""

    def __init__(self, model, fault):
        super().__init__()
        self.model, self.fault = model, fault

    def forward(self, x):
        y = self.model(x)
        return self.fault(x, y) if torch.compiler.is_exporting() else y


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("seed", SEEDS)
def test_what_one_verb_fails_all_fail(seed, fault):
    (model, args), spoil = random_model(seed), FAULTS[fault]
    program = program_of(model, args, dynamic_shapes=SIZES)
    faulty = Faulty(copy.deepcopy(model), spoil).eval()

    def backend(exported):
        module = exported.module()
        return lambda *xs: torch.utils._pytree.tree_map(lambda y: spoil(xs[0], y), module(*xs))

    wrong = program_of(faulty, args, dynamic_shapes=SIZES)
    verdicts = {
        "programs": pt2kit.compare(program, wrong),
        "outputs only": pt2kit.compare(program, wrong, outputs_only=True),
        "eager": pt2kit.compare(model, wrong),
        "back end": pt2kit.compare(program, backend=backend, search_time=0),
        "lower": pt2kit.lower(program, backend, search_time=0),
        "check": pt2kit.check(faulty, args, dynamic_shapes=SIZES),
    }
    assert [verb for verb, result in verdicts.items() if result] == []
    with pytest.raises(pt2kit.Error, match=r"^(?!the whole program passes)"):
        pt2kit.reproduce(program, backend, fail_regex="no such words")


@pytest.mark.slow
def test_only_the_judge_and_its_metric_decide_what_is_close():
    """No tolerance with a number in it, nor a library's test of closeness, stands elsewhere."""
    source, found = Path(pt2kit.__file__).parent, []
    for path in source.rglob("*.py"):
        place = path.relative_to(source).as_posix()
        # The repair's tracer has a traceable form of `torch.allclose`, for models that call it.
        if re.match(r"_judge/|.*/metrics\.py|.*repair/tracer\.py", place):
            continue
        for node in ast.walk(ast.parse(path.read_bytes())):
            name = ast.unparse(node.func).rpartition(".")[2] if isinstance(node, ast.Call) else ""
            arguments = [*node.args, *(own.value for own in node.keywords)] if name else []
            has_number = any(type(getattr(own, "value", None)) in (int, float) for own in arguments)
            is_limit = name in ("Tolerance", "Criteria") and has_number
            is_test = name in ("allclose", "isclose", "assert_close")
            if is_limit or (is_test and ast.unparse(node.func) != "math.isclose"):
                found.append(f"{place}:{node.lineno}")
    assert found == []
