"""From a model's name to its delivered file's answer, which must be the archive's."""

import os
import shutil
import subprocess

import numpy as np
import pytest

import pt2kit
from tests.judge.backends.setups import need
from tests.real.test_lower import MINILM, SUFFIXES

pytestmark = [
    pytest.mark.download,
    pytest.mark.filterwarnings("ignore"),
    pytest.mark.skipif(bool(os.environ.get("PT2KIT_MODELS")), reason="other models were picked"),
]
TEXTS = ["A lovely film.", "It was far too long, and nobody in it could act."]


def both(name, backend, folder, **options):
    programs = pt2kit.export(f"hf:{name}", **options)
    path = folder / f"model{SUFFIXES[backend]}"
    report = pt2kit.lower(programs, need(backend), out=path)
    assert report.ok, report
    return programs, path


def test_a_label_for_a_sentence(tmp_path):
    sources = both(
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english", "onnxruntime", tmp_path
    )
    for expected, said in zip(*(pt2kit.answer(own, TEXTS) for own in sources), strict=True):
        assert said.scores == pytest.approx(expected.scores, abs=1e-5)


def test_a_label_for_a_picture(tmp_path):
    from PIL import Image

    picture = Image.effect_mandelbrot((400, 300), (-2, -1, 1, 1), 100)
    sources = both("microsoft/resnet-50", "onnxruntime", tmp_path)
    expected, said = (pt2kit.answer(own, image=picture) for own in sources)
    assert said.scores == pytest.approx(expected.scores, abs=1e-4)


def test_an_embedding(tmp_path):
    sources = both(MINILM, "onnxruntime", tmp_path)
    for expected, said in zip(*(pt2kit.answer(own, TEXTS) for own in sources), strict=True):
        np.testing.assert_allclose(said.embedding, expected.embedding, atol=1e-5)


@pytest.mark.parametrize("backend", SUFFIXES)
def test_a_chat(backend, tmp_path):
    sources = both("HuggingFaceTB/SmolLM2-135M-Instruct", backend, tmp_path, cache=True)
    question = "Explain in detail how a steam engine works."
    expected, written = (pt2kit.generate(own, question, chat=True) for own in sources)
    assert written.ids == expected.ids and "steam" in written.text


def test_a_translation(tmp_path):
    _, path = both("google-t5/t5-small", "onnxruntime", tmp_path, cache=True)
    said = pt2kit.answer(path, "translate English to German: The house is wonderful.")
    assert said.text == "Das Haus ist wunderbar."


@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="needs espeak-ng")
def test_a_transcript(tmp_path):
    speech = tmp_path / "speech.wav"
    subprocess.run(["espeak-ng", "-w", speech, "The weather is very nice today."], check=True)
    sources = both("openai/whisper-tiny", "onnxruntime", tmp_path, cache=True)
    expected, said = (pt2kit.answer(own, audio=speech) for own in sources)
    assert said.text == expected.text and "nice" in said.text
