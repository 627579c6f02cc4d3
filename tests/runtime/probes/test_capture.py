import pytest
import torch
from torch import nn
from torch.nn import functional

import pt2kit
from tests import models
from tests.files import ARCHIVES, needs_torch, program_of
from tests.models import Lambda, assert_identical, hooked, randn


def squares(output):
    return sum(leaf.float().square().sum() for leaf in models.tree_leaves(output))


def assert_matches_hooks(model, args, **options):
    """Every module's activation and gradient, against hooks on the eager model."""
    program = program_of(model, args, **options)
    with hooked(model) as values:
        model(*args)
    with hooked(model, gradients=True) as attached:
        squares(model(*args)).backward()
    plain, trace = pt2kit.capture(program, args), pt2kit.capture(program, args, grad_of=squares)
    assert list(plain.activations) == list(trace.activations) == list(values)
    for address, expected in values.items():
        torch.testing.assert_close(plain.activations[address], expected, msg=address)
        assert_identical(trace.activations[address], plain.activations[address])
        gradient = attached[address].grad
        slack = 0 if gradient is None else 1e-6 * gradient.abs().max().item()
        torch.testing.assert_close(trace.gradients[address], gradient, rtol=1e-5, atol=slack)
    return trace


@pytest.mark.parametrize("decompose", [False, True])
@pytest.mark.parametrize("build", [models.convnet, models.language_model])
def test_every_module_matches_eager_hooks(build, decompose):
    assert assert_matches_hooks(*build(), decompose=decompose).ambiguous == ()


def test_strict_export_gives_the_same_addresses():
    assert "blocks.1.relu@1" in assert_matches_hooks(*models.convnet(), strict=True).activations


def test_a_write_to_a_returned_view_changes_neither_value_nor_gradient():
    model = nn.Sequential(nn.Linear(4, 4), nn.Flatten(), nn.ReLU(inplace=True), nn.Linear(12, 2))
    assert_matches_hooks(model, (randn(2, 3, 4),))


def test_only_overwritten_tensors_are_copied():
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True), nn.Flatten(0))
    trace = pt2kit.capture(program_of(model, (randn(2, 4),)))
    linear, relu, flat = (tensor.data_ptr() for tensor in trace.activations.values())
    assert linear != relu == flat == trace.output.data_ptr()


def test_lookups_take_both_spellings_and_explain_a_miss(convnet_file):
    trace = pt2kit.capture(pt2kit.load(convnet_file), select="blocks.0.relu")
    assert list(trace.activations) == ["blocks.0.relu", "blocks.0.relu@1"]
    assert trace.activations["blocks.0.relu@0#0"] is trace.activations["blocks.0.relu"]
    with pytest.raises(KeyError, match="Did you mean 'blocks.0.relu'"):
        trace.activations["block.0.relu"]
    with pytest.raises(pt2kit.Error, match="Pass grad_of"):
        trace.gradients["blocks.0.relu"]


def pair_model():
    pair = Lambda(lambda m, x, y: (x.sin(), y.cos()))
    return Lambda(lambda m, x: (p := m.pair(x * 2, x * 3))[1] * 2 + p[0], pair=pair)


def test_several_outputs_are_all_on_offer_and_marked():
    x = randn(3)
    trace = pt2kit.capture(program_of(pair_model(), (x,)), select="pair#*")
    assert trace.ambiguous == ("pair", "pair#1")
    assert_identical(list(trace.activations.values()), [(x * 3).cos(), (x * 2).sin()])


def test_a_preserved_signature_settles_the_order():
    x = randn(3)
    program = program_of(pair_model(), (x,), preserve_module_call_signature=("pair",))
    trace = pt2kit.capture(program, select=["pair#*", "pair#in*"])
    assert trace.ambiguous == ()
    expected = {
        "pair#in0": x * 2,
        "pair#in1": x * 3,
        "pair": (x * 2).sin(),
        "pair#1": (x * 3).cos(),
    }
    assert_identical(dict(trace.activations), expected)


def test_an_unused_result_makes_the_call_ambiguous():
    model = Lambda(lambda m, x: m.pair(x)[1] + 1, pair=Lambda(lambda m, x: (x.sin(), x.cos())))
    assert pt2kit.capture(program_of(model, (randn(3),))).ambiguous == ("pair",)


