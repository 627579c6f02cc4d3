"""Every method on many architectures, exported with a batch of one, beside the eager model."""

import pytest
import torch
import transformers
from torch import nn

import pt2kit
from pt2kit.errors import InputError
from tests import architectures
from tests.files import program_of
from tests.interpret.explain import peers
from tests.interpret.explain.peers import assert_same_map
from tests.models import Lambda, randn

pytestmark = pytest.mark.filterwarnings("ignore:.*(converged|Captum|hooks|gradients|LeafSpec)")
SETTINGS = {name: settings for name, (_, settings) in architectures.TRANSFORMERS.items()}
SETTINGS |= {
    "gemma2": SETTINGS["gemma2"] | {"final_logit_softcapping": None},
    "llama": SETTINGS["qwen3"],
    "deit": SETTINGS["vit"] | {"architectures": ["DeiTForImageClassification"]},
    "beit": SETTINGS["vit"] | {"use_mean_pooling": True},
    "dinov2_with_registers": SETTINGS["vit"] | {"num_register_tokens": 9},
}
STEPS = 6


def built(name, head, attention="eager"):
    transformers.logging.set_verbosity_error()
    torch.manual_seed(0)
    settings = SETTINGS[name] | {"initializer_range": 0.3}
    config = transformers.AutoConfig.for_model(name, **settings)
    auto_class = getattr(transformers, f"AutoModelFor{head}")
    return auto_class.from_config(config, attn_implementation=attention).eval()


def exported(model, inputs, form):
    program = torch.export.export(model, (), inputs)
    return pt2kit.load(program.run_decompositions() if form == "decomposed" else program)


def padded(side="right"):
    mask = (torch.arange(9) < 7).long()[None]
    return {
        "input_ids": torch.randint(3, 99, (1, 9), generator=torch.Generator().manual_seed(0)),
        "attention_mask": mask if side == "right" else mask.flip(1),
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "head", "form", "read_at"),
    [
        ("roberta", "SequenceClassification", "sdpa", 0),
        ("llama", "SequenceClassification", "eager", 8),  # It knows padding by its id alone.
        ("gpt_neox", "CausalLM", "sdpa", 6),
        ("albert", "SequenceClassification", "eager", 0),
        ("deberta-v2", "SequenceClassification", "eager", 0),
        ("mpnet", "SequenceClassification", "eager", 0),
        ("bert", "SequenceClassification", "decomposed", 0),
        ("t5", "TextEncoding", "eager", 6),
        ("opt", "CausalLM", "sdpa", 6),
        ("bloom", "CausalLM", "eager", 6),
        ("gemma2", "CausalLM", "eager", 6),
        ("qwen3", "CausalLM", "decomposed", 6),
    ],
)
def test_a_text(name, head, form, read_at):
    model, inputs = built(name, head, "eager" if form == "eager" else "sdpa"), padded()
    program = exported(model, inputs, form)
    target = int(peers.text_scores(model)(*inputs.values()).argmax())

    def ours(method):
        return pt2kit.explain(program, method=method, n_steps=STEPS).attributions

    for method in peers.OF_THE_INPUT:
        expected = peers.for_text(method, model, inputs, target, STEPS)
        # Bloom normalises its embedding at once, which leaves only rounding in this product.
        is_rounding = (name, method) == ("bloom", "gradient-x-input")
        assert_same_map(ours(method)["input_ids"], expected, 0.05 if is_rounding else 2e-3)
    model.set_attn_implementation("eager")
    assert_same_map(ours("attention")["input_ids"], peers.rollout(model, inputs)[:, read_at])
    if head != "CausalLM":
        with pytest.raises(InputError, match="needs a language model"):
            ours("logit-lens")
        return
    modules = dict(model.named_modules())
    blocks = next(own for own in modules.values() if isinstance(own, nn.ModuleList))
    ends = (".norm", ".ln_f", "decoder.final_layer_norm", "neox.final_layer_norm")
    (norm,) = (own for path, own in modules.items() if path.endswith(ends))
    expected = peers.lens(model, inputs, blocks, norm)
    assert_same_map(torch.cat(list(ours("logit-lens").values())), expected)
    first = next(iter(ours("logit-lens")))
    alone = pt2kit.explain(program, method="logit-lens", layer=first).attributions
    assert_same_map(alone[first], expected[:1])


