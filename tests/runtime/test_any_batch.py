"""any_batch gives what the eager model does on the whole batch, or refuses."""

import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

import pt2kit
from pt2kit._runtime.batch.batch_axes import rows_alone
from tests.files import needs_torch, program_of
from tests.models import Lambda, hooked, randn, tree_leaves

WIDTH = 4  # Every axis has this size, and so does one of the exported batches.


def inner(function):
    """A model whose submodule `inner` computes the function."""
    return Lambda(lambda m, x: m.inner(x), inner=Lambda(lambda _, x: function(x)))


def around(module, before=lambda x: x, after=lambda y: y):
    return Lambda(lambda m, x: after(m.inner(before(x))), inner=module).eval()


def time_first(x):
    return x.transpose(0, 1)


def filled(x):
    out = x.new_zeros(len(x), WIDTH, 2 * WIDTH)
    out[..., :WIDTH] = x
    return out + 0.3


def view_written_later(m, x):
    y = x * 2
    m.inner(y).add_(0.3)
    return y


def self_attention(m, x):
    return m.attention(*[time_first(x)] * 3, need_weights=False)[0]


INDEPENDENT = {
    "time first inside": lambda: around(nn.Linear(4, 4), time_first, lambda y: y.sum(0)),
    "batch last": lambda: inner(lambda x: x.permute(1, 2, 0).softmax(0)),
    "merged before": lambda: around(
        nn.Linear(4, 4), lambda x: x.reshape(-1, 4), lambda y: y.view(-1, 4, 4)
    ),
    "merged after": lambda: around(
        nn.Linear(4, 4), lambda x: time_first(x).reshape(-1, 4), lambda y: y.view(4, -1, 4)
    ),
    "gru": lambda: around(nn.GRU(4, 4, batch_first=True)),
    "lstm, time first": lambda: around(nn.LSTM(4, 4), time_first),
    "attention": lambda: Lambda(self_attention, attention=nn.MultiheadAttention(4, 2)).eval(),
    "convolution": lambda: around(nn.Sequential(nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4))),
    "einsum": lambda: inner(lambda x: torch.einsum("bij,bkj->kbi", x, x)),
    "own index": lambda: inner(lambda x: x[torch.arange(len(x)), x[:, :, 0].argmax(1)]),
    "class token": lambda: Lambda(
        lambda m, x: torch.cat([m.token.expand(len(x), -1, -1), x], 1), token=randn(1, 1, 4)
    ),
    "filled": lambda: inner(filled),
    "written view": lambda: Lambda(view_written_later, inner=nn.Flatten(1)),
    "no rule": lambda: inner(lambda x: torch.linalg.matrix_exp(x / 7).diagonal(0, 1, 2)),
    "squeezed at the end": lambda: inner(lambda x: x.sum(2, True).squeeze().sigmoid()),
    "repeated rows": lambda: inner(lambda x: x.repeat_interleave(3, 0)),
}
MIXING = {
    "gru": lambda: around(nn.GRU(4, 4)),
    "encoder": lambda: around(nn.TransformerEncoderLayer(4, 2, 8)),
    "batch statistics": lambda: nn.BatchNorm1d(4, track_running_stats=False),
    "similarity": lambda: inner(lambda x: x.flatten(1) @ x.flatten(1).T),
    "softmax": lambda: inner(lambda x: x.softmax(0)),
    "running sum": lambda: inner(lambda x: x.cumsum(0)),
    "largest of all": lambda: inner(lambda x: x / x.abs().max()),
    "first row": lambda: inner(lambda x: x - x[0]),
    "reversed": lambda: inner(lambda x: x.flip(0)),
    "a number": lambda: inner(lambda x: x * x.sum().item()),
    "a write": lambda: inner(lambda x: (y := x * 1, y[:, 0].sub_(x[:, 0].mean(0)))[0]),
    "a branch": lambda: inner(lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))),
    "no rule": lambda: inner(lambda x: torch.fft.fft(x, dim=0).real),
}


@pytest.mark.filterwarnings("error:.*any_batch")
@pytest.mark.parametrize("size", [1, WIDTH])
@pytest.mark.parametrize("name", INDEPENDENT)
def test_independent_rows_give_the_models_result(name, size):
    if name == "lstm, time first":
        needs_torch("2.10", "record the shapes of an LSTM's states")
    model, x = INDEPENDENT[name](), randn(6, WIDTH, WIDTH)
    program = program_of(model, (randn(size, WIDTH, WIDTH),))
    with torch.no_grad(), hooked(model) as seen:
        expected = model(x)
    assert_close(pt2kit.run(program, (x,), any_batch=True), expected)
    trace = pt2kit.capture(program, (x,), any_batch=True)
    assert_close(trace.output, expected)
    assert_close(dict(trace.activations), {address: seen[address] for address in trace.activations})