@pytest.mark.parametrize("used", [0, 1, slice(None)])
def test_multihead_attention_gives_its_output_first(used):
    attention = nn.MultiheadAttention(8, 2, batch_first=True).eval()
    model = Lambda(lambda m, x: squares(m.attn(x, x, x)[::-1][used]), attn=attention)
    x = randn(2, 3, 8)
    trace = pt2kit.capture(program_of(model, (x,)), select=["attn#*", "attn#probs"])
    torch.testing.assert_close(
        (trace.activations["attn"], trace.activations["attn#1"]), attention(x, x, x)
    )
    per_head = attention(x, x, x, average_attn_weights=False)[1]
    torch.testing.assert_close(trace.activations["attn#probs"], per_head)
    assert trace.ambiguous == ()


@pytest.mark.filterwarnings("ignore:The tensor attributes")
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.parametrize("shape", [(2, 3, 4), (3, 4)])
def test_a_recurrent_module_gives_its_sequence_first(kind, shape):
    rnn, x = kind(4, 5, batch_first=True), randn(*shape)
    model = Lambda(lambda m, x: models.tree_leaves(m.rnn(x))[-1] * 2, rnn=rnn)
    trace = pt2kit.capture(program_of(model, (x,)), select="rnn#*")
    torch.testing.assert_close(list(trace.activations.values()), models.tree_leaves(rnn(x)))
    assert trace.ambiguous == ()


def test_a_cast_of_its_input_is_not_what_a_norm_returned():
    norm = Lambda(lambda m, x: x.to(torch.float32) * 2)
    model = Lambda(lambda m, x: (h := m.first(x)) + m.norm(h), first=nn.Linear(3, 3), norm=norm)
    assert assert_matches_hooks(model, (randn(2, 3),)).ambiguous == ()


def test_a_module_that_writes_into_its_input_returns_that_input():
    def bump(m, x):
        x[:, :2] += 1
        return x

    model = Lambda(lambda m, x: m.bump(x * 2).sin(), bump=Lambda(bump))
    x = torch.zeros(1, 3)
    trace = pt2kit.capture(program_of(model, (x,)), select=["bump", "bump#in0"])
    assert [t.tolist() for t in trace.activations.values()] == [[[0, 0, 0]], [[1, 1, 0]]]


def blocks(m, x):
    hidden = m.first(x)
    with torch.no_grad():
        frozen = m.frozen(hidden)
    with torch.autocast("cpu", dtype=torch.bfloat16):
        low = m.low(hidden)
    return frozen + low


def blocks_model():
    return Lambda(blocks, first=nn.Linear(4, 4), frozen=nn.Linear(4, 4), low=nn.Linear(4, 4))


def test_modules_inside_no_grad_and_autocast_are_captured():
    trace = assert_matches_hooks(blocks_model(), (randn(2, 4),))
    assert trace.activations["low"].dtype == torch.bfloat16
    assert trace.gradients["frozen"] is None


def test_gradients_can_pass_no_grad():
    inner, x = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), randn(2, 4)
    program = program_of(Lambda(torch.no_grad()(lambda m, x: m.inner(x)), inner=inner), (x,))
    assert set(pt2kit.capture(program, grad_of=torch.sum).gradients.values()) == {None}
    trace = pt2kit.capture(program, grad_of=torch.sum, through_no_grad=True)
    torch.testing.assert_close(trace.gradients["inner.0"], 1 - inner(x).square())


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.both, self.yes, self.no = (nn.Linear(4, 4) for _ in range(3))

    def forward(self, x):
        return torch.cond(
            x.sum() > 0, lambda t: self.yes(self.both(t)), lambda t: self.no(self.both(t * 2)), (x,)
        )


@pytest.mark.parametrize("strict", [False, True])
def test_modules_inside_cond_are_captured(strict):
    model, x = nn.Sequential(Branches()), randn(2, 4).abs()
    program, inner = program_of(model, (x,), strict=strict), model[0]
    taken = pt2kit.capture(program, (x,), grad_of=torch.sum)
    assert list(taken.activations) == ["0.both", "0.yes", "0"]
    assert_identical(taken.activations["0.both"], inner.both(x))
    torch.testing.assert_close(taken.gradients["0.both"], inner.yes.weight.sum(0).expand(2, 4))
    other = pt2kit.capture(program, (-x,), select=["**", "0#in0", "%cond/true/*"])
    assert list(other.activations) == ["0#in0", "0.both", "0.no", "0"]
    assert_identical(other.activations["0.both"], inner.both(-x * 2))
    with pytest.raises(pt2kit.Error, match="didn't run"):
        other.activations["0.yes"]


