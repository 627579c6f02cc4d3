"""Each kind of page beside its command's JSON, and at the widths of a notebook."""

import base64
import io
import json
import re
import shlex
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from playwright.sync_api import expect
from torch import nn

import pt2kit
from tests import models, pretrained
from tests.files import program_of
from tests.models import Lambda, randn
from tests.report.page.pages import address, box, data_of, search
from tests.report.page.test_results import FAULTY_SCRIPT

pytestmark = pytest.mark.browser
PAGE = Path("page.html")
WIDTHS = (520, 720, 1024)
UNITS = {"K": 1e3, "M": 1e6, "µs": 1e-3, "ms": 1, "s": 1e3, "dB": 1, "B": 1, "kB": 1e3, "": 1}
# What is wrong with the layout: a number on two lines, text over text or cut, a page too wide.
FLAWS = r"""() => {
  const flaws = [], pieces = [];
  const clip = (rect, element) => {
    let { left, right, top, bottom } = rect;
    for (let outer = element; outer; outer = outer.parentElement) {
      if (getComputedStyle(outer).overflowX === "visible") continue;
      const edge = outer.getBoundingClientRect();
      [left, top] = [Math.max(left, edge.left), Math.max(top, edge.top)];
      [right, bottom] = [Math.min(right, edge.right), Math.min(bottom, edge.bottom)];
    }
    return { left, right, top, bottom };
  };
  const walker = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
  for (let node; (node = walker.nextNode()); ) {
    const element = node.parentElement, range = new Range();
    if (!element.checkVisibility() || element.closest("script, title")) continue;
    for (const number of node.data.matchAll(/(?<![\w.])-?\d[\d,]*(\.\d+)?(e[-+]?\d+)?%?/g)) {
      range.setStart(node, number.index);
      range.setEnd(node, number.index + number[0].replace(/,$/, "").length);
      const rects = [...range.getClientRects()].filter((rect) => rect.width);
      if (rects.some((rect) => rect.top >= rects[0].bottom - 2)) flaws.push(`broken ${number[0]}`);
      if (element.closest(".panel") && rects[0]?.right > innerWidth) flaws.push(`cut ${number[0]}`);
    }
    range.selectNodeContents(node);
    // On a wide page the graph is a layer of its own, under the legend and the buttons.
    const layer = innerWidth > 1000 && Boolean(element.closest(".graph"));
    for (const rect of range.getClientRects()) {
      pieces.push({ node, layer, ...clip(rect, element) });
    }
  }
  for (const [i, a] of pieces.entries()) for (const b of pieces.slice(0, i)) {
    const across = Math.min(a.right, b.right) - Math.max(a.left, b.left);
    const down = Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top);
    if (a.node !== b.node && a.layer === b.layer && across > 2 && down > 4) {
      flaws.push(`${a.node.data} over ${b.node.data}`);
    }
  }
  for (const own of document.querySelectorAll(".verdict, .readout, .leaf, .notes span")) {
    const isCut = own.scrollWidth > own.clientWidth + 1 || own.scrollHeight > own.clientHeight + 2;
    if (own.clientWidth && isCut) flaws.push(`cut ${own.textContent}`);
  }
  if (document.documentElement.scrollWidth > innerWidth) flaws.push("too wide");
  return flaws;
}"""


def value_of(text):
    number, unit = re.fullmatch(r"(-?[\d.,]+(?:e-?\d+)?) ?(\D*)", text).groups()
    return float(number.replace(",", "")) * UNITS[unit]


def shown(value):
    """A page gives three digits, or two beside an exponent."""
    return pytest.approx(value, rel=0.006 if 1e-3 <= abs(value) < 1e5 else 0.05)


def figures(page):
    cells = page.locator(".panel dl:not(:has(.mono)) > *").all_text_contents()
    return dict(zip(cells[::2], cells[1::2], strict=True))


