"""compare over a dataset, beside plain counts of the eager models' answers."""

import copy
import math
import weakref

import pytest
import torch
from torch import nn

import pt2kit
from tests.files import ARCHIVES, program_of
from tests.interpret.record.cases import convnet, images, sentences, tagger
from tests.models import Lambda, randn

FLOAT, INT8 = ARCHIVES / "special/convnet.pt2", ARCHIVES / "special/convnet_int8.pt2"


def decibels(a, b):
    return 20 * math.log10(a.norm() / (a - b).norm())


@pytest.mark.slow
def test_the_agreement_of_an_int8_classifier_is_a_plain_count():
    import torch.ao.quantization.fx._decomposed  # Stock torch needs these operators to load it.

    sides = [torch.export.load(path) for path in (FLOAT, INT8)]
    rows, *shape = sides[0].example_inputs[0][0].shape
    data = randn(500, *shape) * 4 + randn(500, shape[0], 1, 1, seed=2) * 4
    with torch.no_grad():
        modules = [side.module() for side in sides]
        a, b = (torch.cat([module(part) for part in data.split(rows)]) for module in modules)
    same = float((a.argmax(1) == b.argmax(1)).double().mean())
    assert 0 < same < 1
    result = pt2kit.compare(FLOAT, INT8, dataset=data, min_agreement=same)
    assert (result.ok, result.samples, result.agreement) == (True, 500, same)
    assert result.rows[-1].sqnr == pytest.approx(decibels(a, b), abs=1e-3)
    assert result.worst_sample == min(range(500), key=lambda i: decibels(a[i], b[i]))
    options = {"dataset": data, "outputs_only": True}
    assert not pt2kit.compare(FLOAT, INT8, min_agreement=same + 0.001, **options).ok
    assert pt2kit.compare(FLOAT, INT8, min_sqnr=decibels(a, b) - 0.1, **options).ok
    assert not pt2kit.compare(FLOAT, INT8, min_sqnr=decibels(a, b) + 0.1, **options).ok


@pytest.mark.parametrize("fixed", [None, 1, 4])
@pytest.mark.parametrize("form", ["program", "eager"])
def test_a_fault_that_one_sample_shows_is_found_on_it(form, fixed):
    model, program = convnet(fixed)
    clipped, data = copy.deepcopy(model), images(11)
    clipped.stem.register_forward_hook(lambda _, __, output: output.clamp(max=20))
    data[9] *= 50
    if form == "program":
        clipped = program_of(clipped, (images(fixed or 3),))
    result = pt2kit.compare(program, clipped, dataset=data)
    assert (result.ok, result.worst_sample, result.culprit) == (False, 9, "stem")
    assert [sample.ok for sample in result.worst_samples] == [False, True, True, True, True]
    assert pt2kit.compare(program, clipped, dataset=data[:9]).ok


def test_the_rows_that_fill_a_batch_do_not_count():
    model = nn.Sequential(nn.Linear(3, 3))
    other, data = copy.deepcopy(model), randn(5, 3)
    other[0].bias.data += 0.01
    result = pt2kit.compare(program_of(model, (randn(4, 3),)), other, dataset=data)
    assert result.rows[-1].elements == 15
    assert result.rows[-1].sqnr == pytest.approx(decibels(model(data), other(data)), abs=1e-3)


def test_a_stream_is_let_go_of_and_progress_is_told():
    model, program = tagger()
    alive, told = [], []

    def stream():
        for length in range(3, 23):
            batch = sentences(2, length)
            alive.append(weakref.ref(batch["input_ids"]))
            assert sum(reference() is not None for reference in alive) <= 3
            yield batch

    result = pt2kit.compare(
        model, program, dataset=stream(), progress=lambda *now: told.append(now)
    )
    assert (result.ok, result.samples, told[-1]) == (True, 40, (40, None, "reading the dataset"))


def test_a_back_end_is_compiled_once():
    compiled = []

    def backend(exported):
        compiled.append(exported)
        return exported.module()

    assert pt2kit.compare(convnet()[1], backend=backend, dataset=images(40)).agreement == 1
    assert len(compiled) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dataset": []}, "empty"),
        ({"dataset": [randn(4), randn(5)]}, "sample 1"),
        ({"dataset": randn(2, 4), "min_agreement": 0.5}, "no output holds class scores"),
        ({"dataset": randn(2, 4), "args": (randn(2, 4),)}, "can't go with inputs"),
        ({"min_agreement": 99}, "from 0 to 1"),
    ],
)
def test_bad_options(options, message):
    program = program_of(Lambda(lambda _, x: {"embedding": x * 2}), (randn(2, 4),))
    with pytest.raises(pt2kit.Error, match=message):
        pt2kit.compare(program, program, **options)


def test_the_command_is_a_gate(pt2):
    shape = pt2kit.load(FLOAT).inputs[0].spec.shape[1:]
    torch.save(randn(40, *shape), "data.pt")
    words = ["compare", FLOAT, INT8, "--dataset", "data.pt"]
    assert "worst samples" in pt2(*words, "--min-agreement", 0.5)
    report = pt2(*words, "--min-sqnr", 80, "--json", status=1)
    assert report["samples"] == 40 and report["culprit"]