def test_a_value_in_a_loop_is_captured_on_every_turn():
    def count(m, x):
        return torch.while_loop(lambda v: v.sum() < 3, lambda v: (v + 1,), (x,))

    trace = pt2kit.capture(program_of(Lambda(count), (torch.zeros(1),)), select="op:add")
    assert {address: value.item() for address, value in trace.activations.items()} == {
        "%while_loop/body/add": 1,
        "%while_loop/body/add@1": 2,
        "%while_loop/body/add@2": 3,
    }


def test_a_value_inside_vmap_comes_whole():
    needs_torch("2.10", "save vmap")
    x = randn(3, 2)
    model = Lambda(lambda m, x: torch.vmap(m.inner)(x), inner=nn.Tanh())
    assert_identical(pt2kit.capture(program_of(model, (x,))).activations["inner"], x.tanh())


def test_gradients_reach_activations_of_a_frozen_model_on_integers():
    model, args = models.language_model()
    with hooked(model, gradients=True) as seen:
        squares(model(*args)).backward()
    trace = pt2kit.capture(program_of(model.requires_grad_(False), args), grad_of=squares)
    torch.testing.assert_close(dict(trace.gradients), {a: value.grad for a, value in seen.items()})


def test_gradients_reach_weights_and_float_inputs():
    model, (x,) = models.convnet()
    program = program_of(model, (x,))
    trace = pt2kit.capture(program, (x,), select=["weight:**", "input:*"], grad_of=squares)
    assert not x.requires_grad
    squares(model(x.requires_grad_())).backward()
    torch.testing.assert_close(trace.gradients["input:x"], x.grad)
    for name, parameter in model.named_parameters():
        torch.testing.assert_close(trace.gradients[f"weight:{name}"], parameter.grad)
    assert trace.gradients["weight:blocks.0.bn.running_mean"] is None


def test_a_tied_weight_has_its_whole_gradient_under_both_names(language_file):
    model, args = models.language_model()
    squares(model(*args)).backward()
    picks = ["weight:embed.weight", "weight:head.weight", "input:*"]
    trace = pt2kit.capture(pt2kit.load(language_file), args, select=picks, grad_of=squares)
    torch.testing.assert_close(
        [trace.gradients[a] for a in picks[:2]], [model.head.weight.grad] * 2
    )
    assert trace.gradients["input:input_ids"] is None


@pytest.mark.parametrize("decompose", [False, True])
def test_backward_passes_a_write_into_a_slice_of_a_sigmoid(decompose):
    def detect(m, x):
        boxes = m.linear(x).sigmoid()
        boxes[..., :2] = boxes[..., :2] * 2 - 0.5
        boxes[..., 2:].mul_(boxes[..., :2])
        return boxes

    model, x = Lambda(detect, linear=nn.Linear(4, 4)), randn(3, 4)
    with torch.no_grad():
        program = program_of(model, (x,), decompose=decompose)
    hidden = model.linear(x)
    centre = hidden.sigmoid()[..., :2] * 2 - 0.5
    expected = torch.cat([centre, hidden.sigmoid()[..., 2:] * centre], -1)
    trace = pt2kit.capture(program, grad_of=squares)
    torch.testing.assert_close(trace.output, expected)
    torch.testing.assert_close(
        trace.gradients["linear"], *torch.autograd.grad(squares(expected), hidden)
    )


def test_backward_passes_a_write_into_one_piece_of_a_split():
    def scale_half(m, x):
        hidden = m.act(x)
        hidden.chunk(2)[0].mul_(3)
        return hidden

    trace = pt2kit.capture(
        program_of(Lambda(scale_half, act=nn.Tanh()), (randn(4),)), grad_of=torch.sum
    )
    assert trace.gradients["act"].tolist() == [3, 3, 1, 1]


def test_a_module_without_nodes_is_reported():
    program = program_of(nn.Sequential(nn.Linear(2, 2), nn.Identity()), (randn(2),))
    trace = pt2kit.capture(program)
    assert (list(trace.activations), trace.empty) == (["0"], ("1",))
    for attempt in (lambda: trace.activations["1"], lambda: pt2kit.capture(program, select="1")):
        with pytest.raises(pt2kit.Error, match="left no node"):
            attempt()