def go(page, link):
    page.evaluate(
        """(link) => new Promise((done) => {
          if (decodeURIComponent(location.hash) === `#${link}`) return done();
          addEventListener("hashchange", () => done(), { once: true });
          location.hash = encodeURIComponent(link);
        })""",
        link,
    )
    assert page.get_by_role("alert").count() == 0


def assert_fits(page):
    for width in WIDTHS:
        page.set_viewport_size({"width": width, "height": 680})
        assert (width, page.evaluate(FLAWS)) == (width, [])


def assert_no_folders(tmp_path):
    data = json.dumps(data_of(SimpleNamespace(html=PAGE.read_text("utf-8"))))
    assert str(tmp_path.parent) not in data


@pytest.mark.slow
def test_the_check_of_the_layout_sees_flaws(visit, convnet):
    page = visit(pt2kit.view(convnet), "#head")
    page.locator(".panel dd").first.evaluate("own => own.style.width = '1px'")
    page.locator(".panel h2").evaluate("own => own.style.position = 'absolute'")
    page.locator(".panel .type").evaluate(
        "own => { own.className = 'leaf'; own.style.width = '9px' }"
    )
    flaws = " ".join(page.evaluate(FLAWS))
    assert "broken" in flaws and " over " in flaws and "cut Linear" in flaws


@pytest.mark.slow
def test_view(pt2, visit, language_file):
    model, _ = models.language_model()
    report = pt2("inspect", language_file, "--json")
    pt2("view", language_file, "-o", PAGE)
    page = visit(PAGE)
    assert value_of(figures(page)["parameters"]) == shown(report["parameters"])
    assert value_of(figures(page)["FLOPs at export"]) == shown(report["flops"])
    assert_fits(page)
    for path in ("layers.1", "layers.2.attn.qkv", "head"):
        go(page, path)
        expected = sum(weight.numel() for weight in model.get_submodule(path).parameters())
        assert value_of(figures(page)["parameters"]) == shown(expected)
    go(page, "layers")
    expect(address(page)).to_have_text("layers.0")


@pytest.mark.slow
def test_capture(pt2, visit, language_file, tmp_path):
    picks = ("--select", "layers.1.**", "--select", "head#in0", "--select", "layers.0.attn#probs")
    options = ("--grad", "logits[:,-1,argmax]", "--html", PAGE, "--json")
    rows = pt2("capture", language_file, *picks, *options)["rows"]
    page = visit(PAGE)
    assert figures(page)["objective"] == "logits[:,-1,argmax]"
    for row in rows:
        go(page, row["address"])
        name = "largest gradient norm inside" if "#" in row["address"] else "gradient norm"
        assert value_of(figures(page)[name]) == shown(row["grad_norm"])
        ends = page.locator(".panel .ends").first.locator("span").all_text_contents()
        found = [value_of(text.removeprefix("mean ")) for text in ends]
        assert found == [shown(row[key]) for key in ("min", "mean", "max")]
        expect(page.locator(".panel section .mono").first).to_have_text(
            f"{row['dtype']}{row['shape']}"
        )
    expect(page.locator('.box[data-key="head"] > .figure')).to_contain_text("max ")
    assert_fits(page)
    assert_no_folders(tmp_path)


@pytest.mark.slow
def test_profile(pt2, visit, convnet_file, tmp_path):
    report = pt2("run", convnet_file, "--profile", "--html", PAGE, "--json")
    page = visit(PAGE)
    assert value_of(figures(page)["time"]) == shown(report["milliseconds"])
    once = [cost for cost in report["modules"] if not cost["name"].endswith("relu")]
    for cost in (*report["nodes"][:3], *once):
        go(page, cost["name"])
        assert value_of(figures(page)["time"]) == shown(cost["milliseconds"])
    page.get_by_role("button", name="Modules").press("Enter")
    expect(page.locator(".notes .label")).to_have_text([c["name"] for c in report["modules"]])
    assert_fits(page)
    assert_no_folders(tmp_path)


