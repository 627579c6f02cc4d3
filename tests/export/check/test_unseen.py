"""Faults that the example doesn't show: kept state, hidden code, and what a new process lacks."""

import copy
import dataclasses
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.compiler import is_exporting

import pt2kit
from pt2kit.errors import ExportError
from tests.files import needs_torch

X = torch.linspace(0.1, 0.9, 12).view(4, 3)
ROWS = ({0: torch.export.Dim("rows", max=4096)},)
pytestmark = pytest.mark.filterwarnings("ignore:the program is guarded")


def model_of(forward, **state):
    model = type("Model", (nn.Module,), {"forward": forward})().eval()
    vars(model).update(copy.deepcopy(state))
    return model


def kinds(model, **options):
    return {finding.kind for finding in pt2kit.check(model, (X,), **options).findings}


def running_maximum(self, x):
    self.kept = torch.maximum(self.kept, x.max())
    return x / self.kept


def running_minimum(self, x):
    self.kept = torch.minimum(self.kept, x.min())
    return x - self.kept


def outliers(self, x):
    self.kept += (x > 100).sum().item()
    return x / (1 + self.kept)


def maximum_in_a_dict(self, x):
    self.kept["peak"] = max(self.kept["peak"], x.max().item())
    return x / self.kept["peak"]


def history(self, x):
    self.kept.append(1)
    return x * 2 if len(self.kept) > 2000 else x + 0


def one_special_call(self, x):
    self.kept += 1
    return x * 2 if self.kept == 777 else x + 0


def clock(self, x):
    self.kept += 0.5
    return x * 2 if self.kept > 1e4 else x + 0


STATE = [
    (running_maximum, torch.tensor(100.0)),
    (running_minimum, torch.tensor(-100.0)),
    (outliers, 0),
    (maximum_in_a_dict, {"peak": 100.0}),
    (history, []),
    (one_special_call, 0),
    (clock, 0.0),
]


@pytest.mark.parametrize(("forward", "kept"), STATE, ids=lambda v: getattr(v, "__name__", ""))
def test_state_that_the_example_doesnt_move_is_found(forward, kept):
    with pytest.raises(ExportError):
        pt2kit.export(model_of(forward, kept=kept), (X,))


@pytest.mark.parametrize(("forward", "kept"), STATE[:4], ids=lambda v: getattr(v, "__name__", ""))
def test_such_state_becomes_a_buffer(forward, kept):
    model = model_of(forward, kept=kept)
    module = pt2kit.to_module(pt2kit.export(model, (X,), fix=True))
    for x in (X * 1e4, X, X * -1e4, X):
        torch.testing.assert_close(module(x), model(x))


@pytest.mark.slow
def test_state_is_not_forgotten_when_another_fault_on_its_line_is_fixed():
    needs_torch("2.10", "export a forward that keeps a symbolic number")

    def forward(self, x):
        self.kept.append(int(x.max()))
        return x * max(self.kept)

    with pytest.raises(ExportError, match="state-mutation"):
        pt2kit.export(model_of(forward, kept=[5]), (X,), fix=True)


def only_written(self, x):
    self.kept = torch.maximum(self.kept, x.max())
    self.seen += (x > 100).sum().item()
    return x + 1


def cached_by_size(self, x):
    if self.kept.shape != x.shape:
        self.kept = torch.ones_like(x).cumsum(0).to(x)
    return x + self.kept


@pytest.mark.parametrize("forward", [only_written, cached_by_size])
def test_statistics_and_caches_are_no_faults(forward):
    needs_torch("2.10", "export a forward that assigns a tensor to an attribute")
    assert not kinds(model_of(forward, kept=torch.tensor(5.0), seen=0))


def second_condition(self, x):
    if not is_exporting() and x.max() > 5e8:
        x = x.clamp(max=5e8)
    return x + 1


def skipped_clamp(self, x):
    if not is_exporting():
        x = x.clamp(max=5e8)
    return x + 1


def early_return(self, x):
    if is_exporting():
        return x + 1
    if x.max() > 5e8:
        x = x.clamp(max=5e8)
    return x + 1


def some_sizes(self, x):
    rows = x.shape[0]
    if isinstance(rows, int) and rows == 1234:
        return x / rows
    return x + 1


@pytest.mark.slow
@pytest.mark.parametrize("forward", [second_condition, skipped_clamp, early_return, some_sizes])
def test_code_that_a_test_hides_from_the_trace_is_found_and_traced(forward):
    model = model_of(forward)
    assert kinds(model, dynamic_shapes=ROWS) == {"trace-divergence"}
    program = pt2kit.export(model, (X,), dynamic_shapes=ROWS, fix="exact")
    for x in (X, X * 1e10, torch.ones(1234, 3)):
        torch.testing.assert_close(pt2kit.run(program, (x,)), model(x))


def only_a_message(self, x):
    if not is_exporting() and x.max() > 5e8:
        print("large")
    if self.debug and not is_exporting():
        x = x.round()
    if isinstance(self.scale, int) and self.scale > 1:
        x = x * self.scale
    return x + 1


def written_twice(self, x):
    if is_exporting():
        return torch.where(x.max() > 5e8, x / 2, x)
    if x.max() > 5e8:
        return x / 2
    return x + 0


def test_a_test_that_hides_nothing_is_no_fault():
    assert not kinds(model_of(only_a_message, debug=False, scale=2), dynamic_shapes=ROWS)
    assert not kinds(model_of(written_twice), more_inputs=[(X * 1e10,)])


