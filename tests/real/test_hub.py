"""Pretrained models, exported with no option, give the answers and tokens of transformers."""

import shutil
import subprocess

import numpy as np
import pytest
import torch

import pt2kit
from tests.pretrained import hooked, transformers

pytestmark = [pytest.mark.download, pytest.mark.filterwarnings("ignore")]


@pytest.fixture
def photo(tmp_path):
    """A red ball on grass, under a sky. It isn't square."""
    from PIL import Image, ImageDraw

    image = Image.new("RGB", (500, 333), "skyblue")
    ImageDraw.Draw(image).rectangle((0, 220, 500, 333), "green")
    ImageDraw.Draw(image).ellipse((180, 130, 300, 250), "red")
    image.save(tmp_path / "photo.png")
    return str(tmp_path / "photo.png")


def answers(pt2, name, *inputs):
    pt2("export", f"hf:{name}", "-o", "model.pt2")
    return pt2("run", "model.pt2", *inputs, "--json")["answers"]


def assert_same_choices(found, expected):
    assert [each["label"] for each in found] == [each["label"] for each in expected]
    chances = [each["score"] for each in expected]
    assert [each["probability"] for each in found] == pytest.approx(chances, abs=2e-3)


def test_a_sentence(pt2):
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    (found,) = answers(pt2, name, "--text", "an odd film")
    expected = transformers.pipeline("text-classification", name)("an odd film", top_k=2)
    assert_same_choices(found["choices"], expected)


@pytest.mark.parametrize("name", ["microsoft/resnet-50", "timm/resnet18.a1_in1k"])
def test_a_photo(name, photo, pt2):
    if name.startswith("timm"):
        pytest.importorskip("timm")
    (found,) = answers(pt2, name, "--image", photo)
    expected = transformers.pipeline("image-classification", name)(photo)
    assert_same_choices(found["choices"], expected)


def test_the_objects_in_a_photo(photo, pt2):
    pytest.importorskip("timm")
    found = answers(pt2, "facebook/detr-resnet-50", "--image", photo)
    expected = transformers.pipeline("object-detection", "facebook/detr-resnet-50")(photo)
    assert expected
    assert_same_choices([each["choices"][0] for each in found], expected)
    boxes = np.array([each["box"] for each in found]) * (500, 333, 500, 333)
    np.testing.assert_allclose(boxes, [list(each["box"].values()) for each in expected], atol=1.5)


def assert_generates_alike(name, model, inputs, layer, *, skipped=0, **prompt):
    """`skipped` counts the calls that transformers makes before it chooses a token."""
    seen = hooked(model, layer)
    expected = model.generate(**inputs, max_new_tokens=12, do_sample=False)[0].tolist()
    program = pt2kit.export(f"hf:{name}", cache=True)
    written = pt2kit.generate(program, max_new_tokens=12, num_beams=1, select=layer, **prompt)
    assert len(written.ids) == len(seen) - skipped > 3
    found = [trace.activations[layer] for trace in written.traces]
    for ours, theirs in zip(found, seen[skipped:], strict=True):
        scale = float(theirs.abs().max())
        torch.testing.assert_close(ours, theirs[:, -ours.shape[1] :], rtol=0, atol=1e-4 * scale)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    new = expected if model.config.is_encoder_decoder else expected[-len(written.ids) :]
    assert written.text == tokenizer.decode(new, skip_special_tokens=True)
    return program, written


@pytest.mark.parametrize(
    ("name", "kind", "layer"),
    [
        ("openai-community/gpt2", "CausalLM", "transformer.h.5.mlp"),
        ("google-t5/t5-small", "Seq2SeqLM", "decoder.block.3"),
    ],
)
def test_greedy_text(name, kind, layer):
    text = "translate English to German: The house is wonderful."
    model = getattr(transformers, f"AutoModelFor{kind}").from_pretrained(name)
    inputs = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt")
    assert_generates_alike(name, model, inputs, layer, prompt=text)


def test_a_chat():
    name, text = "HuggingFaceTB/SmolLM2-135M-Instruct", "What is the capital of France?"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    inputs = transformers.AutoTokenizer.from_pretrained(name).apply_chat_template(
        [{"role": "user", "content": text}], add_generation_prompt=True, return_tensors="pt"
    )
    layer = "model.layers.20.self_attn"
    _, written = assert_generates_alike(name, model, inputs, layer, prompt=text, chat=True)
    assert "Paris" in written.text


@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="needs espeak-ng")
def test_speech(tmp_path):
    from scipy.io import wavfile
    from scipy.signal import resample_poly

    name, path = "openai/whisper-tiny", tmp_path / "speech.wav"
    subprocess.run(["espeak-ng", "-w", path, "The weather is very nice today."], check=True)
    rate, samples = wavfile.read(path)
    inputs = transformers.AutoFeatureExtractor.from_pretrained(name)(
        resample_poly(samples / 2**15, 16000, rate), sampling_rate=16000, return_tensors="pt"
    )
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(name)
    layer = "model.decoder.layers.2.fc2"
    programs, written = assert_generates_alike(name, model, inputs, layer, skipped=1, audio=path)
    assert "nice" in written.text
    pt2kit.save(programs, tmp_path / "whisper.pt2")
    weights = sum(weight.nbytes for weight in model.parameters())
    assert (tmp_path / "whisper.pt2").stat().st_size < 1.05 * weights
