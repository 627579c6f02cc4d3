"""The search, on faults that are planted in stock torch. These need no back end installed."""

import pytest
import torch
from torch import nn

import pt2kit
from pt2kit._errors import InputError, RunError
from pt2kit._report.page.outline import ProgramOutline
from pt2kit._report.page.overlays import add_lowering
from tests.judge.backends.setups import Layer, altering, exported, layers, line_of

aten = torch.ops.aten


def summary(report):
    return [(f.kind, f.module, f.operator) for f in report.findings]


def refusing(target, message="no such kernel"):
    def backend(program):
        graphs = (m.graph for m in program.graph_module.modules() if hasattr(m, "graph"))
        if any(graph.find_nodes(op="call_function", target=target) for graph in graphs):
            raise RuntimeError("conversion failed") from NotImplementedError(message)
        return program.module()

    return backend


def test_a_sound_back_end_costs_one_conversion():
    report = pt2kit.lower(layers(), lambda program: program.module())
    assert report.ok and report.conversions == 1 and report.verified


def test_one_fault_in_twelve_layers_is_one_finding():
    report = pt2kit.lower(layers(12), altering(aten.sin.default, lambda y: y * 1.1))
    (finding,) = report.findings
    assert (finding.kind, finding.operator) == ("wrong", "aten.sin.default")
    assert finding.places == tuple(map(str, range(12)))
    assert finding.line == line_of(Layer, ".sin()") and report.conversions <= 8


def test_a_wrong_operator_is_found_behind_a_refused_one():
    def backend(program):
        refusing(aten.sigmoid.default)(program)
        return altering(aten.sin.default, torch.neg)(program)

    report = pt2kit.lower(layers(), backend)
    assert summary(report) == [
        ("wrong", "0", "aten.sin.default"),
        ("refused", "0", "aten.sigmoid.default"),
    ]
    refusal = report.findings[1]
    assert "no such kernel" in refusal.message and "conversion failed" in refusal.error


def test_a_fusion_is_found_in_every_layer():
    def is_fused(node):
        return node.args[0].target is aten.sin.default

    (finding,) = pt2kit.lower(
        layers(), altering(aten.sigmoid.default, torch.neg, is_fused)
    ).findings
    assert finding.operator == "aten.sin.default + aten.sigmoid.default"
    assert finding.places == ("0", "1", "2")


def test_a_node_that_fails_only_alone_is_not_blamed():
    def is_alone(node):
        return node.args[0].op == "placeholder"

    def backend(program):
        nodes = program.graph.find_nodes(op="call_function", target=aten.sin.default)
        if any(map(is_alone, nodes)):
            raise NotImplementedError("only after a linear")
        return refusing(aten.add.Tensor)(program)

    assert summary(pt2kit.lower(layers(), backend)) == [("refused", "0", "aten.add.Tensor")]


def test_a_fault_at_another_size_is_found():
    program = layers(dynamic_shapes=({0: torch.export.Dim("batch")},))
    backend = altering(aten.sin.default, lambda y: -y if len(y) == 1 else y)
    (finding,) = pt2kit.lower(program, backend).findings
    assert finding.operator == "aten.sin.default" and "input:0 = 1" in finding.message


def test_a_fault_that_only_a_dataset_shows():
    backend = altering(aten.linear.default, lambda y: y.clamp(-50, 50))
    rows = torch.randn(20, 8)
    assert "20 samples" in pt2kit.lower(layers(), backend, dataset=rows).verified[-1]
    rows[13] *= 1000
    (finding,) = pt2kit.lower(layers(), backend, dataset=iter(rows)).findings
    assert finding.operator == "aten.linear.default" and "samples 12 to 15" in finding.message


class Noisy(nn.Module):
    def forward(self, x):
        return (x + torch.randn_like(x)).sin()


def test_a_fault_after_a_random_node_is_found():
    report = pt2kit.lower(
        exported(Noisy(), (torch.randn(4),)), altering(aten.sin.default, torch.neg)
    )
    assert summary(report) == [("wrong", "", "aten.sin.default")]