@pytest.mark.slow
def test_compare(pt2, visit, convnet_file, tmp_path):
    model, args = models.convnet()
    model.blocks[0].relu = nn.GELU()
    pt2kit.save(program_of(model, args), "new.pt2")
    report = pt2("compare", convnet_file, "new.pt2", "--html", PAGE, "--json", status=1)
    page = visit(PAGE)
    rows = [row for row in report["rows"] if row["kind"] == "activation" and row["max_abs"]]
    assert len(rows) > 3
    for row in rows:
        go(page, row["address"])
        table = page.locator(".panel table").first
        for name, key in (("max absolute", "max_abs"), ("max relative", "max_rel")):
            cells = table.locator("tr", has_text=name).locator("td").all_text_contents()
            sides = [row["own"], row] if row["own"] else [row]
            assert list(map(value_of, cells)) == [shown(side[key]) for side in sides]
        assert value_of(figures(page)["error"]) == shown(row["max_rel"])
    go(page, "blocks.0")
    inside = max(row["own"]["max_rel"] for row in rows if row["own"] and "s.0" in row["address"])
    (own,) = (text for name, text in figures(page).items() if "own error" in name)
    assert value_of(own) == shown(inside)
    assert_fits(page)
    assert_no_folders(tmp_path)


@pytest.mark.slow
def test_diff(pt2, visit, convnet, convnet_file, tmp_path):
    changed = {name: convnet.weights[name].tensor() * 1.25 for name in ("head.weight",)}
    changed["head.bias"] = convnet.weights["head.bias"].tensor() * 3
    pt2kit.save(pt2kit.with_weights(convnet, changed), "new.pt2")
    changes = pt2("diff", convnet_file, "new.pt2", "--html", PAGE, "--json", status=1)["changes"]
    page = visit(PAGE)
    largest = max(change["relative"] for change in changes)
    assert value_of(figures(page)["largest weight change inside"]) == shown(largest)
    for change, note in zip(changes, page.locator(".panel .note").all(), strict=True):
        expect(note).to_have_class("note current")
        expect(note).to_contain_text(f"largest change {change['max_abs']:.3g}")
        page.keyboard.press("n")
    page.keyboard.press("p")
    expect(page.locator(".notes .current")).to_contain_text(changes[0]["name"])
    assert_fits(page)
    page.keyboard.press("Escape")
    assert figures(page)["old file"] == convnet_file.name
    assert_no_folders(tmp_path)


@pytest.mark.parametrize("gone", ["first", "middle", "last"])
def test_a_removed_module_is_drawn_where_it_ran(visit, gone):
    def program(names):
        def forward(model, x):
            for name in names:
                x = getattr(model, name)(x).sin()
            return x

        return program_of(Lambda(forward, **{n: layers[n] for n in names}), (randn(1, 2),))

    layers = {"first": nn.Linear(2, 2), "middle": nn.Tanh(), "last": nn.LayerNorm(2)}
    old, new = program(list(layers)), program([name for name in layers if name != gone])
    page = visit(pt2kit.view(new, pt2kit.diff(old, new), old=old))
    heights = [
        box(page, key).bounding_box()["y"] for key in (f"input:{new.inputs[0].name}", *layers)
    ]
    assert heights == sorted(set(heights))
    assert_fits(page)


@pytest.mark.slow
def test_check(pt2, visit, tmp_path):
    (tmp_path / "faulty.py").write_text(FAULTY_SCRIPT)
    script = f"{tmp_path / 'faulty.py'}:build"
    report = pt2("check", script, "--html", PAGE, "--json", status=1)
    page, (finding,) = visit(PAGE), report["findings"]
    for text in (finding["kind"], finding["message"], f"faulty.py:{finding['line']}"):
        expect(page.locator(".panel .note")).to_contain_text(text)
    assert_fits(page)
    page.keyboard.press("Escape")
    verdicts = list(report["modules"].values())
    assert figures(page).items() >= {(own, str(verdicts.count(own))) for own in verdicts}
    assert_no_folders(tmp_path)


