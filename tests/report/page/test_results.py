"""Each verb's --html page, in Chromium."""

import copy
import math
from pathlib import Path

import pytest
import torch
from playwright.sync_api import expect
from torch import nn

import pt2kit
from tests import models
from tests.files import program_of
from tests.report.page.pages import address, box, search, toggle

pytestmark = pytest.mark.browser
PAGE = Path("page.html")
COUNT_NAN_PIXELS = """(canvas) => {
  const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
  return new Uint32Array(data.buffer).filter((pixel) => pixel === 0xffc800ff).length;
}"""
FAULTY_SCRIPT = """
import torch
from torch import nn

class Gate(nn.Module):
    def forward(self, x):
        if x.sum() > 0:  # <img src=x onerror=alert(1)>
            return x + 1
        return x - 1

def build():
    return nn.Sequential(nn.Linear(2, 2), nn.Sequential(nn.ReLU(), Gate())), (torch.ones(2),)
"""


def flag(page, key):
    return page.locator(f'.box[data-key="{key}"] > .flag')


@pytest.mark.slow
def test_capture(pt2, visit, language_file):
    picks = ("--select", "**", "--select", "**.attn#probs", "--grad", "logits[:,-1,argmax]")
    pt2("capture", language_file, *picks, "--html", PAGE, "--json")
    page = visit(PAGE)
    expect(page.get_by_label("Colour by")).to_have_value("gradient")
    search(page, "layers.1.attn")
    expect(page.locator(".panel .heads").first.locator("canvas")).to_have_count(2)
    expect(page.locator(".panel .features canvas")).to_have_count(2)  # with its gradient
    expect(page.locator(".panel .histogram").first).to_be_visible()
    toggle(page, "layers.1.attn")
    page.locator('.filmstrip [data-key="layers.1.attn.proj"]').click()
    expect(address(page)).to_have_text("layers.1.attn.proj")
    page.keyboard.press("n")
    expect(address(page)).to_have_text("layers.1.mlp.0")


@pytest.mark.slow
def test_a_capture_opens_on_its_first_nan(visit, convnet):
    def spoil(tensor):
        tensor = tensor.clone()
        tensor[1, 2, 3, 4] = math.nan
        return tensor

    page = visit(pt2kit.view(convnet, pt2kit.capture(convnet, replace={"blocks.1.bn": spoil})))
    expect(address(page)).to_have_text("blocks.1.bn")
    expect(flag(page, "blocks.1.bn")).to_have_text("NaN")
    expect(flag(page, "blocks.1.conv1")).to_have_count(0)
    tiles = page.locator(".panel .channels canvas").all()
    assert [tile.evaluate(COUNT_NAN_PIXELS) for tile in tiles] == [0, 0, 1, 0]


def test_profile(pt2, visit, convnet_file):
    assert "--profile" in pt2("run", convnet_file, "--html", PAGE, status=2)
    slowest = pt2("run", convnet_file, "--profile", "--html", PAGE, "--json")["nodes"][0]
    page = visit(PAGE)
    expect(page.get_by_label("Colour by")).to_have_value("time")
    toggle(page, "stem")
    assert search(page, "BatchNorm2d") == 2
    page.locator(".notes .row").first.click()
    expect(address(page)).to_have_text(slowest["name"])


@pytest.mark.slow
def test_compare_opens_on_the_culprit_and_its_plot_selects(pt2, visit):
    model, args = models.language_model()
    pt2kit.save(program_of(model, args), "old.pt2")
    model.layers[1].mlp[1] = nn.ReLU()
    pt2kit.save(program_of(model, args), "new.pt2")
    pt2("compare", "old.pt2", "new.pt2", "--html", PAGE, status=1)
    page = visit(PAGE)
    expect(address(page)).to_have_text("layers.1.mlp.1")
    expect(flag(page, "layers.1.mlp.1")).to_have_text("culprit")
    expect(box(page, "layers.1.mlp.1")).to_be_in_viewport()
    search(page, "layers.2.norm")
    expect(page.locator(".panel tr").nth(1).locator("td")).to_have_text(["within", "exceeded"])
    toggle(page, "layers.2.norm")
    page.locator(".plot .culprit").click(force=True)
    expect(address(page)).to_have_text("layers.1.mlp.1")


def test_a_comparison_of_eager_models_is_drawn_over_their_modules(visit):
    model, args = models.convnet()
    broken = copy.deepcopy(model)
    broken.blocks[1].conv2.bias.data[0] = math.nan
    page = visit(pt2kit.view(model, pt2kit.compare(model, broken, args)))
    expect(flag(page, "blocks.1.conv2")).to_have_text("culprit")
    expect(box(page, "blocks.1.conv2")).to_have_css("fill", "rgb(255, 0, 200)")
    expect(page.locator(".plot")).to_contain_text("NaN")
    expect(page.locator(".tree .label").last).to_have_text("head")


@pytest.mark.slow
def test_diff(pt2, visit, convnet_file):
    model, args = models.convnet()
    del model.blocks[1]
    model.head = nn.Sequential(model.head, nn.Tanh())
    with torch.no_grad():
        model.stem.weight *= 1.5
    pt2kit.save(program_of(model, args), "new.pt2")
    pt2("diff", convnet_file, "new.pt2", "--html", PAGE, status=1)
    page = visit(PAGE)
    for key, mark in [("blocks.1.bn", "removed"), ("head.1", "added"), ("stem", "changed")]:
        search(page, key)
        expect(flag(page, key)).to_have_text(mark)
    expect(page.locator(".panel")).to_contain_text("0.5 of its norm")
    toggle(page, "stem")
    page.locator(".notes .row", has_text="%tanh").first.click()
    expect(flag(page, "%tanh")).to_have_text("added")

    pt2("diff", convnet_file, convnet_file, "--html", PAGE)
    expect(visit(PAGE).locator(".verdict")).to_have_text("The programs are the same")


def test_check(pt2, visit):
    Path("faulty.py").write_text(FAULTY_SCRIPT)
    pt2("check", "faulty.py:build", "--html", PAGE, status=1)
    page = visit(PAGE)
    expect(address(page)).to_have_text("1.1")
    expect(flag(page, "1")).to_have_text("fails through a child")
    expect(page.locator(".panel .source")).to_contain_text("faulty.py:7")
    expect(page.locator(".panel .source")).to_contain_text("> 0:  # <img src=x onerror=alert(1)>")
    toggle(page, "1")
    assert search(page, "linear") == 1
    page.locator(".notes .row", has_text="data-dependent-branch").click()
    expect(box(page, "1.1")).to_be_visible()
