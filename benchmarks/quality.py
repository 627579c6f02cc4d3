"""What the judge's defaults say of lossy models that are still good, and of some that aren't."""

import copy
import os
import tempfile
import warnings
from pathlib import Path

import torch
import transformers

import pt2kit
from benchmarks.hub import CHAT, SENTIMENT, archive
from benchmarks.timing import markdown

TEXTS = Path(__file__).resolve().parent.parent / "tests" / "samples" / "texts"
REVIEWS = {"dataset": TEXTS / "reviews.csv", "labels": "label"}
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"


def onnx_int8(path, folder):
    """By ONNX Runtime's own quantiser, with its defaults."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnx
    from onnxruntime.quantization import quantize_dynamic

    assert pt2kit.lower(path, "onnxruntime", out=folder / "float.onnx")
    model = onnx.load(folder / "float.onnx")
    del model.graph.value_info[:]
    quantize_dynamic(model, folder / "int8.onnx")
    return folder / "int8.onnx"


def rounded(model, bits):
    """In half precision, with each linear layer's weights rounded to so many bits by row."""
    model = copy.deepcopy(model)
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Linear) and name != "lm_head":
            step = layer.weight.abs().amax(1, keepdim=True) / (2 ** (bits - 1) - 1)
            layer.weight.data = (layer.weight / step).round() * step
    return model.half()


def row(name, reference, candidate, **options):
    options |= {"outputs_only": True, "other_sizes": False}
    result = pt2kit.compare(reference, candidate, **options)
    pair = result.accuracy or result.perplexity
    change = f"{pair[0]:.3g} to {pair[1]:.3g}" if pair else ""
    figures = [
        "" if value is None else format(value, form)
        for value, form in ((result.agreement, ".1%"), (result.kl, ".3f"), (result.cosine, ".4f"))
    ]
    verdict = "passes" if result else "fails"
    if "labels" in options:
        unlabelled = pt2kit.compare(reference, candidate, **options | {"labels": None})
        verdict += "" if unlabelled.ok == result.ok else ", but not without labels"
    sqnr = f"{min(own.sqnr for own in result.rows):.0f} dB"
    return [name, f"{result.compared} {result.unit}s", *figures, sqnr, change, verdict]


@torch.no_grad()
def table():
    warnings.simplefilter("ignore")
    path = archive(SENTIMENT)
    with tempfile.TemporaryDirectory() as folder:
        int8 = onnx_int8(path, Path(folder))
        rows = [row("DistilBERT, ONNX Runtime's int8", path, int8, **REVIEWS)]
    model = transformers.AutoModelForSequenceClassification.from_pretrained(SENTIMENT)
    for bits in (4, 3):
        rows.append(row(f"DistilBERT, {bits} bits", path, rounded(model, bits), **REVIEWS))
    path = archive(EMBEDDER)
    half = pt2kit.cast(path, torch.float16)
    rows.append(row("MiniLM, float16", path, half, dataset=REVIEWS["dataset"]))
    model = transformers.AutoModel.from_pretrained(EMBEDDER)
    for bits in (6, 4):
        lossy = rounded(model, bits)
        rows.append(row(f"MiniLM, {bits} bits", path, lossy, dataset=REVIEWS["dataset"]))
    path = archive(CHAT)
    model = transformers.AutoModelForCausalLM.from_pretrained(CHAT, dtype=torch.float32)
    model.config.use_cache = False
    for bits in (8, 6, 5):
        lossy = rounded(model, bits)
        rows.append(row(f"SmolLM2, {bits} bits", path, lossy, dataset=TEXTS / "prose.txt"))
    header = ["Candidate", "On", "Agreement", "KL", "Cosine", "SQNR", "Accuracy or perplexity"]
    return markdown([*header, "Verdict"], rows)
