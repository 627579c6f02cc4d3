import copy

import pytest
import torch
from torch import nn

import pt2kit
from tests import models
from tests.files import ARCHIVES, program_of
from tests.models import Lambda, assert_identical, hooked, randn
from tests.runtime.probes.test_capture import Branches, blocks_model, pair_model, squares
from tests.samples.archives.make_archives import build

BUILDERS = {
    "convnet": models.convnet,
    "language": models.language_model,
    "blocks": lambda: (blocks_model(), (randn(2, 4),)),
}


@pytest.fixture(params=BUILDERS)
def pair(request):
    model, args = BUILDERS[request.param]()
    return model, pt2kit.to_module(program_of(model, args)), args


def test_it_has_the_originals_tree_and_state(pair):
    model, ours, args = pair
    assert [name for name, _ in ours.named_modules()] == [name for name, _ in model.named_modules()]
    assert_identical(dict(ours.named_parameters()), dict(model.named_parameters()))
    assert list(ours.state_dict()) == list(model.state_dict())
    state = {name: tensor * 2 for name, tensor in model.state_dict().items()}
    for module in (model, ours):
        module.load_state_dict(state)
    assert_identical((ours(*args), copy.deepcopy(ours)(*args)), (model(*args),) * 2)


def test_hooks_see_what_they_see_on_the_original(pair):
    results = []
    for module in pair[:2]:
        with hooked(module, gradients=True) as seen:
            squares(module(*pair[2])).backward()
        results.append((list(seen), list(seen.values()), [value.grad for value in seen.values()]))
    assert results[0][0] == results[1][0]
    torch.testing.assert_close(results[1][1:], results[0][1:])


def test_an_optimiser_trains_it(pair):
    for module in pair[:2]:
        optimiser = torch.optim.SGD(module.parameters(), lr=1e-4)
        for _ in range(2):
            optimiser.zero_grad()
            squares(module(*pair[2])).backward()
            optimiser.step()
    torch.testing.assert_close(dict(pair[1].state_dict()), dict(pair[0].state_dict()))


def test_hooks_replace_values_and_gradients_and_can_be_removed():
    model, args = models.language_model()
    results = []
    for module in (model, pt2kit.to_module(program_of(model, args))):
        layer, seen = module.layers[1], []
        handles = [
            layer.norm.register_forward_pre_hook(lambda _, inputs: inputs[0].flip(-1)),
            layer.attn.register_forward_hook(lambda _, inputs, output: output * 2 + inputs[0]),
            layer.mlp.register_full_backward_hook(
                lambda _, gin, gout, seen=seen: seen.extend((*gin, *gout)) or (gin[0] * 3,)
            ),
        ]
        output = module(*args)
        squares(output).backward()
        for handle in handles:
            handle.remove()
        results.append((output, seen, module.embed.weight.grad, module(*args)))
    torch.testing.assert_close(*results)


def test_a_replaced_input_does_not_leak_through_a_cast():
    model = Lambda(lambda m, x: m.norm(x) + x, norm=Lambda(lambda m, x: x.to(torch.float32) * 2))
    program = program_of(model, (randn(3),))
    ours = pt2kit.to_module(program)
    ours.norm.register_forward_pre_hook(lambda _, inputs: inputs[0] * 0)
    patched = pt2kit.capture(program, replace={"norm#in0": torch.zeros_like}).output
    assert_identical((ours(randn(3)), patched), (randn(3),) * 2)


def test_a_hook_inside_a_branch_fires_when_it_is_taken():
    ours, fired = (
        pt2kit.to_module(program_of(nn.Sequential(Branches()), (randn(2, 4),), strict=True)),
        [],
    )
    for name, module in ours.named_modules():
        module.register_forward_hook(lambda *_, name=name: fired.append(name))
    ours(-torch.ones(2, 4))
    assert fired == ["0.both", "0.no", "0", ""]


@pytest.mark.parametrize("name", ["stateful", "stateful_core"])
def test_buffers_persist_and_inputs_are_mutated(name):
    model, args, _, _ = build(name)
    ours, own_args = (
        pt2kit.to_module(pt2kit.load(ARCHIVES / f"torch-2.13/{name}.pt2")),
        copy.deepcopy(args),
    )
    for _ in range(3):
        torch.testing.assert_close(
            (ours(*own_args), own_args, ours.total), (model(*args), args, model.total)
        )


def test_it_moves_to_another_dtype_and_device():
    model, args, kwargs, _ = build("dynamic")
    ours = pt2kit.to_module(pt2kit.load(ARCHIVES / "torch-2.13/dynamic.pt2")).double()
    args = [tensor.double() for tensor in args]
    assert_identical(ours(*args, **kwargs), model.double()(*args, **kwargs))
    tied = pt2kit.to_module(pt2kit.load(ARCHIVES / "torch-2.13/tied.pt2")).to("meta")
    assert tied(*build("tied")[1]).is_meta