class Nested(nn.Module):
    def forward(self, x):
        with torch.no_grad():
            x = torch.hypot(x, x + 1)
        return torch.cond(x.sum() > 0, lambda y: torch.hypot(y, y * 2) - 1, torch.cos, (x,))


@pytest.mark.slow
def test_nodes_in_blocks_and_branches_are_found_and_fixed():
    sizes = ({0: torch.export.Dim("n")},)
    program = exported(Nested(), (torch.randn(4),), dynamic_shapes=sizes)
    refuses = [refusing(aten.hypot.default), refusing(torch.ops.prims.hypot.default)]

    def backend(program):
        return [refuse(program) for refuse in refuses][-1]

    report = pt2kit.lower(program, backend, fix=True)
    assert report.ok and [fix.form for fix in report.fixes] == ["sqrt(x * x + y * y)"] * 2
    x = torch.randn(7)
    torch.testing.assert_close(pt2kit.run(report.program, x), Nested()(x))


def test_a_back_end_that_ignores_its_program_gets_no_culprit():
    (finding,) = pt2kit.lower(layers(), lambda _: torch.tanh).findings
    assert (finding.module, finding.operator) == ("", "") and "can't say where" in finding.message


def test_a_lost_output_is_a_finding():
    (finding,) = pt2kit.lower(layers(), lambda _: lambda x: ()).findings
    assert finding.kind == "wrong" and "missing" in finding.message


def test_compare_raises_on_a_refusal_with_its_place():
    with pytest.raises(RunError, match=r"(?s)no such kernel.*aten\.sin\.default in '0'"):
        pt2kit.compare(layers(), backend=refusing(aten.sin.default))


def test_the_page_marks_the_finding():
    report = pt2kit.lower(program := layers(), refusing(aten.sin.default, "<b>no</b>"))
    add_lowering(outline := ProgramOutline(program), report)
    page = outline.page
    (note,) = page.notes
    assert (page.kind, page.ok, page.focus, note.mark) == ("lower", False, "0", "refused")
    assert "<b>no</b>" in note.text and "<b>no</b>" not in pt2kit.view(program, report).html


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backend": "onnxruntme"}, "Did you mean 'onnxruntime'"),
        ({"backend": 3}, "not a back end"),
        ({"backend": "aoti", "out": "model.onnx"}, "makes a .pt2 file"),
        ({"backend": "aoti", "out": "absent/model.pt2"}, "folder doesn't exist"),
        ({"backend": "aoti", "force": True}, "no file to force"),
        ({"backend": print, "out": "model.onnx"}, "only a built-in"),
        ({"backend": lambda _: None}, "can't be called"),
        ({"backend": lambda program: program.modul()}, "fails even on"),
        ({"backend": print, "args": torch.zeros(3)}, "must have shape"),
    ],
)
def test_bad_usage_is_no_finding(options, message):
    with pytest.raises(InputError, match=message):
        pt2kit.lower(layers(), **options)


def test_the_archive_is_not_overwritten(convnet_file):
    with pytest.raises(InputError, match="also the input"):
        pt2kit.lower(convnet_file, "aoti", out=convnet_file)


def test_the_verdict_comes_before_the_search_which_has_a_time_limit():
    events = []

    def backend(program):
        events.append("conversion")
        return altering(aten.sin.default, torch.neg)(program)

    report = pt2kit.lower(layers(), backend, on_verdict=lambda result: events.append(result.ok))
    assert events[:3] == ["conversion", False, "conversion"] and report.findings[0].operator
    hurried = pt2kit.lower(layers(), backend, search_time=0)
    assert (hurried.ok, hurried.conversions) == (False, 1)
    assert "time ran out" in hurried.findings[0].message
    assert "--search-time" in hurried.findings[0].hint


def test_reducing_takes_the_users_tolerance():
    backend = altering(aten.sin.default, lambda y: y * (1 + 2e-5))
    with pytest.raises(InputError, match="passes"):
        pt2kit.reproduce(layers(), backend)
    (node,) = pt2kit.reproduce(layers(), backend, rtol=1e-6).remaining
    assert node.operator == "aten.sin.default"
