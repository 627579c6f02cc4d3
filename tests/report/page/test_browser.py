"""The page itself, in Chromium. `visit` fails a test on any console message or request."""

import itertools
import re
from collections import OrderedDict

import pytest
import torch
from playwright.sync_api import expect
from torch import nn

import pt2kit
from tests.files import program_of, saved
from tests.models import Lambda, randn
from tests.report.page.pages import address, box, long_archive, search, toggle

pytestmark = pytest.mark.browser
MARKUP = ("<img src=x onerror=alert(1)>", "<b>&amp \"'<!--<script>")


def fill_of(page, key):
    return box(page, key).evaluate("body => getComputedStyle(body).fill")


@pytest.mark.slow
def test_a_module_opens_in_place_down_to_its_operators(visit, language):
    page = visit(pt2kit.view(language))
    expect(box(page, "layers.1")).to_have_count(0)
    expect(page.locator(".shape").first).to_have_text(re.compile(r"^s\d+\Ws\d+$"))
    for key in ("fold:layers.0..layers.2", "layers.1", "layers.1.mlp"):
        toggle(page, key)
    box(page, "layers.1.mlp.1").dblclick()
    box(page, "%gelu_1").click()
    expect(address(page)).to_have_text("%gelu_1")
    expect(page.locator(".panel")).to_contain_text("aten.gelu.default")
    expect(page.locator(".panel .source")).to_contain_text("return x + self.mlp(x)")
    outer, inner = (box(page, key).bounding_box() for key in ("layers.1.mlp", "%gelu_1"))
    assert outer["y"] < inner["y"] < outer["y"] + outer["height"]
    page.get_by_role("button", name="Close every box").click()
    expect(box(page, "layers.1")).to_have_count(0)


@pytest.mark.slow
def test_boxes_follow_the_flow_and_do_not_overlap(visit, convnet):
    page = visit(pt2kit.view(convnet), "#blocks.1.bn")
    keys = [f"blocks.1.{name}" for name in ("conv1", "bn", "relu", "conv2", "relu@1")]
    rects = [box(page, key).bounding_box() for key in ("stem", "blocks.0", *keys, "head")]
    assert all(a["y"] + a["height"] < b["y"] for a, b in itertools.pairwise(rects))
    # Five edges in a row, two from the input (one is the residual), and one to the output.
    expect(page.locator('.box[data-key="blocks.1"] > .inside > .edge')).to_have_count(8)


@pytest.mark.slow
def test_search_finds_by_name_class_and_operator(visit, language):
    page = visit(pt2kit.view(language))
    for query, total, first in [
        ("2 qkv", 1, "layers.2.attn.qkv"),
        ("layernorm", 3, "layers.0.norm"),
        ("aten.scaled_dot", 3, "%scaled_dot_product_attention"),
    ]:
        assert search(page, query) == total
        expect(address(page)).to_have_text(first)
        expect(box(page, first)).to_be_in_viewport()
    assert search(page, "nothing like it") == 0


def test_the_tree_selects_and_the_panel_describes(visit, language):
    page = visit(pt2kit.view(language), permissions=["clipboard-read", "clipboard-write"])
    page.locator('.tree [data-key="head"]').click()
    for text in ("Linear", "float32[20, 8]", "tied to embed.weight", "self.head(hidden)"):
        expect(page.locator(".panel")).to_contain_text(text)
    page.get_by_role("button", name="Copy").click()
    expect(page.locator(".copy")).to_have_text("Copied")
    assert page.evaluate("navigator.clipboard.readText()") == "head"


def test_the_url_links_to_a_node(visit, convnet):
    page = visit(pt2kit.view(convnet))
    search(page, "%add_")
    assert page.url.endswith("#%25add_")
    page.reload()
    expect(address(page)).to_have_text("%add_")
    page.evaluate("location.hash = '%mean'")
    expect(address(page)).to_have_text("%mean")


def test_the_keyboard_walks_and_opens(visit, language):
    page = visit(pt2kit.view(language), "#embed")
    for key, expected in [("Right", "embed"), ("Right", "%embedding"), ("Left", "embed")]:
        page.keyboard.press(f"Arrow{key}")
        expect(address(page)).to_have_text(expected)
    page.keyboard.press("Enter")
    expect(box(page, "%embedding")).to_have_count(0)
    page.keyboard.press("ArrowUp")
    expect(address(page)).to_have_text("input:input_ids")


