"""What a page shows of the input, and that its figures are labelled for what they are."""

import math
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from playwright.sync_api import expect
from torch import nn

import pt2kit
from pt2kit.errors import InputError
from tests import models, pretrained
from tests.files import program_of
from tests.report.page.pages import address, data_of, items_of, search

TOKENS = ["the", "<img src=x onerror=alert(1)>", "cat", "it", None, None]


@pytest.mark.slow
@pytest.mark.browser
def test_a_pair_of_tokens_is_read_off_the_map(visit, language):
    trace = pt2kit.capture(language, select="**#probs")
    view = pt2kit.view(language, trace, tokens=TOKENS)
    assert [key for key, _ in data_of(view)["tensors"]] == [f"layers.{n}.attn" for n in range(3)]
    page, weights = visit(view, "#layers.1.attn%23probs"), trace.activations["layers.1.attn#probs"]
    expect(page.locator(".attention .rows span")).to_have_text(TOKENS[:4])
    page.locator(".tiles figure").nth(1).press("Enter")
    canvas, readout = page.locator(".attention canvas"), page.locator(".attention .readout")
    size = canvas.bounding_box()
    canvas.hover(position={"x": size["width"] * 5 / 8, "y": size["height"] * 7 / 8})
    expect(readout).to_have_text(f"it → cat {weights[0, 1, 3, 2]:.2f}")
    canvas.press("ArrowLeft")
    expect(readout).to_have_text(f"it → {TOKENS[1]} {weights[0, 1, 3, 1]:.2f}")


@pytest.mark.slow
@pytest.mark.browser
def test_the_archives_tokenizer_names_the_tokens(visit, pt2, tmp_path):
    file = pretrained.archive(pretrained.bert(), tmp_path)
    pt2("capture", file, "--text", "a good film", "--select", "**#probs", "--html", "page.html")
    page = visit(tmp_path / "page.html", "#bert.encoder.layer.0.attention.self%23probs")
    ids = pretrained.tokenizer()("a good film")["input_ids"]
    expected = pretrained.tokenizer().convert_ids_to_tokens(ids)
    expect(page.locator(".attention .rows span")).to_have_text(expected)


@pytest.mark.browser
def test_every_address_leads_somewhere_or_says_so(visit, language):
    page = visit(pt2kit.view(language), "#nowhere")
    expect(page.get_by_role("alert")).to_have_text("Nothing here is called nowhere")
    expect(page.locator(".panel")).to_contain_text("layers.0.norm.weight")
    search(page, "weight:layers.2.norm.bias")
    expect(address(page)).to_have_text("layers.2.norm")


@pytest.mark.slow
@pytest.mark.browser
def test_a_parent_does_not_claim_its_childrens_gradient(visit, convnet):
    trace = pt2kit.capture(convnet, select="blocks.*.conv1", grad_of=torch.sum)
    page = visit(pt2kit.view(convnet, trace, image=models.convnet()[1][0][0]), "#blocks.0")
    expect(page.locator(".panel")).to_contain_text("largest gradient norm inside")
    page.keyboard.press("n")
    expect(address(page)).to_have_text("blocks.0.conv1")
    expect(page.locator(".panel .overlay")).to_be_visible()


def test_a_gradient_shows_its_activations_channels():
    program = program_of(nn.Sequential(nn.Conv2d(3, 40, 1)), (models.randn(1, 3, 4, 4),))
    trace = pt2kit.capture(program, grad_of=lambda out: (out * torch.rand(40, 1, 1)).sum())
    ((_, preview),) = data_of(pt2kit.view(program, trace))["tensors"]
    spread = trace.activations["0"][0].amax((1, 2)) - trace.activations["0"][0].amin((1, 2))
    expected = sorted(spread.topk(16).indices.tolist())
    assert preview["picture"]["labels"] == preview["gradient"]["picture"]["labels"] == expected


def test_a_weight_that_became_nan_is_no_small_change(convnet):
    spoilt = pt2kit.with_weights(convnet, {"head.bias": torch.full((5,), math.nan)})
    assert (
        items_of(pt2kit.view(spoilt, pt2kit.diff(convnet, spoilt)))["head"]["metrics"]["change"]
        is None
    )


def test_a_comparison_of_other_programs_is_refused(convnet, language):
    with pytest.raises(InputError, match="the comparison is of another program"):
        pt2kit.view(language, pt2kit.compare(convnet, convnet))


def test_a_page_names_its_input_without_the_folder(pt2, convnet_file, tmp_path):
    torch.save(models.randn(2, 3, 8, 8), tmp_path / "x.pt")

    def page(*words):
        pt2(*words, "--input", tmp_path / "x.pt", "--html", "page.html")
        return data_of(SimpleNamespace(html=Path("page.html").read_text("utf-8")))

    for verb in (["capture"], ["run", "--profile"], ["compare", convnet_file]):
        assert ["inputs", "inputs from x.pt"] in page(*verb, convnet_file)["facts"]
    assert page("capture", convnet_file)["photo"]["height"] == 8
    assert page("capture", convnet_file, "--hide-input")["photo"] is None
