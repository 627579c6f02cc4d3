import re
from pathlib import Path

import pytest
import torch
from captum import attr
from PIL import Image
from safetensors.torch import load_file

import pt2kit
from pt2kit.errors import InputError
from tests import architectures, models, pretrained
from tests.files import program_of
from tests.interpret.explain.peers import assert_same_map

FORMATS = Path(__file__).parents[2] / "samples" / "formats"


def captums_for_an_image(method, model, x, target):
    if method == "gradient":
        return attr.Saliency(model).attribute(x, target, abs=False)
    if method == "gradient-x-input":
        return attr.InputXGradient(model).attribute(x, target)
    if method == "integrated-gradients":
        return attr.IntegratedGradients(model).attribute(x, target=target)
    if method == "occlusion":
        return attr.Occlusion(model).attribute(x, (3, 2, 2), (3, 2, 2), target=target)
    small = attr.LayerGradCam(model, model.blocks).attribute(x, target, relu_attributions=True)
    return attr.LayerAttribution.interpolate(small, (8, 8), "bilinear")


@pytest.mark.parametrize(
    "method", ["gradient", "gradient-x-input", "integrated-gradients", "occlusion", "grad-cam"]
)
def test_an_image_is_explained_as_captum_does(convnet_file, method):
    model, (x,) = models.convnet()
    why = pt2kit.explain(convnet_file, method=method, target=3)
    expected = captums_for_an_image(method, model, x.requires_grad_(), 3)
    torch.testing.assert_close(why.attributions["x"], expected, atol=1e-6, rtol=1e-4)
    assert expected.abs().max() > 1e-4


def classifier(name, head, **settings):
    import transformers

    config = architectures.tiny(name).config
    config.initializer_range = 0.3
    return getattr(transformers, f"AutoModelFor{head}").from_config(config, **settings).eval()


@pytest.mark.slow
@pytest.mark.parametrize("is_dynamic", [False, True])
@pytest.mark.parametrize(
    ("name", "head"), [("bert", "SequenceClassification"), ("qwen3", "CausalLM")]
)
def test_ids_are_explained_at_their_embedding_as_captum_does(name, head, is_dynamic):
    model, inputs = classifier(name, head), architectures.padded_text(2, 9)
    sizes = {key: {0: torch.export.Dim.DYNAMIC} for key in inputs} if is_dynamic else None
    program = program_of(model, (), inputs, dynamic_shapes=sizes)

    def scores(ids, mask):
        logits = model(ids, attention_mask=mask).logits
        return logits[torch.arange(len(ids)), mask.sum(1) - 1] if head == "CausalLM" else logits

    ids, mask = inputs.values()
    expected, error = attr.LayerIntegratedGradients(scores, model.get_input_embeddings()).attribute(
        ids,
        target=scores(ids, mask).argmax(1),
        additional_forward_args=(mask,),
        n_steps=40,
        return_convergence_delta=True,
    )
    why = pt2kit.explain(program, n_steps=40)
    torch.testing.assert_close(
        why.attributions["input_ids"], expected.sum(-1).float(), atol=1e-4, rtol=1e-3
    )
    assert why.convergence_error == pytest.approx(float(error[0]), abs=1e-3)
    best = max(range(9), key=lambda place: why.parts[place].weight)
    removed = scores(ids.index_fill(1, torch.tensor(best), 0), mask)
    assert why.removal.top == pytest.approx(why.score - float(removed[0, why.target]), abs=1e-4)


def test_an_integral_that_has_not_converged_says_so_on_its_page(tmp_path):
    """One step reads the slope of x ** 4 at 0.5, which is half of the change from 0 to 1."""
    program = program_of(models.Lambda(lambda _, x: x**4), (torch.ones(1, 1),))
    with pytest.warns(UserWarning, match="hasn't converged"):
        rough = pt2kit.explain(program, n_steps=1)
    exact = pt2kit.explain(program, n_steps=2)
    assert rough.convergence_error == pytest.approx(-0.5)
    assert (rough.converged, exact.converged) == (False, True)
    for why in (rough, exact):
        pt2kit.save_explanation(why, page := tmp_path / "why.html")
        assert ("take more steps" in page.read_text()) == (why is rough)


def test_steps_are_added_until_the_integral_converges():
    """Nearly all of the change lies in a step that 50 points stride over."""
    steep = models.Lambda(lambda _, x: (300 * (x - 0.5)).sigmoid())
    why = pt2kit.explain(program_of(steep, (torch.ones(1, 1),)))
    assert why.converged and why.n_steps > 50
    assert why.parts[0].weight == pytest.approx(1, rel=0.05)