def test_pan_and_zoom(visit, language):
    page = visit(pt2kit.view(language))
    before = box(page, "head").bounding_box()
    page.mouse.move(before["x"] + 80, before["y"] + 10)
    page.mouse.down()
    page.mouse.move(before["x"] + 130, before["y"] + 10, steps=3)
    page.mouse.up()
    assert box(page, "head").bounding_box()["x"] == pytest.approx(before["x"] + 50, abs=1)
    expect(address(page)).to_have_count(0)
    page.keyboard.press("+")
    assert box(page, "head").bounding_box()["width"] == pytest.approx(before["width"] * 1.25, abs=1)


def test_colour_follows_the_figure_and_the_system(visit, language):
    page = visit(pt2kit.view(language))
    assert fill_of(page, "embed") == fill_of(page, "head")
    page.get_by_label("Colour by").select_option("flops")
    assert fill_of(page, "embed") != fill_of(page, "head")
    expect(page.locator(".legend .ends")).to_contain_text("3.84K")
    light = fill_of(page, "head")
    page.emulate_media(color_scheme="dark")
    expect(box(page, "head")).not_to_have_css("fill", light)
    expect(page.locator("body")).not_to_have_css("background-color", "rgb(255, 255, 255)")


@pytest.mark.slow
def test_a_branch_opens_into_its_subgraphs(visit):
    def forward(model, x):
        return torch.cond(x.sum() > 0, lambda x: model.left(x).sin(), lambda x: x.cos(), (x,))

    page = visit(pt2kit.view(program_of(Lambda(forward, left=nn.Linear(2, 2)), (randn(2),))))
    page.locator(".box.node > .toggle").click()
    toggle(page, "%cond/true/")
    expect(box(page, "left")).to_be_visible()
    box(page, "%cond/true/sin").click()
    expect(address(page)).to_have_text("%cond/true/sin")


@pytest.mark.slow
@pytest.mark.parametrize("nested", [False, True])
def test_any_node_of_a_long_program_is_reached_with_few_boxes(visit, nested):
    page = visit(pt2kit.view(long_archive(12_000, nested=nested)))
    search(page, "%v7777")
    expect(box(page, "%v7777")).to_be_in_viewport()
    assert page.locator(".box").count() < 200


@pytest.mark.slow
def test_markup_in_names_stays_text(visit, tmp_path):
    odd = type("</script><i>", (nn.Tanh,), {})
    model = nn.Sequential(OrderedDict(zip(MARKUP, (odd(), nn.ReLU()), strict=True)))
    (path := tmp_path / "&lt;a&gt;.pt2").write_bytes(saved(torch.export.export(model, (randn(2),))))
    program = pt2kit.load(path)
    page = visit(pt2kit.view(program, pt2kit.capture(program)))
    assert page.title() == path.name
    for name in MARKUP:
        search(page, name[:6])
        expect(page.locator(".panel h2")).to_have_text(name)
        for place in (".graph", ".tree", ".filmstrip"):
            expect(page.locator(place)).to_contain_text(name)
    expect(page.locator(".graph")).to_contain_text("</script><i>")
    assert page.locator("img, b, i:not([class])").count() == 0
    assert page.locator("script").count() == 2


def test_the_policy_forbids_requests(visit, convnet):
    page = visit(pt2kit.view(convnet))
    attempt = "fetch('data:,x').then(() => 'fetched', () => 'refused')"
    assert page.evaluate(attempt) == "refused"
    page.wait_for_timeout(100)
    assert "Content Security Policy" in visit.problems[0]
    visit.problems.clear()


@pytest.mark.slow
def test_it_shows_inline_in_a_notebook(visit, language, tmp_path):
    (path := tmp_path / "cell.html").write_text(pt2kit.view(language)._repr_html_(), "utf-8")
    frame = visit(path, drawn="iframe").frame_locator("iframe")
    toggle(frame, "head")
    expect(address(frame)).to_have_text("head")
    expect(frame.locator('.box[data-key="head"] .node')).to_be_visible()
