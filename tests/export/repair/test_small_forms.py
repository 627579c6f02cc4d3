"""Small faults: each has its line, a hint that works, and an exact repair where one exists."""

import functools
import linecache
import math
import warnings

import pytest
import torch
from torch import nn
from torch.export import Dim

import pt2kit
from pt2kit.errors import ExportError, InputError
from tests.cases.export_faults import Case
from tests.export.repair.test_control_flow import ROWS, assert_exact, of_lengths
from tests.export.repair.test_repair import export
from tests.files import needs_torch

pytestmark = pytest.mark.slow


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.layer, self.function = nn.Linear(4, 4), function

    def forward(self, x):
        return self.function(self, x)


def converts(self, x):
    return self.layer.to(x.dtype)(x)  # fault


def returns_its_input(self, x):
    return torch.cond(x.norm() > 3, lambda t: t / 2, lambda t: t, (x,))  # fault


def returns_a_copy(self, x):
    return torch.cond(x.norm() > 3, lambda t: t / 2, lambda t: t.clone(), (x,))


def decayed(x, step):
    start = (torch.tensor(0), torch.zeros(4), torch.zeros_like(x))
    return torch.while_loop(lambda at, *_: at < x.shape[0], step, start)[2]


def writes_a_row(self, x):
    def step(at, carry, written):
        row = at.item()
        carry = carry * 0.5 + x[row]
        written = written.clone()
        written[row] = carry  # fault
        return at + 1, carry, written

    x = self.layer(x)
    return decayed(x, step)


def copies_a_row(self, x):
    def step(at, carry, written):
        carry = carry * 0.5 + x.index_select(0, at[None])[0]
        return at + 1, carry, written.index_copy(0, at[None], carry[None])

    x = self.layer(x)
    return decayed(x, step)


@pytest.mark.parametrize(
    ("faulty", "words", "followed"),
    [
        (converts, "before exporting", lambda self, x: self.layer(x)),
        (returns_its_input, "t.clone()", returns_a_copy),
        (writes_a_row, "index_copy", copies_a_row),
    ],
)
def test_the_line_the_hint_and_the_repair(faulty, words, followed):
    needs_torch("2.13", "fail in these ways")
    x = torch.randn(3, 4)
    (finding,) = pt2kit.check(Calls(faulty).eval(), (x,)).findings
    assert linecache.getline(finding.file, finding.line).endswith("# fault\n")
    assert words in finding.hint
    assert pt2kit.check(Calls(followed).eval(), (x,)).ok
    assert_exact(Calls(faulty), x, [x / 100, x * 100])


def test_a_wrapped_forward():
    model, x = nn.Linear(4, 4).eval(), torch.randn(3, 4)
    wrapper = lambda module, *args, **kwargs: nn.Linear.forward(module, *args, **kwargs)  # noqa: E731
    model.forward = functools.update_wrapper(functools.partial(wrapper, model), wrapper)
    (finding,) = pt2kit.check(model, (), {"input": x}).findings
    assert "del model.forward" in finding.hint
    assert finding.code.startswith("model.forward = ")
    exported, _ = export(Case(model, (), {"input": x}))
    torch.testing.assert_close(exported.module()(input=x * 2), model(x * 2))
    del model.forward
    assert pt2kit.check(model, (), {"input": x}).ok


class Projects(nn.Linear):
    pass


def test_a_scripted_model_is_told_what_works():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        scripted, x = torch.jit.script(Projects(4, 4).eval()), torch.randn(3, 4)
    (finding,) = pt2kit.check(scripted, (x,)).findings
    assert "load_state_dict" in finding.hint
    assert "torch.jit.script(" in finding.code
    model = nn.Linear(4, 4).eval()
    model.load_state_dict(scripted.state_dict())
    torch.testing.assert_close(pt2kit.run(pt2kit.export(model, (x,)), (x,)), scripted(x))


class Decodes(nn.Module):
    def __init__(self):
        super().__init__()
        self.decoder = nn.TransformerDecoder(nn.TransformerDecoderLayer(4, 2, 8), 1)

    def forward(self, x):
        later = torch.full((x.shape[0], x.shape[0]), float("-inf")).triu(1)
        return self.decoder(x[:, None], x[:, None], tgt_mask=later)


def test_a_mask_is_not_inspected():
    assert_exact(Decodes(), torch.randn(5, 4), of_lengths(2, 9), ({0: Dim("n", min=2, max=16)},))


def test_an_encoder_gives_the_fast_paths_zeros():
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    model = nn.TransformerEncoder(layer, 1, nn.LayerNorm(4)).eval().requires_grad_(False)
    x, ends = torch.randn(2, 4, 4), torch.arange(4) >= torch.tensor([[4], [2]])
    exported, _ = export(Case(model, (x,), {"src_key_padding_mask": ends}))
    for padding in (ends, ends.flip(0), ends.flip(1)):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            expected = model(x, src_key_padding_mask=padding)
        torch.testing.assert_close(exported.module()(x, src_key_padding_mask=padding), expected)