def test_nan(pt2, visit):
    model = nn.Sequential(nn.Tanh(), Lambda(lambda _, x: x.log()))
    pt2kit.save(program := program_of(model, (torch.tensor([[-1.0, 2.0]]),)), "model.pt2")
    report = pt2("run", "model.pt2", "--find-nan", "--json", status=1)
    page, (given,) = visit(pt2kit.view(program, pt2kit.find_nan(program))), report["inputs"]
    expect(address(page)).to_have_text(report["address"])
    ends = re.search(r"from (\S+) to (\S+)", page.locator(".panel .hint").text_content()).groups()
    assert list(map(float, ends)) == [shown(given["min"]), shown(given["max"])]
    assert_fits(page)


@pytest.mark.slow
def test_lower(pt2, visit, tmp_path):
    pytest.importorskip("onnxscript")
    model = nn.Sequential(nn.Linear(2, 2), Lambda(lambda _, x: torch.special.bessel_j0(x)))
    pt2kit.save(program_of(model, (randn(1, 2),)), "model.pt2")
    report = pt2(
        "lower", "model.pt2", "--backend", "onnxruntime", "--html", PAGE, "--json", status=1
    )
    page, (finding,) = visit(PAGE), report["findings"]
    expect(address(page)).to_have_text(finding["module"])
    for key in ("kind", "operator", "message"):
        expect(page.locator(".panel .note")).to_contain_text(finding[key])
    assert_fits(page)
    assert_no_folders(tmp_path)


@pytest.mark.parametrize("method", ["gradient-x-input", "logit-lens"])
def test_explain(pt2, visit, language_file, method):
    report = pt2("explain", language_file, "--method", method, "--html", PAGE, "--json")
    page = visit(PAGE, drawn="h1")
    expect(page.locator("h1")).to_contain_text(f"{report['probability']:.1%}")
    weights = page.locator(".part small").all_text_contents()
    assert list(map(float, weights)) == [shown(part["weight"]) for part in report["parts"]]
    shares = page.locator("td:last-child").all_text_contents()
    assert shares == [f"{step['target_probability']:.1%}" for step in report["lens"]]
    assert weights or shares
    assert_fits(page)


@pytest.mark.slow
def test_a_menu_and_the_tiles_work_by_keyboard(visit, convnet):
    page = visit(pt2kit.view(convnet, pt2kit.capture(convnet)), "#stem")
    menu = page.get_by_label("Colour by")
    menu.focus()
    for expected in ("flops", "parameters"):
        page.keyboard.press("ArrowUp")
        expect(menu).to_have_value(expected)
    page.locator(".tiles figure").first.press("ArrowRight")
    page.keyboard.press("Space")
    expect(page.locator(".tiles figure").nth(1)).to_have_class("large")
    expect(address(page)).to_have_text("stem")
    search(page, "%mean")
    page.keyboard.press("n")
    expect(address(page)).to_have_text("head")


def column(table, name):
    return [
        value_of(cell)
        for cell in table.locator("tr", has_text=name).locator("td").all_text_contents()
    ]


def scaled_inside(factor):
    """The block's own code makes a wide tensor for its child, and the model's own a narrow one."""
    torch.manual_seed(0)
    block = Lambda(lambda m, x: m.narrow(x.repeat(1, 3) * factor), narrow=nn.Linear(6, 2))
    model = Lambda(lambda m, x: m.drop(m.block(x) * factor), block=block, drop=nn.Dropout())
    return program_of(model.eval(), (torch.tensor([[1.0, -4.0]]),))