@pytest.mark.parametrize("name", ["time first inside", "merged after", "written view"])
def test_an_idle_hook_changes_nothing(name):
    model, x = INDEPENDENT[name](), randn(6, WIDTH, WIDTH).requires_grad_()
    ours = pt2kit.to_module(program_of(model, (randn(WIDTH, WIDTH, WIDTH),)), any_batch=True)
    ours.inner.register_forward_hook(lambda *_: None)
    results = [each(x) for each in (ours, model)]
    assert_close(*results)
    assert_close(*(torch.autograd.grad(result.square().sum(), x) for result in results))


@pytest.mark.parametrize(("size", "decompose"), [(WIDTH, False), (WIDTH, True), (1, False)])
@pytest.mark.parametrize("name", MIXING)
def test_rows_that_mix_are_refused(name, size, decompose):
    program = program_of(MIXING[name](), (randn(size, WIDTH, WIDTH),), decompose=decompose)
    with pytest.raises(pt2kit.Error, match="the rows affect each other"):
        pt2kit.run(program, (randn(6, WIDTH, WIDTH),), any_batch=True)


@pytest.mark.parametrize("name", MIXING)
def test_a_caller_may_ask_for_each_row_alone(name):
    model, x = MIXING[name](), randn(3, WIDTH, WIDTH)
    with rows_alone():
        result = pt2kit.run(program_of(model, (x[:1].clone(),)), (x,), any_batch=True)
    expected = [tree_leaves(model(row[None]))[0].flatten() for row in x]
    assert_close(tree_leaves(result)[0].flatten(), torch.cat(expected))


@pytest.mark.parametrize("table", [randn(4, 1, 4), torch.arange(4.0).view(4, 1, 1)])
def test_a_value_for_each_place_on_the_axis_is_refused(table):
    program = program_of(Lambda(lambda m, x: x + m.table, table=table), (randn(4, 4, 4),))
    with pytest.raises(pt2kit.Error, match="first axis may be time"):
        pt2kit.run(program, (randn(8, 4, 4),), any_batch=True)


def test_images_are_scored_against_shared_texts_but_not_against_batched_ones():
    def scores(_, images, texts):
        per_text = functional.normalize(texts) @ functional.normalize(images).T
        return per_text.T, per_text

    model = Lambda(scores)
    program, images = program_of(model, (randn(2, 3), randn(2, 3))), randn(5, 3, seed=2)
    result = pt2kit.run(program, (images, randn(2, 3)), any_batch=True)
    assert_close(result, model(images, randn(2, 3)))
    with pytest.raises(pt2kit.Error, match="the rows affect each other"):
        pt2kit.run(program, (images, randn(5, 3)), any_batch=True)


def test_what_comes_before_the_mixing_can_be_captured():
    model, x = around(nn.Linear(4, 4), after=lambda y: y.softmax(0)), randn(5, 4)
    trace = pt2kit.capture(program_of(model, (randn(2, 4),)), (x,), any_batch=True, output=False)
    assert_close(trace.activations["inner"], model.inner(x))


@torch.library.custom_op("pt2kit_tests::centre", mutates_args=())
def centre(x: torch.Tensor) -> torch.Tensor:
    return x - x.mean(1, keepdim=True)


centre.register_fake(torch.empty_like)


def test_an_unknown_operator_is_tried_out():
    program, x = program_of(inner(centre), (randn(2, 4),)), randn(5, 4)
    assert_close(pt2kit.run(program, (x,), any_batch=True), centre(x))
    program = program_of(inner(lambda x: centre(x.T).T), (randn(2, 4),))
    with pytest.raises(pt2kit.Error, match=r"affect each other.*pt2kit_tests\.centre"):
        pt2kit.run(program, (x,), any_batch=True)


def test_what_cannot_be_shown_to_keep_the_rows_apart_is_refused():
    program = program_of(inner(lambda x: x.squeeze().softmax(0)), (randn(1, 4),))
    with pytest.raises(pt2kit.Error, match="nothing shows that the rows stay apart in %squeeze"):
        pt2kit.run(program, (randn(5, 4),), any_batch=True)


@pytest.mark.parametrize("size", [1, 2])
def test_each_row_draws_noise_of_its_own_also_when_that_is_captured(size):
    model = Lambda(lambda m, x: x + m.noise(x), noise=Lambda(lambda _, x: torch.randn_like(x)))
    trace = pt2kit.capture(program_of(model, (randn(size, 4),)), torch.zeros(6, 4), any_batch=True)
    assert trace.output.unique().numel() == 24
    assert_close(trace.activations["noise"], trace.output)


@pytest.mark.download
def test_the_pretrained_models_need_no_warning(real):
    from tests import zoo

    if real == "smollm2":
        pytest.skip("its batch is dynamic")
    inputs = {
        name: torch.cat([value, value.flip(-1), value.roll(1, -1)])
        for name, value in zoo.inputs(real).items()
    }
    with warnings.catch_warnings(), torch.no_grad():
        warnings.filterwarnings("error", ".*any_batch")
        result = pt2kit.run(pt2kit.load(zoo.archive(real)), (), inputs, any_batch=True)
        assert_close(result["logits"], zoo.eager(real)(**inputs).logits, rtol=1e-3, atol=1e-3)