@pytest.mark.slow
def test_a_guard_on_a_float_is_exact():
    model = model_of(lambda _, x: x * len(float(x).hex().rstrip("0p-1")))
    x = torch.tensor([0.5])
    # The real calls must outnumber the made-up ones, which the program refuses.
    program = pt2kit.export(model, (x,), more_inputs=[(x,)] * 3, fix=True)
    assert torch.equal(pt2kit.run(program, (x,)), model(x))
    with pytest.raises(pt2kit.Error, match="holds only if"):
        pt2kit.run(program, (x.nextafter(x + 1),))


@pytest.mark.parametrize("function", [np.sign, np.cbrt, lambda a: np.heaviside(a, a)])
def test_numpys_functions_keep_their_special_values(function):
    model = model_of(lambda _, x: torch.from_numpy(function(x.numpy())))
    program = pt2kit.export(model, (X[0],), fix="exact")
    x = torch.tensor([torch.nan, -8, 0])
    torch.testing.assert_close(pt2kit.run(program, (x,)), model(x), equal_nan=True)


@dataclasses.dataclass
class RegisteredLate:
    scores: torch.Tensor


@dataclasses.dataclass
class RegisteredOnImport:
    scores: torch.Tensor


torch.export.register_dataclass(RegisteredOnImport, serialized_type_name="tests.OnImport")


@pytest.mark.slow
def test_a_class_that_only_this_process_registered_becomes_a_dict(tmp_path):
    torch.export.register_dataclass(RegisteredLate, serialized_type_name="tests.Late")
    model = model_of(lambda _, x: RegisteredLate(x + 1))
    with pytest.raises(ExportError, match="wont-reload"):
        pt2kit.export(model, (X,))
    pt2kit.save(pt2kit.export(model, (X,), fix="exact"), tmp_path / "model.pt2")
    load = "import sys, torch; torch.export.load(sys.argv[1])"
    subprocess.run([sys.executable, "-c", load, tmp_path / "model.pt2"], check=True)


@torch.library.custom_op("unseen::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return x * 2


twice.register_fake(torch.empty_like)


def returns_a_registered_class(_, x):
    return RegisteredOnImport(x + 1)  # fault


def test_an_output_class_that_only_the_users_code_registers():
    model = model_of(returns_a_registered_class)
    (finding,) = pt2kit.check(model, (X,)).findings
    assert (finding.kind, finding.code.endswith("# fault")) == ("wont-reload", True)
    assert "plain tuple or dict" in finding.hint
    result = pt2kit.run(pt2kit.export(model, (X,), fix="exact"), (X,))
    assert type(result) is dict
    assert torch.equal(result["scores"], X + 1)


@pytest.mark.parametrize(
    ("forward", "example"), [(lambda _, x: x, RegisteredOnImport(X)), (lambda _, x: twice(x), X)]
)
def test_the_report_names_the_import_that_a_file_needs(forward, example):
    report = pt2kit.check(model_of(forward), (example,))
    assert report.ok
    assert report.imports == (__name__,)
    assert __name__ in str(report)


class Pooled(nn.Module):
    def __init__(self, **options):
        super().__init__()
        layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 1, **options)

    def forward(self, x, padding):
        return self.encoder(x, src_key_padding_mask=padding).mean(1)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("lengths", [(3, 1), (3, 3)])
def test_the_reference_takes_torchs_fast_paths(lengths):
    args = torch.randn(2, 3, 4), torch.arange(3) >= torch.tensor(lengths)[:, None]
    with torch.no_grad():
        (finding,) = pt2kit.check(Pooled().eval(), args).findings
        assert (finding.module, finding.kind) == ("encoder", "trace-divergence")
        assert "enable_nested_tensor=False" in finding.hint
        assert pt2kit.check(Pooled(enable_nested_tensor=False).eval(), args).ok


def square_only(self, x):
    return x + x.T if x.shape[0] == x.shape[1] else x


def test_sizes_that_are_equal_in_the_example_are_tried_alone():
    shapes = ({0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC},)
    report = pt2kit.check(model_of(square_only), (X[:3],), dynamic_shapes=shapes)
    assert [finding.kind for finding in report.findings] == ["dim-specialized"]
    report = pt2kit.check(model_of(lambda _, x: x + 1), (X[:3],), dynamic_shapes=shapes)
    assert {"with x.shape[0] = 1", "with x.shape[1] = 1"} <= set(report.verified)


def test_sizes_that_the_model_ties_move_together():
    shapes = ({0: torch.export.Dim.DYNAMIC},) * 2
    model = model_of(lambda _, x, y: torch.cat([x, y], 1))
    report = pt2kit.check(model, (X, X + 1), dynamic_shapes=shapes)
    assert report.ok and not report.notes
    assert "with x.shape[0] = 5" in report.verified


def test_a_refusal_at_a_large_size_is_a_fault():
    model = model_of(lambda _, x: x[:500] * 2 if x.shape[0] < 1000 else x[:500])
    report = pt2kit.check(model, (X,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    assert [finding.kind for finding in report.findings] == ["dim-specialized"]


def test_what_wasnt_tried_is_said_in_one_line():
    model = model_of(lambda self, x: x + self.table[: x.shape[0]], table=torch.ones(6, 3))
    (note,) = pt2kit.check(model, (X,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},)).notes
    assert note.startswith("Not compared: x.shape[0] above")


def test_the_users_tolerances_decide():
    model = model_of(lambda _, x: x * 1.001 if is_exporting() else x * 1)
    assert not pt2kit.check(model, (X,)).ok
    assert pt2kit.check(model, (X,), rtol=0.01).ok
    assert pt2kit.export(model, (X,), atol=0.01)
    assert not pt2kit.check(model, (X,), rtol=0, atol=1e-5).ok
