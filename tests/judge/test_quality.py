"""The figures of quality, beside the textbook's formulas on eager outputs, and their policy."""

import copy
import math
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional

import pt2kit
from tests import models, pretrained
from tests.files import program_of
from tests.interpret.record.cases import BATCH, LENGTH
from tests.models import Lambda, randn


def kl(a, b):
    a, b = a.double().log_softmax(-1), b.double().log_softmax(-1)
    return float((a.exp() * (a - b)).sum(-1).mean())


def noisy(model, scale):
    other = copy.deepcopy(model)
    for number, parameter in enumerate(other.parameters()):
        parameter.data += scale * parameter.std() * randn(*parameter.shape, seed=number)
    return other


def classifier(function=lambda logits: {"logits": logits}):
    torch.manual_seed(0)
    return Lambda(lambda m, x: function(8 * m.head(x)), head=nn.Linear(16, 4))


def half_of(model, *args, **options):
    floats = [arg.half() if arg.is_floating_point() else arg for arg in args]
    return program_of(copy.deepcopy(model).half(), tuple(floats), **options)


@pytest.mark.parametrize(("fixed", "batch_size"), [(None, 1), (None, 7), (8, None)])
@pytest.mark.parametrize("ends_in_softmax", [False, True])
@torch.no_grad()
def test_class_scores(fixed, batch_size, ends_in_softmax):
    model = classifier(lambda logits: logits.softmax(1) if ends_in_softmax else logits)
    other, x = noisy(model, 0.2), randn(45, 16)
    a, b = 8 * model.head(x), 8 * other.head(x)
    labels = (a + 2 * randn(45, 4, seed=3)).argmax(1)
    program = program_of(
        model, (randn(fixed or 2, 16),), dynamic_shapes=None if fixed else [({0: BATCH},)]
    )
    rows = [(row, int(label)) for row, label in zip(x, labels, strict=True)]
    result = pt2kit.compare(program, other, dataset=rows, labels=1, batch_size=batch_size)
    assert (result.compared, result.kl) == (45, pytest.approx(kl(a, b), rel=1e-4))
    assert result.agreement == int((a.argmax(1) == b.argmax(1)).sum()) / 45
    assert result.accuracy == tuple(int((s.argmax(1) == labels).sum()) / 45 for s in (a, b))
    gated = {"dataset": x, "batch_size": batch_size}
    assert pt2kit.compare(program, other, max_kl=kl(a, b) * 1.01, **gated)
    assert not pt2kit.compare(program, other, max_kl=kl(a, b) * 0.99, **gated)