class Schedule:
    def __init__(self):
        self.rates, self.index = torch.linspace(1, 2, 40), None

    def step(self, x):
        if self.index is None:
            self.index = 3
        self.index += 1
        return x * self.rates[self.index]


def stepping():
    model = Calls(lambda self, x: self.schedule.step(x))
    model.schedule = Schedule()
    return model.eval()


def test_a_helpers_counter_that_the_first_call_starts():
    needs_torch("2.13", "index by a number of unknown sign")
    x, model = torch.randn(2, 4), stepping()
    module = export(Case(stepping(), (x,)))[0].module()
    for _ in range(5):
        torch.testing.assert_close(module(x), model(x))


def test_a_first_call_and_later_ones_draw_as_the_model_does():
    needs_torch("2.13", "index by a number of unknown sign")

    def noisy():
        model = stepping()
        model.function = lambda self, x: self.schedule.step(x) + torch.randn_like(x)
        return model

    x, results = torch.randn(2, 4), []
    for module in (export(Case(noisy(), (x,)))[0].module(), noisy()):
        torch.manual_seed(0)
        results.append([module(x) for _ in range(3)])
    torch.testing.assert_close(*results)


class Pairs(nn.Module):
    def forward(self, x, mask, table):
        return (x * mask[..., None]).sum(1) + table.sum()


def call(rows, length):
    return torch.randn(rows, length, 4), torch.ones(rows, length), torch.ones(3)


def test_sizes_are_inferred_from_calls():
    model, more = Pairs().eval(), [call(3, 7), call(5, 7)]
    program = pt2kit.export(model, call(3, 3), dynamic_shapes="infer", more_inputs=more)
    x, mask, table = (own.spec.shape for own in program.inputs)
    assert (x[:2], x[2], table) == (mask, 4, (3,))
    assert x[0] != x[1]
    unseen = call(9, 2)
    torch.testing.assert_close(pt2kit.run(program, unseen), model(*unseen))


@pytest.mark.parametrize(
    ("shapes", "more", "words"),
    [
        ("infer", [], "more_inputs"),
        ("auto", [call(2, 2)], "'infer'"),
        ("infer", [call(2, 2)[:2]], "another form"),
    ],
)
def test_what_cannot_be_inferred(shapes, more, words):
    with pytest.raises(InputError, match=words):
        pt2kit.check(Pairs().eval(), call(3, 3), dynamic_shapes=shapes, more_inputs=more)


def test_a_program_that_fixes_a_dynamic_size_is_a_failure():
    model = Calls(lambda self, x: x + torch.ones(5, 4)).eval()
    with pytest.raises(ExportError, match=r"fixes the size x.shape\[0\]"):
        pt2kit.export(model, (torch.randn(5, 4),), dynamic_shapes=ROWS, fix=True)


def looks_up_a_float(self, x):
    return x * math.erf(x.mean().item())


def test_a_program_that_refuses_most_trials_is_a_failure():
    with pytest.raises(ExportError, match="refuses 2 of 3 trials"):
        pt2kit.export(Calls(looks_up_a_float).eval(), (torch.randn(5, 4),), fix=True)


def counts_in_python(self, x):
    return x * [1, 2, 3, 4, 5, 6][(x[:, 0] > 100).nonzero().shape[0]]


def test_a_guard_on_a_count_names_its_line_in_stock_torch():
    exported, _ = export(Case(Calls(counts_in_python).eval(), (torch.randn(5, 4),)))
    with pytest.raises(RuntimeError, match=r"nonzero\(\).* \(test_small_forms.py:\d+\)"):
        exported.module()(torch.full((5, 4), 200.0))


class Batch:
    def __init__(self, x):
        self.x = x


def test_the_report_shows_a_changed_call():
    _, report = export(Case(Calls(lambda self, batch: batch.x + 1).eval(), (Batch(torch.ones(2)),)))
    assert "Call it as program({'x': tensor})." in report.notes


def rounds_up(self, x):
    length = int(math.ceil(x.shape[0] / 8) * 8)
    return nn.functional.pad(x, (0, 0, 0, length - x.shape[0])).view(-1, 8, 4).mean(1)


def test_a_size_is_rounded_up():
    needs_torch("2.13", "view a length that was rounded")
    assert_exact(Calls(rounds_up), torch.randn(12, 4), of_lengths(1, 8, 9, 16, 17), ROWS)


def adds_an_entry(self, batch):
    batch["y"] = self.layer(batch["x"])
    return batch


def test_an_input_dict_is_repaired_only_if_its_new_entries_are_returned():
    model, x = Calls(adds_an_entry).eval(), torch.randn(3, 4)
    exported, _ = export(Case(model, ({"x": x},)))
    torch.testing.assert_close(exported.module()({"x": -x}), model({"x": -x}))
    hides_it = Calls(lambda self, batch: adds_an_entry(self, batch)["y"] + 1).eval()
    with pytest.raises(ExportError, match="list or dict of its caller's"):
        pt2kit.export(hides_it, ({"x": x},), fix=True)


def looks_up_a_key(self, x):
    (key,) = (x.amax()[None] > 100).long().tolist()
    return x * {0: 2, 1: 3}[key]


