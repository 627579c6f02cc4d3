"""Hugging Face models: tiny ones from a folder, and the real ones."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import pt2kit
from tests import zoo
from tests.export.check import planted
from tests.files import in_new_process

transformers = pytest.importorskip("transformers")
WORDS = "[PAD] [UNK] [CLS] [SEP] [MASK] a short example good bad film".split()
STOCK_RUN = """
import sys, torch
sys.modules["transformers"] = None
program = torch.export.load(sys.argv[1])
inputs = {name: torch.cat([t, t[:1]]) for name, t in program.example_inputs[1].items()}
torch.save((inputs, program.module()(**inputs)["logits"]), sys.argv[2])
"""


def save_bert(folder):
    sizes = {"hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 8}
    config = transformers.BertConfig(
        vocab_size=len(WORDS), num_hidden_layers=1, initializer_range=1.0, **sizes
    )
    model = transformers.BertForSequenceClassification(config).eval()
    tokenizer = transformers.BertTokenizer(vocab={word: n for n, word in enumerate(WORDS)})
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model, tokenizer


def tiny_gpt2():
    config = transformers.GPT2Config(vocab_size=50, n_embd=8, n_head=2, n_layer=3, use_cache=False)
    return transformers.GPT2LMHeadModel(config).eval()


def logits_of(pt2, *arguments):
    pt2("run", *arguments, "-o", "out.safetensors")
    return load_file("out.safetensors")["logits"]


def assert_runs_in_stock_torch_like(model, archive):
    """At a batch of three, in a process that can't import transformers."""
    in_new_process(STOCK_RUN, archive, "stock.pt")
    inputs, logits = torch.load("stock.pt")
    assert len(logits) == 3
    torch.testing.assert_close(logits, model(**inputs).logits, rtol=1e-4, atol=1e-4)


@pytest.mark.slow
def test_a_text_model_from_a_folder(pt2):
    model, tokenizer = save_bert("bert")
    pt2("export", "bert", "-o", "bert.pt2")
    assert_runs_in_stock_torch_like(model, "bert.pt2")
    resized = logits_of(pt2, "bert.pt2", "--dim", "input_ids:0=7", "--dim", "input_ids:1=30")
    assert resized.shape == (7, 2)
    texts = ["good film", "a bad bad film", "good"]
    logits = logits_of(pt2, "bert.pt2", "--processor", "bert", *(f"--text={t}" for t in texts))
    torch.testing.assert_close(
        logits, model(**tokenizer(texts, padding=True, return_tensors="pt")).logits
    )


@pytest.mark.slow
def test_a_dataset_of_texts_goes_through_the_processor(pt2):
    model, tokenizer = save_bert("bert")
    pt2("export", "bert", "-o", "bert.pt2")
    texts = ["good film", "bad film", "a bad bad film", "good"]
    Path("texts.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in texts))
    options = ("--dataset", "texts.jsonl", "--processor", "bert", "--select", "output:logits")
    pt2("capture", "bert.pt2", *options, "-o", "store")
    expected = model(**tokenizer(texts, padding=True, return_tensors="pt")).logits
    torch.testing.assert_close(pt2kit.open_store("store")["output:logits"][:], expected)
    samples = [{"text": text} for text in texts]
    store = pt2kit.record("bert.pt2", samples, "own", select="output:logits", processor="bert")
    torch.testing.assert_close(store["output:logits"][:], expected)


def test_text_is_padded_to_a_fixed_length(pt2):
    model, tokenizer = save_bert("bert")
    example = dict(tokenizer("a a a a a a", return_tensors="pt"))
    torch.export.save(torch.export.export(model, (), example), "fixed.pt2")
    logits = logits_of(pt2, "fixed.pt2", "--processor", "bert", "--text", "good")
    torch.testing.assert_close(logits, model(**tokenizer("good", return_tensors="pt")).logits)
    for arguments, message in [
        (["--text", "good"], "need a processor"),
        (["--processor", "bert"], "nothing to process"),
        (["--processor", "bert", "--text", "a " * 20], "the program takes 8"),
        (["--processor", "bert", "--image", "photo.jpg"], "can't read the image"),
        (["--processor", "absent", "--text", "a"], "is no folder"),
    ]:
        assert message in pt2("run", "fixed.pt2", *arguments, status=2)


def test_a_vision_model_from_a_folder(pt2):
    pillow = pytest.importorskip("PIL.Image")
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1])
    model = transformers.ResNetForImageClassification(config).eval()
    model.save_pretrained("net")
    settings = {"image_processor_type": "ViTImageProcessor", "size": {"height": 32, "width": 32}}
    Path("net/preprocessor_config.json").write_text(json.dumps(settings))
    photo = pillow.fromarray(np.random.default_rng(0).integers(0, 256, (40, 50), dtype=np.uint8))
    photo.save("grey.png")
    pt2("export", "net", "-o", "net.pt2")
    inputs = transformers.AutoProcessor.from_pretrained("net")(
        photo.convert("RGB"), return_tensors="pt"
    )
    logits = logits_of(pt2, "net.pt2", "--processor", "net", "--image", "grey.png")
    torch.testing.assert_close(logits, model(**inputs).logits)
    assert "has no tokenizer" in pt2(
        "run", "net.pt2", "--processor", "net", "--text", "a", status=2
    )


def test_a_models_own_code_is_never_run(pt2):
    Path("remote").mkdir()
    config = {"model_type": "homemade", "auto_map": {"AutoConfig": "own.Config"}}
    Path("remote/config.json").write_text(json.dumps(config))
    Path("remote/own.py").write_text(f"open({str(Path.cwd() / 'ran')!r}, 'w')")
    assert "never runs a model's own code" in pt2("check", "remote", status=2)
    assert not Path("ran").exists()


def assert_planted_faults_and_cache_are_found(model, kwargs):
    (finding,) = pt2kit.check(model, (), kwargs | {"use_cache": True}).findings
    assert (finding.module, finding.kind) == ("transformer", "unregistered-type")
    assert "DynamicCache" in finding.code and "use_cache=False" in finding.hint
    faults = planted.plant(model)
    findings = pt2kit.check(model, (), kwargs).findings
    assert [(finding.module, finding.kind) for finding in findings] == faults
    assert all(finding.code.endswith(f"# fault: {finding.kind}") for finding in findings)


@pytest.mark.slow
def test_faults_in_a_tiny_gpt2():
    assert_planted_faults_and_cache_are_found(tiny_gpt2(), {"input_ids": torch.randint(50, (2, 6))})


def test_a_real_model_has_no_finding(real):
    report = pt2kit.check(zoo.eager(real), (), zoo.inputs(real))
    assert report.ok, report


def test_faults_in_the_real_gpt2(real):
    if real != "gpt2":
        pytest.skip("the faults are planted in GPT-2")
    assert_planted_faults_and_cache_are_found(zoo.eager(real), zoo.inputs(real))


def test_a_real_model_is_exported_by_name(real, pt2):
    source, model = f"hf:{zoo.MODELS[real].hub_id}", zoo.eager(real)
    pt2("export", source, "-o", "model.pt2")
    assert_runs_in_stock_torch_like(model, "model.pt2")
    if real == "distilbert":
        text = "A quiet, generous film."
        tokens = transformers.AutoTokenizer.from_pretrained(source[3:])(text, return_tensors="pt")
        logits = logits_of(pt2, "model.pt2", "--text", text, "--processor", source)
        torch.testing.assert_close(logits, model(**tokens).logits)
