"""Other kinds of language model at a third of their size: how far each is from eager float32."""

import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from scipy.io import wavfile
from scipy.signal import resample_poly

import pt2kit
from benchmarks.hub import archive
from benchmarks.quality import TEXTS
from benchmarks.timing import markdown

PARAGRAPHS = (TEXTS / "prose.txt").read_text().splitlines()
TASKS = ("Translate to German: ", "Summarize: ", "Write a question about this text: ")


def written(name):
    """The model, and for each case the encoder's inputs and the tokens that the decoder reads."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    return model, [({}, tokenizer(text)["input_ids"]) for text in PARAGRAPHS]


def answered(name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name)
    prompts = [task + text for task in TASKS for text in PARAGRAPHS]
    sources = [{"input_ids": tokenizer(own, return_tensors="pt").input_ids} for own in prompts]
    return model, [(own, model.generate(**own, max_new_tokens=40)[0].tolist()) for own in sources]


def spoken(name):
    processor = transformers.AutoProcessor.from_pretrained(name)
    model, cases = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(name), []
    for text in PARAGRAPHS:
        with tempfile.TemporaryDirectory() as folder:
            subprocess.run(["espeak-ng", "-w", path := Path(folder, "s.wav"), text], check=True)
            rate, samples = wavfile.read(path)
        wave = resample_poly(samples / 2**15, 16000, rate)
        features = processor(wave, sampling_rate=16000, return_tensors="pt").input_features
        transcript = model.generate(features, language="en", return_dict_in_generate=True)
        cases.append(({"input_features": features}, transcript.sequences[0].tolist()))
    return model, cases


def scores_of(path, program, source, tokens):
    """The delivered decoder's after each token, on what the delivered encoder made."""
    arrays = {name: own.numpy() for name, own in source.items()}
    context = pt2kit.run(path.with_suffix(".encoder.onnx"), kwargs=arrays) if source else {}
    ids, *others = program.inputs
    past = {
        port.name: np.zeros((*port.spec.shape[:2], 0, port.spec.shape[3]), np.float32)
        for port in others
        if port.name not in context
    }
    scores = []
    for token in tokens:
        outputs = pt2kit.run(path, kwargs={ids.name: np.array([[token]]), **context, **past})
        past = {name: outputs[name.replace("past", "present")] for name in past}
        scores.append(outputs["logits"][0, -1])
    return torch.from_numpy(np.stack(scores))


def row(name, cases_of, folder):
    original, small, delivered = archive(name, cache=True), folder / "s.pt2", folder / "s.onnx"
    pt2kit.save(pt2kit.quantize(original, max_size=original.stat().st_size // 3), small)
    report = pt2kit.lower(small, "onnxruntime", out=delivered)
    assert report, report
    (model, cases), decoder = cases_of(name), pt2kit.load(small, name="model")
    divergences, agreements = [], []
    for source, tokens in cases:
        read = {decoder.inputs[0].name: torch.tensor([tokens[:-1]])}
        expected = model(**source, **read).logits[0].log_softmax(1)
        actual = scores_of(delivered, decoder, source, tokens[:-1]).log_softmax(1)
        divergences += (expected.exp() * (expected - actual)).sum(1).tolist()
        agreements += (expected.argmax(1) == actual.argmax(1)).tolist()
    share = small.stat().st_size / original.stat().st_size
    figures = (f"{np.mean(divergences):.3f}", f"{np.mean(agreements):.1%}")
    return [name.rpartition("/")[2], f"{share:.2f}", len(divergences), *figures]


@torch.no_grad()
def table():
    if not shutil.which("espeak-ng"):
        return None
    models = {
        "openai-community/gpt2": written,
        "google/flan-t5-small": answered,
        "openai/whisper-tiny": spoken,
    }
    with tempfile.TemporaryDirectory() as folder:
        rows = [row(name, cases_of, Path(folder)) for name, cases_of in models.items()]
    return markdown(("Model", "Size", "Tokens", "KL", "Same top token"), rows)