@pytest.mark.parametrize("is_stored", [True, False])
def test_special_tokens_stay_in_the_baseline_and_in_the_removal_test(is_stored, tmp_path):
    model, inputs = pretrained.bert(), pretrained.tokenizer()("a good film", return_tensors="pt")
    ids, options = inputs["input_ids"], {"method": "integrated-gradients", "n_steps": 20}
    if is_stored:
        program = pt2kit.load(pretrained.archive(model, tmp_path))
    else:
        program = program_of(model, (), dict(inputs))
        options["processor"] = str(pretrained.saved(model, tmp_path))
    why = pt2kit.explain(program, (), {p.name: inputs[p.name] for p in program.inputs}, **options)
    peer = attr.LayerIntegratedGradients(lambda x: model(x).logits, model.get_input_embeddings())
    expected = peer.attribute(ids, ids * torch.tensor([1, 0, 0, 0, 1]), why.target, n_steps=20)
    assert_same_map(why.attributions["input_ids"], expected.sum(-1))
    assert (why.parts[0].weight, why.parts[-1].weight, why.removal.among) == (0, 0, 3)
    options["method"] = "occlusion"
    why = pt2kit.explain(program, (), {p.name: inputs[p.name] for p in program.inputs}, **options)
    assert [part.weight != 0 for part in why.parts] == [False, True, True, True, False]


def test_a_default_map_that_fails_the_removal_test_gives_way():
    """Grad-CAM shows the bright lower half, but the score is that of a dim corner."""
    corner = models.Lambda(lambda m, x: m.relu(x)[..., :2, :2].sum((2, 3)), relu=torch.nn.ReLU())
    x = torch.ones(1, 1, 14, 14)
    x[..., 8:, :] = 9
    program = program_of(corner, (x,))
    assert not pt2kit.explain(program, method="grad-cam").removal.passed
    why = pt2kit.explain(program)
    assert (why.method, why.rejected, why.removal.top) == ("occlusion", ("grad-cam",), 4)


@torch.no_grad()
def test_rollout_is_the_product_of_the_attention_maps():
    model, inputs = classifier("bert", "SequenceClassification"), architectures.padded_text(2, 9)
    why = pt2kit.explain(program_of(model, (), inputs), method="attention")
    model.set_attn_implementation("eager")
    first, second = (
        (a.mean(1) + torch.eye(9)) / 2 for a in model(**inputs, output_attentions=True).attentions
    )
    torch.testing.assert_close(why.attributions["input_ids"], (second @ first)[:, 0])


@pytest.mark.slow
def test_grad_cam_finds_the_layer_of_a_vision_transformer():
    model, x = classifier("vit", "ImageClassification"), models.randn(1, 3, 32, 32)
    why = pt2kit.explain(program_of(model, (x,)), method="grad-cam")
    norm = [module for name, module in model.named_modules() if name.endswith("layernorm_before")][
        -1
    ]
    assert model.get_submodule(why.layer) is norm
    seen = []
    norm.register_forward_hook(lambda *call: seen.append(call[2]))
    (gradient,) = torch.autograd.grad(model(x).logits.max(), seen)
    expected = (gradient[:, 1:].mean(1, keepdim=True) * seen[0][:, 1:]).sum(-1).relu()
    torch.testing.assert_close(why.layer_map, expected.view(1, 1, 4, 4))


@torch.no_grad()
def test_the_lens_reads_each_block_through_the_head(language_file):
    model, (ids,) = models.language_model()
    why, hidden = pt2kit.explain(language_file, method="logit-lens"), model.embed(ids)
    for layer, step in zip(model.layers, why.lens, strict=True):
        expected = model.head(hidden := layer(hidden))[:, -1]
        torch.testing.assert_close(why.attributions[step.address], expected)
        assert step.top == expected[0].argmax()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "gradcam"}, "Did you mean 'grad-cam'"),
        ({"method": "attention"}, "one stack of layers"),
        ({"method": "logit-lens"}, "needs a language model"),
        ({"target": 5}, "not among the 5 classes"),
        ({"target": "cat"}, "have no names"),
        ({"layer": "head"}, "isn't laid over the image"),
    ],
)
def test_what_does_not_suit_is_refused(convnet_file, options, message):
    with pytest.raises(InputError, match=message):
        pt2kit.explain(convnet_file, **options)


def test_labels_stay_text(convnet_file, tmp_path):
    labels = ["a", "b", "<script>x</script>\x1b[2J, cat", "d", "e"]
    why = pt2kit.explain(convnet_file, target="Cat", labels=labels)
    pt2kit.save_explanation(why, tmp_path / "why.html")
    page = (tmp_path / "why.html").read_text()
    assert why.target == 2
    assert "&lt;script&gt;" in page and "<script" not in page and "\x1b" not in repr(why)


def test_the_command_saves_what_it_prints(pt2, convnet_file, language_file):
    report = pt2("explain", language_file, "-o", "why.safetensors", "--html", "why.html", "--json")
    weights = [part["weight"] for part in report["parts"]]
    saved = load_file("why.safetensors")
    assert saved["input_ids"][0].tolist() == pytest.approx(weights)
    assert saved.keys() == load_file(FORMATS / "explanation-1.safetensors").keys()
    shown = re.findall(r"<small>(.*?)</small>", Path("why.html").read_text())
    assert list(map(float, shown)) == pytest.approx(weights, rel=0.01)
    assert "By grad-cam at blocks" in pt2("explain", convnet_file, "-o", "why.png")
    assert Image.open("why.png").size == (448, 448)