@pytest.mark.parametrize("decompose", [False, True])
@pytest.mark.parametrize("case", ["plain", "causal", "flags", "bias", "grouped"])
def test_attention_probabilities_match_the_formula(case, decompose):
    q, k, v = randn(2, 4, 5, 8), randn(2, 4, 5, 8, seed=2), randn(2, 4, 5, 8, seed=3)
    past = torch.ones(5, 5).tril().bool()
    options, bias = {
        "plain": ({"scale": 0.2}, 0),
        "causal": ({"is_causal": True}, past.float().log()),
        "flags": ({"attn_mask": past.T}, past.T.float().log()),
        "bias": ({"attn_mask": randn(5, 5)}, randn(5, 5)),
        "grouped": ({"enable_gqa": True}, 0),
    }[case]
    heads = [0, 0, 2, 2] if case == "grouped" else [0, 1, 2, 3]
    args = (q, k[:, sorted(set(heads))], v[:, sorted(set(heads))])
    attn = Lambda(lambda m, *qkv: functional.scaled_dot_product_attention(*qkv, **options))
    program = program_of(Lambda(lambda m, *qkv: m.attn(*qkv), attn=attn), args, decompose=decompose)
    trace = pt2kit.capture(program, select="attn#probs", grad_of=squares)
    scores = q @ k[:, heads].mT * options.get("scale", 8**-0.5) + bias
    probs = scores.softmax(-1).requires_grad_()
    squares(probs @ v[:, heads]).backward()
    torch.testing.assert_close(trace.activations["attn#probs"], probs)
    torch.testing.assert_close(trace.gradients["attn#probs"], probs.grad, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision(dtype):
    model, args = models.language_model()
    program = program_of(model.to(dtype), args)
    with hooked(model, gradients=True) as seen:
        model(*args)["logits"].sum().backward()
    trace = pt2kit.capture(program, grad_of=lambda output: output["logits"].sum())
    assert_identical(dict(trace.activations), seen)
    torch.testing.assert_close(trace.gradients["embed"], seen["embed"].grad, rtol=0.05, atol=0.5)


def test_without_the_output_later_nodes_do_not_run():
    model = Lambda(
        lambda m, x, i: m.net(x)[i], net=nn.Sequential(nn.Linear(2, 2), nn.ReLU(inplace=True))
    )
    x, outside = randn(3, 2), torch.tensor([7])
    program = program_of(model, (x, torch.tensor([0])))
    trace = pt2kit.capture(program, (x, outside), select="net", output=False)
    assert trace.output is None
    assert_identical(trace.activations["net"], model.net(x))
    with pytest.raises(pt2kit.Error, match="out of bounds"):
        pt2kit.capture(program, (x, outside), select="net")


@pytest.mark.parametrize("name", ["cnn", "cond", "stateful", "tied", "unbacked", "dynamic"])
def test_any_one_value_is_the_same_without_the_output(name):
    program = pt2kit.load(ARCHIVES / "torch-2.13" / f"{name}.pt2")
    for address, expected in pt2kit.capture(program, select=["%*", "output:*"]).activations.items():
        trace = pt2kit.capture(program, select=address, output=False)
        assert_identical(trace.activations[address], expected)


def test_a_kept_graph_serves_the_callers_own_backward_passes(convnet_file):
    model, args = models.convnet()
    with hooked(model, gradients=True) as seen:
        squares(model(*args)).backward()
    with torch.inference_mode():
        trace = pt2kit.capture(pt2kit.load(convnet_file), (args[0].clone(),), keep_graph=True)
    squares(trace.output).backward()
    for address, expected in seen.items():
        torch.testing.assert_close(trace.activations[address].grad, expected.grad)
        assert trace.gradients[address] is trace.activations[address].grad


def test_a_kept_graph_notices_the_callers_own_writes(convnet_file):
    trace = pt2kit.capture(pt2kit.load(convnet_file), keep_graph=True)
    trace.activations["blocks.0"].detach().zero_()
    with pytest.raises(RuntimeError, match="changed in place"):
        trace.output.sum().backward()


@pytest.mark.parametrize("grad_of", [lambda out: out, lambda out: 3.0, "logits"])
def test_a_bad_objective_is_refused(convnet_file, grad_of):
    with pytest.raises(pt2kit.Error, match="must be a"):
        pt2kit.capture(pt2kit.load(convnet_file), grad_of=grad_of)


@pytest.mark.parametrize(
    "path", sorted(ARCHIVES.glob("*/cnn.pt2"))[1:], ids=lambda p: p.parent.name
)
def test_every_release_gives_the_same_activations(path):
    from tests.samples.archives.make_archives import build

    model, args, _, _ = build("cnn")
    with hooked(model, gradients=True) as seen:
        squares(model(*args)).backward()
    trace = pt2kit.capture(pt2kit.load(path), args, grad_of=squares)
    torch.testing.assert_close(dict(trace.activations), seen)
    torch.testing.assert_close(dict(trace.gradients), {a: value.grad for a, value in seen.items()})
    assert trace.ambiguous == ()
