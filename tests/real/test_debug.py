import copy
import math

import pytest
import torch
from captum.attr import LayerGradCam, LayerIntegratedGradients

import pt2kit
from tests import zoo
from tests.files import program_of
from tests.judge.test_reduce import has_chain


def only(real, *names):
    if real not in names:
        pytest.skip(f"it is written for {' and '.join(names)}")


def test_no_false_alarm(real):
    program = pt2kit.load(zoo.archive(real))
    for candidate in (program, zoo.eager(real), pt2kit.decompose(program)):
        result = pt2kit.compare(program, candidate)
        assert result.ok, result.verdict
        assert len(result.unpaired_reference) <= 2
    assert pt2kit.find_nan(program).ok


def test_two_exports_differ_in_the_changed_layer_alone(real):
    only(real, "resnet50")
    model = zoo.eager(real)
    assert pt2kit.diff(zoo.archive(real), torch.export.export(model, (), zoo.inputs(real))).ok
    model.get_submodule(path := "resnet.encoder.stages.1.layers.2.layer.0.normalization").eps = 0.1
    changes = pt2kit.diff(
        zoo.archive(real), torch.export.export(model, (), zoo.inputs(real))
    ).changes
    assert [change.module for change in changes] == [path]


def test_a_spoiled_scale_of_a_quantised_resnet_ranks_first(real):
    only(real, "resnet50")
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
    from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

    inputs = zoo.inputs(real)
    quantizer = x86.X86InductorQuantizer().set_global(
        x86.get_default_x86_inductor_quantization_config()
    )
    prepared = prepare_pt2e(torch.export.export(zoo.eager(real), (), inputs).module(), quantizer)
    prepared(**inputs)
    converted = convert_pt2e(prepared)
    convolution = converted.graph.find_nodes(
        op="call_function", target=torch.ops.aten.conv2d.default
    )[20]
    converted.get_buffer(convolution.args[1].args[1].target).mul_(1.5)
    layer = list(convolution.meta["nn_module_stack"].values())[-2][0]
    result = pt2kit.compare(zoo.archive(real), torch.export.export(converted, (), inputs))
    assert result.ranking[0] == f"{layer}.normalization"


def test_a_planted_nan_is_traced_forward_and_backward(real):
    only(real, "gpt2")
    for plant, grad_of in (
        (lambda x: x.sqrt(), None),
        (lambda x: x.where(x < 0, x.sqrt()), lambda o: o.logits.sum()),
    ):
        model = zoo.eager(real)
        model.transformer.h[7].mlp.act.forward = plant
        found = pt2kit.find_nan(
            pt2kit.load(torch.export.export(model, (), zoo.inputs(real))), grad_of=grad_of
        )
        assert (found.node, found.module) == ("sqrt", "transformer.h.7.mlp.act")
        assert found.phase == ("backward" if grad_of else "forward")


def test_reduce_finds_two_adjacent_operators(real):
    only(real, "resnet50")
    tried = []
    small = pt2kit.reduce(
        pt2kit.load(zoo.archive(real)),
        lambda part: tried.append(1) or has_chain(part, "relu", "adaptive_avg_pool2d"),
    )
    assert len(small.flow.steps) == 2 and len(tried) <= 40


def test_captum_gives_the_same_attributions(real):
    only(real, "resnet50", "distilbert")
    layer = {"resnet50": "resnet.encoder.stages.3", "distilbert": "distilbert.embeddings"}[real]
    first, *rest = (torch.cat([t, t.flip(-1)]) for t in zoo.inputs(real).values())
    results = []
    for model in (
        zoo.eager(real),
        pt2kit.to_module(pt2kit.load(zoo.archive(real)), any_batch=True),
    ):

        def logits(*inputs, model=model):
            return model(*inputs).logits

        options = {"target": 1, "additional_forward_args": tuple(rest)}
        cam = LayerGradCam(logits, model.get_submodule(layer)).attribute(first, **options)
        integrated = LayerIntegratedGradients(logits, model.get_submodule(layer)).attribute(
            first, n_steps=3, **options
        )
        results.append((cam, integrated))
    for ours, expected in zip(*results[::-1], strict=True):
        torch.testing.assert_close(
            ours, expected, rtol=1e-3, atol=1e-3 * expected.abs().max().item()
        )


@pytest.mark.download
def test_a_fault_in_a_static_cache_llama_shows_from_the_second_step():
    import transformers
    from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

    sizes = {
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
    }
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=50, initializer_range=0.2, **sizes)
    ).eval()
    model.generation_config = transformers.GenerationConfig(
        use_cache=True,
        cache_implementation="static",
        cache_config={"batch_size": 1, "max_cache_len": 8},
    )
    steps = [
        {"input_ids": torch.tensor([[n + 3]]), "cache_position": torch.tensor([n])}
        for n in range(3)
    ]
    spoiled = copy.deepcopy(model)
    spoiled.model.rotary_emb.inv_freq.mul_(math.pi)
    sides = [
        program_of(TorchExportableModuleWithStaticCache(m), (), steps[0]) for m in (model, spoiled)
    ]
    result = pt2kit.compare(*sides, steps=steps)
    assert (result.step, result.culprit) == (
        1,
        "model.model.rotary_emb",
    ) and ".layers.0." in result.buffer
    assert pt2kit.compare(sides[0], sides[0], steps=steps).ok
