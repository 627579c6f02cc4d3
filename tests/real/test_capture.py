import pytest
import torch

import pt2kit
from tests import zoo
from tests.files import in_new_process
from tests.models import assert_identical, hooked


@pytest.fixture(scope="module")
def program(real):
    return pt2kit.load(zoo.archive(real))


def test_outputs_are_stocks_bit_for_bit(real, program):
    zoo.eager(real)  # Stock load needs the output's class to be registered.
    stock = torch.export.load(zoo.archive(real)).module()
    for mode, inputs in (
        (torch.enable_grad, zoo.inputs(real)),
        (torch.no_grad, zoo.inputs(real, 3, 9) if real == "smollm2" else zoo.inputs(real)),
    ):
        with mode():
            assert_identical(dict(pt2kit.run(program, (), inputs)), dict(stock(**inputs)))


def test_activations_and_gradients_match_eager(real, program):
    model, inputs = zoo.eager(real), zoo.inputs(real)
    with hooked(model) as seen:
        model(**inputs)
    trace = pt2kit.capture(program, (), inputs, grad_of=lambda output: output.logits.amax(-1).sum())
    leaves = pt2kit.capture(program, (), inputs, select="is:leaf").activations
    assert set(seen) == set(trace.activations) | (set(trace.empty) & set(seen))
    differing = {
        address
        for address, value in trace.activations.items()
        if value.shape != seen[address].shape
        or not torch.allclose(value, seen[address], 1e-4, 1e-4)
    }
    assert not differing & set(leaves)
    assert len(differing - set(trace.ambiguous)) <= 1
    assert len(trace.ambiguous) <= 0.05 * (len(trace.activations) - len(leaves))
    with hooked(model, gradients=True) as seen:
        model(**inputs).logits.amax(-1).sum().backward()
    for address in trace.gradients.keys() - differing:
        if (expected := seen[address].grad) is not None:
            slack = 1e-3 * expected.abs().max().item()
            torch.testing.assert_close(trace.gradients[address], expected, rtol=1e-3, atol=slack)


def test_attention_probabilities_match_eager_attention(real, program):
    if real == "resnet50":
        pytest.skip("it has no attention")
    with torch.no_grad():
        output = zoo.eager(real, attn_implementation="eager")(
            **zoo.inputs(real), output_attentions=True
        )
        trace = pt2kit.capture(program, select="type:*Attention#probs")
    if real == "whisper":
        decoder = zip(output.decoder_attentions, output.cross_attentions, strict=True)
        expected = [*output.encoder_attentions, *(probs for pair in decoder for probs in pair)]
    else:
        expected = list(output.attentions)
    torch.testing.assert_close(list(trace.activations.values()), expected, rtol=1e-3, atol=1e-3)


def test_the_command_works_without_transformers(real, tmp_path):
    entry, out = zoo.MODELS[real], tmp_path / "acts.safetensors"
    code = "import sys; sys.modules['transformers'] = None; from pt2kit._cli import main; main()"
    options = ("--select", entry.blocks, "--grad", entry.objective, "-o", out)
    table = in_new_process(code, "capture", zoo.archive(real), *options)
    assert "grad norm" in table and "none" not in table and out.exists()
