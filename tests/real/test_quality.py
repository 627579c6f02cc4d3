"""The judge's figures on pretrained models, beside the same computed by hand from eager outputs."""

import csv
import math

import pytest
import torch
from torch.nn import functional

import pt2kit
from tests import zoo
from tests.files import DATA
from tests.judge.test_quality import kl, noisy

TEXTS = DATA / "texts"


def pair(real, name):
    """The tokenizer, the eager model, a worse one, and the first as a program."""
    if real != name:
        pytest.skip(f"for {name}")
    import transformers

    hub_id, model = zoo.MODELS[name].hub_id, zoo.eager(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(hub_id)
    return tokenizer, model, noisy(model, 0.05), pt2kit.export(f"hf:{hub_id}")


@torch.no_grad()
def test_a_classifier_on_a_labelled_table(real):
    tokenizer, model, other, program = pair(real, "distilbert")
    with (TEXTS / "reviews.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    inputs = tokenizer([row["text"] for row in rows], padding=True, return_tensors="pt")
    a, b = (own(inputs["input_ids"], inputs["attention_mask"]).logits for own in (model, other))
    labels = torch.tensor([int(row["label"]) for row in rows])
    for size in (1, 16):
        options = {"labels": "label", "batch_size": size, "outputs_only": True}
        result = pt2kit.compare(program, other, dataset=TEXTS / "reviews.csv", **options)
        assert (result.compared, result.kl) == (100, pytest.approx(kl(a, b), rel=1e-3))
        assert result.accuracy == tuple(int((s.argmax(1) == labels).sum()) / 100 for s in (a, b))


@torch.no_grad()
def test_a_language_model_on_a_text_file(real):
    tokenizer, model, other, program = pair(real, "smollm2")
    lines = (TEXTS / "prose.txt").read_text("utf-8").splitlines()
    texts = [torch.tensor(tokenizer(line)["input_ids"]) for line in lines]
    a, b = ([own(ids[None]).logits[0] for ids in texts] for own in (model, other))
    following = torch.cat([ids[1:] for ids in texts])
    losses = [
        functional.cross_entropy(torch.cat([s[:-1] for s in own]), following) for own in (a, b)
    ]
    for size in (1, 4):
        options = {"batch_size": size, "outputs_only": True}
        result = pt2kit.compare(program, other, dataset=TEXTS / "prose.txt", **options)
        assert result.compared == sum(map(len, texts))
        assert result.kl == pytest.approx(kl(torch.cat(a), torch.cat(b)), rel=1e-3)
        assert result.perplexity == pytest.approx(tuple(map(math.exp, losses)), rel=1e-3)