def test_own_and_inherited_error_are_of_one_tensor(pt2, visit):
    pt2kit.save(scaled_inside(1.0), "old.pt2")
    pt2kit.save(scaled_inside(1.5), "new.pt2")
    report = pt2("compare", "old.pt2", "new.pt2", "--html", PAGE, "--json", status=1)
    page = visit(PAGE)
    expect(address(page)).to_have_text("block")
    result, inside = page.locator(".panel table").all()
    assert column(result, "max absolute")[0] == 0  # Given the right input, its child is right.
    assert column(inside, "max absolute") == [4 * 0.5]
    expect(page.locator(".panel .inside h3")).to_contain_text("narrow#in0")
    verdict = page.locator(".verdict")
    expect(verdict).to_contain_text("new.pt2 against old.pt2: ")
    expect(verdict).to_contain_text(report["verdict"][-30:])
    assert_fits(page)
    expect(verdict).to_be_in_viewport(ratio=1)


@pytest.mark.slow
def test_a_dropout_in_eval_mode_is_not_blamed(visit):
    def program(dtype, function=torch.relu):
        torch.manual_seed(0)
        model = Lambda(
            lambda m, x: m.drop(function(m.idle(m.linear(x)))),
            linear=nn.Linear(4, 4),
            idle=nn.Dropout(),
            drop=nn.Dropout(),
        )
        return program_of(model.eval().to(dtype), (randn(2, 4).to(dtype),))

    exact = program(torch.float32)
    result = pt2kit.compare(exact, program(torch.bfloat16), rtol=1e-5, atol=1e-5)
    page = visit(pt2kit.view(exact, result), "#idle")
    own, inherited = column(page.locator(".panel table").first, "max absolute")
    assert own == 0 < inherited and "linear" in result.culprits
    expect(page.locator('.marked[data-key="idle"], .marked[data-key="drop"]')).to_have_count(0)
    page = visit(pt2kit.view(exact, pt2kit.compare(exact, program(torch.float32, torch.tanh))))
    expect(address(page)).to_have_text("%relu")
    expect(page.locator(".marked")).to_have_count(1)


def corner_program():
    """Class 0 is the top left corner's brightness, and class 1 the darkness of all."""

    def forward(model, x):
        planes = model.relu(x)
        return torch.stack([planes[..., :2, :2].sum((1, 2, 3)), -planes.sum((1, 2, 3))], 1)

    return program_of(Lambda(forward, relu=nn.ReLU()), (corner_image(),))


def corner_image():
    image = torch.zeros(1, 3, 14, 14)
    image[..., :2, :2] = 1
    return image


@pytest.mark.slow
def test_a_captured_grad_cam_has_its_class_and_its_test(visit):
    program, image = corner_program(), corner_image()[0]

    def page(grad_of, **facts):
        trace = pt2kit.capture(
            program, select=["relu", *([] if facts else ["output:*"])], grad_of=grad_of
        )
        return visit(pt2kit.view(program, trace, image=image, facts=facts), "#relu").locator(
            ".panel"
        )

    panel = page(lambda out: out[0, 0])
    expect(panel).to_contain_text(
        "for class 0. Removing the top 5 of 49 windows lowers the score by 12"
    )
    expect(panel.locator(".doubt")).to_have_count(0)
    panel = page(lambda out: out[0, 1], objective="output[:,1]")
    expect(panel).to_contain_text("for class 1")
    expect(panel.locator(".doubt")).to_contain_text("Don't rely")
    expect(page(torch.sum).locator(".doubt")).to_contain_text("untested")