@pytest.mark.parametrize("training", [False, True])
def test_the_other_mode_is_refused(training):
    ours = pt2kit.to_module(program_of(nn.Sequential(nn.Dropout()).train(training), (randn(2),)))
    assert ours.train(training).training is training
    with pytest.raises(pt2kit.Error, match="baked"):
        ours.train(not training)


def test_what_the_graph_cannot_honour_is_refused(convnet_file):
    ours = pt2kit.to_module(pt2kit.load(convnet_file))
    with pytest.raises(pt2kit.Error, match="extract"):
        ours.head(randn(4))
    ours.head = nn.Identity()
    with pytest.raises(pt2kit.Error, match="'head' was replaced"):
        ours(randn(2, 3, 8, 8))


@pytest.mark.parametrize("rows", [1, 2, 5])
@pytest.mark.parametrize("name", BUILDERS)
def test_any_batch(name, rows):
    model, (example,) = BUILDERS[name]()
    program, x = (
        program_of(model, (example,)),
        torch.cat([example, example.flip(-1), example.roll(1)])[:rows],
    )
    with hooked(model, gradients=True) as seen:
        squares(expected := model(x)).backward()
    trace = pt2kit.capture(program, (x,), any_batch=True, grad_of=squares)
    ours = pt2kit.to_module(program, any_batch=True)
    with hooked(ours, gradients=True) as own:
        squares(hooked_output := ours(x)).backward()
    tolerance = {"rtol": 2e-2, "atol": 2e-2} if name == "blocks" else {"rtol": 1e-4, "atol": 1e-3}
    outputs = (pt2kit.run(program, (x,), any_batch=True), trace.output, ours(x), hooked_output)
    torch.testing.assert_close(outputs, (expected,) * 4, **tolerance)
    torch.testing.assert_close((dict(trace.activations), own), (seen, seen), **tolerance)
    gradients = [{address: value.grad for address, value in d.items()} for d in (own, seen)]
    torch.testing.assert_close(
        (dict(trace.gradients), gradients[0]), (gradients[1],) * 2, **tolerance
    )


def test_any_batch_loops_where_vmap_cannot_go():
    def forward(_, x, shared):
        total = shared.new_zeros(x.shape)
        return total.add_(x) + shared  # Vmap can't write rows to a tensor that has none.

    model = Lambda(forward)
    program, x = program_of(model, (randn(1, 3), randn(3))), randn(4, 3)
    expected = x + randn(3)
    torch.testing.assert_close(pt2kit.run(program, (x, randn(3)), any_batch=True), expected)
    with pytest.raises(pt2kit.Error, match="not one batch"):
        pt2kit.run(program, (x, randn(2)), any_batch=True)


@pytest.mark.parametrize("address", ["blocks.0.conv2", "blocks.0.bn", "blocks.0", "blocks.1.relu"])
def test_patching_gives_what_the_same_hook_does(convnet_file, address):
    model, args = models.convnet()
    scale = torch.tensor(0.5, requires_grad=True)
    model.get_submodule(address).register_forward_hook(lambda _, __, output: output.flip(0) * scale)
    with hooked(model, gradients=True) as seen:
        squares(expected := model(*args)).backward()
    trace = pt2kit.capture(
        pt2kit.load(convnet_file), replace={address: lambda t: t.flip(0) * scale}, grad_of=squares
    )
    torch.testing.assert_close((trace.output, dict(trace.activations)), (expected, seen))
    torch.testing.assert_close(dict(trace.gradients), {a: value.grad for a, value in seen.items()})


def test_a_replacement_tensor_is_not_written_to(convnet_file):
    model, args = models.convnet()
    patch = randn(2, 4, 8, 8)
    model.blocks[0].bn.register_forward_hook(lambda *_: patch.clone())
    trace = pt2kit.capture(pt2kit.load(convnet_file), replace={"blocks.0.bn": patch})
    assert_identical((trace.output, patch), (model(*args), randn(2, 4, 8, 8)))


def test_patching_weights_and_attention(language_file):
    model, args = models.language_model()
    program = pt2kit.load(language_file)
    model.layers[1].attn.proj.weight.data.zero_()
    for replace in (
        {"weight:layers.1.attn.proj.weight": torch.zeros_like},
        {"layers.1.attn#probs": torch.zeros_like},
    ):
        torch.testing.assert_close(pt2kit.capture(program, replace=replace).output, model(*args))


@pytest.mark.parametrize(
    ("replace", "message"),
    [
        ({"%add": randn(2)}, r"must have shape \[3\], but is \[2\]"),
        ({"pair": torch.neg}, "ambiguous"),
        ({"%add": 0}, "tensor or a function"),
    ],
)
def test_a_bad_patch_is_refused(replace, message):
    with pytest.raises(pt2kit.Error, match=message):
        pt2kit.capture(program_of(pair_model(), (randn(3),)), replace=replace)
