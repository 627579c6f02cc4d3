import json
import webbrowser
from pathlib import Path

import pytest
import torch
from torch import nn

import pt2kit
from pt2kit._report.page.outline import MOST_CHILDREN
from pt2kit._runtime.inputs import flat_inputs
from pt2kit._runtime.probes.profile import profile
from tests import zoo
from tests.files import ARCHIVES, READABLE, in_new_process, program_of
from tests.models import Lambda, randn
from tests.report.page.pages import data_of, items_of, long_archive, walk


def labels(item):
    return [child["label"] for child in item["children"]]


def test_repeated_blocks_are_folded(language):
    root = data_of(pt2kit.view(language))["root"]
    fold = next(item for item in root["children"] if item["kind"] == "fold")
    assert labels(fold) == ["layers.0", "layers.1", "layers.2"]
    assert fold["metrics"]["flops"] == 3 * fold["children"][0]["metrics"]["flops"]


def test_unlike_blocks_are_not_folded():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 2), nn.ReLU())
    root = data_of(pt2kit.view(program_of(model, (randn(1, 4),))))["root"]
    assert labels(root) == ["input", "0\N{EN DASH}1", "2", "3", "output"]


def test_figures_agree_with_inspect_and_a_tie_counts_once(language):
    items, summary = items_of(pt2kit.view(language)), pt2kit.inspect(language)
    assert items[""]["metrics"]["parameters"] == summary.parameters
    for module in summary.modules:
        metrics = items[module.path]["metrics"]
        assert (metrics["parameters"], metrics.get("flops", 0)) == (module.parameters, module.flops)


def test_every_key_is_an_address_of_the_shape_shown(convnet):
    page = data_of(pt2kit.view(convnet))
    boxes = [i for i in walk(page["root"]) if i["key"] and i["kind"] in ("module", "node", "input")]
    specs = pt2kit.shapes(convnet, select=[box["key"] for box in boxes])
    assert "blocks.0.relu@1" in specs
    for box in boxes:
        assert page["specs"][page["values"][box["makes"][0]][1]]["text"] == str(specs[box["key"]])


def test_a_module_has_the_line_that_calls_it(language):
    view = pt2kit.view(language)
    source = data_of(view)["sources"][items_of(view)["layers.1.attn"]["source"]]
    assert source["code"] == "x = x + self.attn(self.norm(x))"
    assert source["place"].startswith("models.py:")
    assert str(Path(__file__).parents[2]) not in json.dumps(data_of(view))


@pytest.mark.parametrize("name", READABLE)
def test_each_node_of_every_reference_archive_is_drawn_once(name):
    program = pt2kit.load(ARCHIVES / name)
    items = list(walk(data_of(pt2kit.view(program))["root"]))
    steps = [s for s in program.flow.steps if not s.control or s.control.kind != "block"]
    assert sum(item["kind"] == "node" for item in items) == len(steps)
    assert len({item["key"] for item in items}) == len(items)


@pytest.mark.parametrize("name", [n for n in READABLE if n.startswith(("torch-2.6", "torch-2.13"))])
def test_every_captured_tensor_and_timed_node_has_a_box(name):
    program = pt2kit.load(ARCHIVES / name)
    trace = pt2kit.capture(program, select=["**", "%*", "input:*", "output:*"])
    view = pt2kit.view(program, trace)
    keys = [key for key, _ in data_of(view)["tensors"]]
    assert len(keys) == len(trace.activations)
    assert set(keys) <= items_of(view).keys()

    timed = profile(program, flat_inputs(program), "", None)
    total = items_of(pt2kit.view(program, timed))[""]["metrics"]["time"]
    assert 0 < total <= timed.milliseconds * 1.0001


def test_a_module_is_coloured_by_the_gradient_of_its_output(language):
    picks = ["layers.0.attn#in0", "layers.0.attn#probs", "layers.0.attn"]
    trace = pt2kit.capture(language, select=picks, grad_of=lambda out: out["logits"].sum())
    shown = items_of(pt2kit.view(language, trace))["layers.0.attn"]["metrics"]["gradient"]
    assert shown == pytest.approx(trace.gradients["layers.0.attn"].norm().item())


def test_a_no_grad_block_is_drawn_in_line():
    def forward(model, x):
        with torch.no_grad():
            y = model.inner(x)
        return y + x

    items = items_of(pt2kit.view(program_of(Lambda(forward, inner=nn.Tanh()), (randn(2),))))
    assert labels(items[""])[1:] == ["inner", "add", "output"]
    assert "set_grad_enabled(False" in dict(items["inner"]["children"][0]["arguments"])["(inside)"]


@pytest.mark.parametrize("nested", [False, True])
def test_no_box_opens_on_too_many(nested):
    items = items_of(pt2kit.view(long_archive(12_000, nested=nested))).values()
    assert max(len(item.get("children", ())) for item in items) <= MOST_CHILDREN + 2
    assert sum(item["kind"] == "node" for item in items) == 12_001


def test_a_real_model_makes_a_small_page(real):
    assert len(pt2kit.view(zoo.archive(real)).html.encode()) < 1_500_000


def test_the_command_needs_no_torch(convnet_file, tmp_path):
    code = """
import sys
from pt2kit._cli import pt2
pt2(["view", sys.argv[1], "-o", "page.html"], standalone_mode=False)
print(sorted({"torch", "numpy", "rich"} & set(sys.modules)))
"""
    assert in_new_process(code, convnet_file, cwd=tmp_path).splitlines() == ["page.html", "[]"]
    assert "Chris Pettitt" in (tmp_path / "page.html").read_text(encoding="utf-8")


def test_the_command_opens_a_browser_unless_told_where_to_write(
    pt2, convnet_file, tmp_path, monkeypatch
):
    opened = []
    monkeypatch.setenv("BROWSER", "any")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr(webbrowser, "open", lambda url: opened.append(url) or True)
    assert pt2("view", convnet_file, "-o", "a.html", "--json") == {
        "path": "a.html",
        "opened": False,
    }
    path = Path(pt2("view", convnet_file, "--json")["path"])
    assert opened == [path.as_uri()]
    assert path.read_bytes() == (tmp_path / "a.html").read_bytes()


def test_bad_input_names_the_way_out(pt2, convnet, convnet_file, language):
    trace = pt2kit.capture(language)
    for arguments, message in [
        ((convnet, trace), "another program"),
        ((trace,), r"view\(program, result\)"),
        ((convnet, {}), "can't show a dict"),
        ((nn.ReLU(),), "torch.export.export"),
    ]:
        with pytest.raises(pt2kit.Error, match=message):
            pt2kit.view(*arguments)
    assert "also the input" in pt2("view", convnet_file, "-o", convnet_file, status=2)
    assert "folder doesn't exist" in pt2("view", convnet_file, "-o", "no/a.html", status=2)
    assert "missing.pt2" in pt2("view", "missing.pt2", status=2)