def test_a_key_from_a_tensor_is_guarded():
    model, x = Calls(looks_up_a_key).eval(), torch.randn(3, 4)
    (finding,) = pt2kit.check(model, (x,)).findings
    assert "torch.tensor([2, 3])[key]" in finding.hint
    followed = Calls(lambda self, x: x * torch.tensor([2, 3])[(x.amax()[None] > 100).long()])
    assert pt2kit.check(followed.eval(), (x,)).ok
    module = export(Case(model, (x,)))[0].module()
    torch.testing.assert_close(module(-x), -2 * x)
    with pytest.raises(RuntimeError, match=r"\[key\].* \(test_small_forms.py:\d+\)"):
        module(x + 200)


def asks_twice(self, x):
    is_ragged = x.shape[0] % 4 != 0
    if is_ragged:
        x = x + 1
    if is_ragged:
        x = x * 2
    return x[: x.shape[0] // 4 * 4] + x


def test_one_condition_on_a_size_is_one_finding():
    shapes = ({0: Dim("rows")},)
    report = pt2kit.check(Calls(asks_twice).eval(), (torch.randn(8, 4),), dynamic_shapes=shapes)
    (finding,) = report.findings
    assert "rows % 4 == 0" in finding.message


def symmetrises(self, x):
    return x + x.T if x.shape[0] == x.shape[1] else x


def adds_its_table(self, x):
    if x.shape[0] != 4:
        x = x * 2
    else:
        x.add_(self.layer.weight.detach()[:, :1])
    return x + torch.arange(x.shape[0])[:, None]


@pytest.mark.parametrize(("function", "shape"), [(symmetrises, (5, 5)), (adds_its_table, (4, 3))])
def test_an_arm_that_holds_only_for_equal_sizes(function, shape):
    needs_torch("2.13", "trace a block that uses an outer size")
    others = [torch.randn(own) for own in ((2, 2), (4, 4), (4, 7), (6, 3))]
    model = Calls(lambda self, x: function(self, x + 1))
    assert_exact(model, torch.randn(shape), others, ({0: Dim.DYNAMIC, 1: Dim.DYNAMIC},))


def may_add_a_term(self, x):
    term = 0
    if x.sum() > 0:
        term = self.layer(x)
    return x + term


def test_a_value_that_is_a_number_after_one_arm():
    needs_torch("2.13", "trace a block that uses an outer size")
    x = torch.rand(3, 4)
    assert_exact(Calls(may_add_a_term), x, [-x, torch.rand(5, 4), -torch.rand(2, 4)], ROWS)


def asks_in_order(self, x):
    kept = x[x > 1]
    if kept.numel() > 0 and kept.max() > 2:
        x = x / 2
    return x


def test_an_operand_runs_only_if_python_would_run_it():
    needs_torch("2.13", "trace a block that uses an outer size")
    x = torch.linspace(-3, 3, 12).view(3, 4)
    assert_exact(Calls(asks_in_order), x, [x / 2, x / 9])


class Solver:
    def __init__(self):
        self.outputs, self.order, self.index = [None, None], 0, 0

    def step(self, x):
        is_last = self.index == 4 and self.outputs is not None
        self.outputs[0], self.outputs[1] = self.outputs[1], x.sin()
        if self.order < 1 or is_last:
            x = x + self.outputs[1]
        else:
            x = x + 2 * self.outputs[1] - self.outputs[0]
        if self.order < 2:
            self.order += 1
        self.index += 1
        return x


def test_a_solvers_history():
    needs_torch("2.13", "trace a block that uses an outer size")

    def build():
        model = stepping()
        model.schedule = Solver()
        return model

    module, model = export(Case(build(), (torch.randn(2, 4),)), "exact")[0].module(), build()
    for x in torch.randn(7, 2, 4):
        torch.testing.assert_close(module(x), model(x))


def unpads(self, x):
    padding, x = (4 - x.shape[0] % 4) % 4, x.T[..., None].repeat(1, 1, 2)
    if padding > 0:
        x = nn.functional.pad(x, (0, 0, 0, padding))
    return x.cumsum(1)[:, : x.shape[1] - padding]


def test_a_slice_that_undoes_padding():
    needs_torch("2.13", "slice by a remainder")
    assert_exact(Calls(unpads), torch.randn(8, 4), of_lengths(2, 5, 11), ROWS)


def gives_up_on_long_inputs(self, x):
    while x.shape[0] > 40:
        x = x[::2]
    return x + 1


def test_a_guard_on_a_size_names_its_line_in_stock_torch():
    needs_torch("2.9", "record guards")
    case = Case(Calls(gives_up_on_long_inputs).eval(), (torch.randn(5, 4),), dynamic_shapes=ROWS)
    exported, _ = export(case)
    line = gives_up_on_long_inputs.__code__.co_firstlineno + 1
    with pytest.raises(AssertionError, match=rf"test_small_forms.py:{line}.*x.size\(\)\[0\] <= 40"):
        exported.module()(torch.ones(41, 4))
    with pytest.raises(InputError, match=r"x.shape\[0\] <= 40"):
        pt2kit.run(exported, (torch.ones(41, 4),))