def patches_after(extra):
    def as_planes(tokens):
        side = int((tokens.shape[1] - extra) ** 0.5)
        return tokens[:, extra:].transpose(1, 2).unflatten(2, (side, side))

    return as_planes


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "form", "layer", "extra", "read_at"),
    [
        ("deit", "sdpa", "1.layernorm_before", 2, slice(0, 1)),
        ("convnext", "eager", ".layers.0", None, None),
        ("vit", "eager", "1.layernorm_before", 1, slice(0, 1)),
        ("vit", "decomposed", "1.layernorm_before", 1, slice(0, 1)),
        ("beit", "eager", "1.layernorm_after", 1, slice(1, None)),
        ("dinov2_with_registers", "sdpa", ".layernorm", 10, slice(0, 1)),
        ("swin", "eager", "swin.layernorm", 0, None),
        ("mobilenet_v2", "eager", "conv_1x1.activation", None, None),
    ],
)
def test_an_image(name, form, layer, extra, read_at):
    model = built(name, "ImageClassification", "eager" if form == "eager" else "sdpa")
    x = randn(1, 3, 32, 32)
    if name == "mobilenet_v2":
        # In float32, rounding puts a ReLU6 on either side of its kink, which moves the map by 1%.
        model, x = model.double(), randn(1, 3, 64, 64).double()
    program = exported(model, {"pixel_values": x}, form)
    for method in peers.OF_THE_INPUT:
        why = pt2kit.explain(program, method=method, n_steps=STEPS, target=1)
        expected = peers.for_image(method, model, x, 1, STEPS)
        assert_same_map(why.attributions["pixel_values"].float(), expected)

    why = pt2kit.explain(program, method="grad-cam")
    assert why.layer.endswith(layer)
    as_planes = torch.clone if extra is None else patches_after(extra)
    expected = peers.grad_cam(model, why.layer, x, why.target, as_planes)
    assert_same_map(why.attributions["pixel_values"].float(), expected)

    if read_at is None:
        with pytest.raises(InputError, match="one stack of layers"):
            pt2kit.explain(program, method="attention")
        return
    model.set_attn_implementation("eager")
    shares = peers.rollout(model, {"pixel_values": x})[:, read_at].mean(1)
    why = pt2kit.explain(program, method="attention")
    assert_same_map(why.attributions["pixel_values"], peers.over(x, as_planes(shares[..., None])))


def test_padding_on_the_left():
    model, inputs = built("llama", "CausalLM", "sdpa"), padded("left")
    why = pt2kit.explain(program_of(model, (), inputs), n_steps=STEPS)
    expected = peers.for_text("integrated-gradients", model, inputs, why.target, STEPS)
    assert [part.weight for part in why.parts] == pytest.approx(expected[0, 2:].tolist(), abs=1e-3)
    assert why.position == 8


def test_another_position_can_be_explained(language_file):
    program = pt2kit.load(language_file)
    why = pt2kit.explain(program, method="gradient", position=2)
    lengths = why.attributions["input_ids"][0]
    assert why.score == pytest.approx(float(pt2kit.run(program)["logits"][0, 2].detach().max()))
    assert lengths[:3].all() and not lengths[3:].any()


def test_ids_that_are_transposed_cut_and_embedded_twice():
    def forward(model, ids):
        return model.first(ids.t()).sum(0) + model.second(ids[:, 1:]).sum(1)

    model = Lambda(forward, first=nn.Embedding(9, 3), second=nn.Embedding(9, 3))
    ids = torch.randint(1, 9, (2, 4))
    first, second = (table.weight[ids, 1] - table.weight[0, 1] for table in model.children())
    (actual,) = pt2kit.explain(program_of(model, (ids,)), target=1).attributions.values()
    assert_same_map(actual, first + second * (torch.arange(4) > 0))


def test_rows_that_affect_each_other_are_not_stacked():
    def forward(model, x):
        return model.head(x + x.mean(0)).tanh()

    model, x = Lambda(forward, head=nn.Linear(4, 3)), randn(1, 4)
    why = pt2kit.explain(program_of(model, (x,)), method="occlusion", target=0)
    drops = [model(x)[0, 0] - model(x * (torch.arange(4) != n))[0, 0] for n in range(4)]
    assert_same_map(*why.attributions.values(), torch.stack(drops)[None])


def test_patches_are_found_before_a_class_token():
    def forward(model, x):
        patches = model.cut(x).flatten(2).transpose(1, 2)
        tokens = model.norm(torch.cat([patches, torch.ones(1, 1, 4)], 1))
        return tokens.mean(1)

    model = Lambda(forward, cut=nn.Conv2d(3, 4, 4, 3), norm=nn.LayerNorm(4))
    x = randn(1, 3, 10, 16)
    why = pt2kit.explain(program_of(model, (x,)))
    expected = model.norm(model.cut(x).permute(0, 2, 3, 1))[..., why.target].relu() / 16
    assert_same_map(why.layer_map, expected[None])


def test_an_image_with_no_layer_over_it_gets_integrated_gradients():
    model = nn.Sequential(nn.Flatten(), nn.Linear(16, 3), nn.Softmax(1))
    x = randn(1, 1, 4, 4)
    why = pt2kit.explain(program_of(model, (x,)))
    assert why.method == "integrated-gradients"
    assert why.probability == pytest.approx(float(model(x).detach().max()))


def test_a_single_score_has_no_probability():
    assert pt2kit.explain(program_of(nn.Linear(4, 1), (randn(1, 4),))).probability is None


@pytest.mark.parametrize(
    ("model", "shape", "message"),
    [
        (nn.Conv2d(3, 2, 1), (1, 3, 4, 4), r"neither \[1, classes\]"),
        (nn.Linear(4, 3), (4,), "no float input with a batch axis"),
    ],
)
def test_what_is_no_row_of_scores_is_refused(model, shape, message):
    with pytest.raises(InputError, match=message):
        pt2kit.explain(program_of(model, (randn(*shape),)))
