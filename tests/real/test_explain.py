"""Every method on pretrained models, beside Captum or the eager model."""

import pytest
import torch

import pt2kit
from tests import zoo
from tests.interpret.explain import peers
from tests.interpret.explain.peers import assert_same_map

pytestmark = pytest.mark.filterwarnings("ignore:.*(converged|Captum|hooks|gradients)")
STEPS = 4
WORDS = 9


@pytest.fixture(params=["stock", "hub"])
def program(request, real):
    """A stock export with a fixed batch of one, or what `pt2 export hf:ID` makes."""
    if real not in ("resnet50", "distilbert", "gpt2"):
        pytest.skip("it is explained as the others are")
    if request.param == "stock":
        return pt2kit.load(zoo.archive(real))
    return pt2kit.export(f"hf:{zoo.MODELS[real].hub_id}")


def test_every_method_is_its_peers(program, real):
    model, inputs = zoo.eager(real), zoo.inputs(real)
    if real == "resnet50":
        check_image(program, model, inputs["pixel_values"])
        return
    inputs["attention_mask"][:, WORDS:] = 0
    if not isinstance(program.inputs[0].spec.shape[1], int):
        inputs = {name: tensor[:, : WORDS + 2] for name, tensor in inputs.items()}
    check_text(program, model, inputs, is_language_model=real == "gpt2")


def check_image(program, model, x):
    target = int(model(x).logits.argmax())
    for method in (*peers.OF_THE_INPUT, "grad-cam"):
        why = pt2kit.explain(program, (), {"pixel_values": x}, method=method, n_steps=STEPS)
        if method == "grad-cam":
            expected = peers.grad_cam(model, "resnet.encoder.stages.3", x, target)
        else:
            expected = peers.for_image(method, model, x, target, STEPS)
        # In a batch of another size, rounding sends a few of the ReLUs the other way.
        share = 0.05 if method == "integrated-gradients" else 2e-3
        assert_same_map(why.attributions["pixel_values"], expected, share)


def check_text(program, model, inputs, is_language_model):
    def ours(method):
        return pt2kit.explain(program, (), inputs, method=method, n_steps=STEPS).attributions

    # The peers have no padding at all.
    words = {name: tensor[:, :WORDS] for name, tensor in inputs.items()}
    target = int(peers.text_scores(model)(*words.values()).argmax())
    for method in peers.OF_THE_INPUT:
        expected = peers.for_text(method, model, words, target, STEPS)
        assert_same_map(ours(method)["input_ids"][:, :WORDS], expected)
    model.set_attn_implementation("eager")
    expected = peers.rollout(model, words)[:, -1 if is_language_model else 0]
    assert_same_map(ours("attention")["input_ids"][:, :WORDS], expected)
    if is_language_model:
        expected = peers.lens(model, words, model.transformer.h, model.transformer.ln_f)
        assert_same_map(torch.cat(list(ours("logit-lens").values())), expected, 1e-4)