class Masked(nn.Module):
    """A language model whose mask has a name of its own."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(20, 8), nn.Linear(8, 20)

    def forward(self, tokens, keep):
        return 3 * self.head((self.embed(tokens) * keep[..., None]).cumsum(1).tanh())


@pytest.mark.parametrize("batch_size", [1, 4])
@torch.no_grad()
def test_a_language_model_is_measured_on_its_real_tokens(batch_size):
    model = Masked()
    other, ids = noisy(model, 0.1), torch.randint(0, 20, (6, 9))
    keep = (torch.arange(9) < torch.tensor([[9], [2], [5], [1], [7], [9]])).long()
    sizes = ({0: BATCH, 1: LENGTH},) * 2
    program = program_of(model, (ids[:2].clone(), keep[:2].clone()), dynamic_shapes=sizes)
    result = pt2kit.compare(
        program, other, dataset={"tokens": ids, "keep": keep}, batch_size=batch_size
    )
    a, b, real = model(ids, keep), other(ids, keep), keep.bool()
    assert (result.compared, result.unit) == (33, "token")
    assert result.kl == pytest.approx(kl(a[real], b[real]), rel=1e-4)
    losses = [
        functional.cross_entropy(s[:, :-1][real[:, 1:]], ids[:, 1:][real[:, 1:]]) for s in (a, b)
    ]
    assert result.perplexity == pytest.approx(tuple(map(math.exp, losses)), rel=1e-4)


def test_a_model_that_sees_later_tokens_has_no_perplexity():
    model = Lambda(
        lambda m, ids: m.head(m.embed(ids) + m.embed(ids).mean(1, keepdim=True)),
        embed=nn.Embedding(20, 8),
        head=nn.Linear(8, 20),
    )
    ids = torch.randint(0, 20, (2, 6))
    result = pt2kit.compare(program_of(model, (ids,)), noisy(model, 0.1), (ids,))
    assert (result.perplexity, result.compared) == (None, 12)


@pytest.mark.slow
def test_a_decoder_with_a_cache_is_read_token_by_token(tmp_path):
    model = pretrained.llama()
    other = noisy(model, 0.05)
    archives = [
        pt2kit.export(pretrained.saved(own, tmp_path / name), cache=True)
        for name, own in (("a", model), ("b", other))
    ]
    ids = torch.randint(3, model.config.vocab_size, (3, 7))
    result = pt2kit.compare(*archives, dataset={"input_ids": ids}, max_kl=10)
    with torch.no_grad():
        a, b = (own(ids, labels=ids) for own in (model, other))
    assert (result.ok, result.compared) == (True, 21)
    assert result.kl == pytest.approx(kl(a.logits, b.logits), rel=1e-2)
    assert result.perplexity == pytest.approx((math.exp(a.loss), math.exp(b.loss)), rel=1e-4)
    written = pt2kit.compare(*archives, max_kl=10)
    assert written.compared > 30 and "on text that the model wrote itself" in written.tried


def test_a_model_that_loops_on_one_token_is_also_judged_after_others():
    model, ids = nn.Embedding(200, 200), torch.ones(1, 64, dtype=torch.int64)
    model.weight.data = 20.0 * (torch.arange(200) == 0).repeat(200, 1)
    spoilt = copy.deepcopy(model)
    spoilt.weight.data[1:] = 0  # After any token but 0 it knows nothing, which costs log(200).
    result = pt2kit.compare(program_of(model, (ids,)), program_of(spoilt, (ids,)), max_kl=0.5)
    assert not result.ok and result.kl > math.log(200) / 8


@pytest.mark.slow
def test_with_no_dataset_a_language_model_is_judged_on_its_own_text():
    model, args = models.language_model()
    options = {"dynamic_shapes": models.LANGUAGE_MODEL_SIZES}
    program = program_of(model, args, **options)
    result = pt2kit.compare(program, half_of(model, *args, **options))
    assert result.ok and result.compared == 4 * 64 and result.kl < 1e-3
    ids = torch.randint(20, (4, 64))
    surprise = functional.cross_entropy(model(ids)["logits"][:, :-1].mT, ids[:, 1:])
    assert result.perplexity[0] < surprise.exp() / 10  # that of random tokens
    assert not pt2kit.compare(program, half_of(noisy(model, 1.0), *args, **options))


@torch.no_grad()
def test_an_embedding_has_a_cosine():
    model = Lambda(lambda m, x: {"embedding": m.linear(x)}, linear=nn.Linear(16, 16))
    x = randn(10, 16)
    program = program_of(model, (x,))
    for scale, is_ok in ((0.05, True), (0.3, False)):
        other = noisy(model, scale)
        result = pt2kit.compare(program, half_of(other, x))
        cosine = torch.cosine_similarity(model.linear(x), other.linear(x)).mean()
        assert (result.ok, result.compared, result.kl) == (is_ok, 10, None)
        assert result.cosine == pytest.approx(float(cosine), abs=1e-3)


@pytest.mark.filterwarnings("ignore:cast the input")
@pytest.mark.parametrize(("lost", "is_ok"), [(2, True), (3, False)])
def test_a_lossy_side_may_not_lose_three_points_of_accuracy(lost, is_ok):
    x = torch.tensor([[5.0, -5.0]] * (100 - lost) + [[0.01, 0.0]] * lost)
    program = program_of(Lambda(lambda _, x: {"logits": x + 0}), (x[:4].clone(),))
    biased = half_of(Lambda(lambda m, x: {"logits": x + m.b}, b=torch.tensor([0, 0.1])), x[:4])
    rows = [(row, 0) for row in x]
    result = pt2kit.compare(program, biased, dataset=rows, labels=1)
    assert (result.ok, result.accuracy) == (is_ok, (1.0, 1 - lost / 100))
    assert [own.kind for own in result.discrepancies] == ([] if is_ok else ["accuracy"])


def test_noise_in_flat_scores_is_no_quality():
    model = classifier(lambda logits: {"logits": logits / 100})
    x = randn(8, 16)
    result = pt2kit.compare(program_of(model, (x,)), half_of(noisy(model, 2), x))
    assert result.kl < 0.01 and not result.ok


@pytest.mark.parametrize("form", ["program", "eager"])
def test_each_output_has_the_precision_of_what_flows_into_it(form):
    def build(scale):
        def forward(m, x):
            return (x.bfloat16() * 3).float() * scale, (x + m.coarse) * scale

        unused, coarse = torch.ones(2, dtype=torch.bfloat16), torch.ones(8, dtype=torch.bfloat16)
        model = Lambda(forward, unused=unused, coarse=coarse, first=nn.Parameter(torch.ones(1)))
        return model if form == "eager" else program_of(model, (randn(4, 8),))

    result = pt2kit.compare(build(1), build(1.02), (randn(4, 8),), outputs_only=True)
    assert [row.ok for row in result.rows if row.kind == "output"] == [True, False]


def test_a_cast_of_the_users_data_is_said(convnet_file):
    x = randn(2, 3, 8, 8).double()
    with pytest.warns(UserWarning, match="cast the input 'x' from float64 to float32"):
        assert pt2kit.compare(convnet_file, convnet_file, (x,))
    with pytest.warns(UserWarning, match="cast the input 'x' from float64 to float32"):
        assert pt2kit.lower(convnet_file, lambda exported: exported.module(), (x,))


@pytest.mark.slow
def test_labels_by_name_from_a_table(pt2):
    model = pretrained.bert()
    archive = pretrained.archive(model, Path.cwd())
    name = model.config.id2label[0]
    Path("rows.csv").write_text(f"text,Class\na b,{name}\nb,{name.upper()}\nb a,\na,0\n")
    words = ["compare", archive, archive, "--dataset", "rows.csv", "--labels"]
    report = pt2(*words, "class", "--json")
    assert report["compared"] == 4 and round(report["accuracy"][0] * 3, 6) % 1 == 0
    assert "Did you mean 'Class'" in pt2(*words, "Clas", status=2)
    assert "is no class of the model" in pt2(*words, "text", status=2)


def test_labels_are_refused_where_there_is_one_score_and_no_class():
    rows = randn(4, 3)
    program = program_of(Lambda(lambda _, x: {"logits": x.sum(1, keepdim=True)}), (rows,))
    name = program.inputs[0].name
    assert pt2kit.compare(program, program, dataset={name: rows})
    with pytest.raises(pt2kit.Error, match="no output holds class scores"):
        data = {name: rows, "label": torch.tensor([0, 1, 0, 1])}
        pt2kit.compare(program, program, dataset=data, labels="label")