@pytest.mark.parametrize("is_usual", [True, False])
@pytest.mark.usefixtures("pt2")  # It moves to a temporary folder.
def test_an_explained_photo_has_its_own_colours_or_none(visit, is_usual):
    levels = torch.tensor([200, 120, 30]).view(3, 1, 1) + torch.arange(14)
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).view(2, 3, 1, 1)
    image = ((levels / 255 - mean) / (std if is_usual else 0.37)).expand(1, 3, 14, 14)
    pt2kit.save_explanation(pt2kit.explain(corner_program(), (image.contiguous(),)), PAGE)
    page = visit(PAGE, drawn="h1")
    data = base64.b64decode(page.locator("img").first.get_attribute("src").partition(",")[2])
    corner = np.asarray(Image.open(io.BytesIO(data)))[0, -1].tolist()
    assert corner == ([213, 133, 43] if is_usual else [255] * 3)
    assert ("in grey" in page.locator("figcaption").first.text_content()) != is_usual


@pytest.mark.usefixtures("pt2")  # It moves to a temporary folder.
def test_the_warning_not_to_rely_on_a_map_comes_before_the_map(visit):
    with pytest.warns(UserWarning, match="zero everywhere"):
        pt2kit.save_explanation(pt2kit.explain(corner_program(), method="grad-cam", target=1), PAGE)
    page = visit(PAGE, drawn="h1")
    alert = page.get_by_role("alert")
    expect(alert).to_contain_text("Don't rely on this map")
    assert alert.bounding_box()["y"] < page.locator("img").first.bounding_box()["y"]
    assert_fits(page)


WRONG_POOL = """
import torch
def convert(exported):
    module = exported.module()
    for node in module.graph.nodes:
        if node.target is torch.ops.aten.avg_pool2d.default:
            node.target = torch.ops.aten.max_pool2d.default
    module.recompile()
    return module
"""


@pytest.mark.slow
def test_lower_gives_a_pools_error_as_the_pools_and_a_command_that_runs(pt2, visit, tmp_path):
    model = nn.Sequential(nn.AvgPool2d(2), Lambda(lambda _, x: x * 10))
    x = torch.arange(4.0).view(1, 1, 2, 2)
    pt2kit.save(program_of(model, (x,)), file := tmp_path / "my pool.pt2")
    Path("pool.py").write_text(WRONG_POOL)
    pt2("lower", file, "--backend", "pool.py:convert", "--html", PAGE, status=1)
    page = visit(PAGE)
    note = page.locator(".panel .note").text_content()
    assert "off by up to 1.5 " in note and "output" not in note
    words = shlex.split(re.search("`pt2 (.*?)`", note)[1])
    assert words == [
        "reduce",
        "my pool.pt2",
        "--backend",
        "pool.py:convert",
        "--script",
        "repro.py",
    ]
    assert_fits(page)
    assert_no_folders(tmp_path)


@pytest.mark.slow
def test_a_generations_link_keeps_its_step_and_a_step_its_head(pt2, visit, tmp_path):
    file = pretrained.archive(pretrained.llama(), tmp_path, "--cache")
    options = ("--max-new-tokens", "3", "--select", "**#probs", "--html", PAGE)
    pt2("generate", file, "--text", "a good film", *options)
    page = visit(PAGE, "#1/model.layers.1#probs")
    expect(page.locator(".tabs small")).to_have_text(["0", "1", "2"])
    page.locator(".tiles figure").nth(2).click()
    page.keyboard.press("]")
    expect(page.locator(".attention .readout")).to_contain_text("Head 2")
    link = page.url.partition("#")[2]
    assert link == "2/model.layers.1.self_attn"
    again = visit(PAGE, f"#{link}")
    expect(again.locator('.tabs [aria-pressed="true"] small')).to_have_text("2")
    expect(address(again)).to_have_text("model.layers.1.self_attn")
    assert_fits(again)


def test_a_link_to_probs_shows_the_map_or_says_that_there_is_none(visit, language):
    view = pt2kit.view(language, pt2kit.capture(language, select="layers.1.**#probs"))
    expect(visit(view, "#layers.1#probs").locator(".tiles.heads")).to_be_in_viewport()
    expect(visit(view, "#layers.0#probs").get_by_role("alert")).to_contain_text("no attention map")
