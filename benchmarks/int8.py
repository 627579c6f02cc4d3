"""Int8 artefacts, beside ONNX Runtime's own quantiser and beside each runtime's float artefact."""

import csv
import os
import tempfile
from pathlib import Path

import numpy as np
import sklearn.datasets
import torch
import transformers
from torch.nn import functional

import pt2kit
from benchmarks.four_bits import SUFFIXES
from benchmarks.hub import SENTIMENT, archive
from benchmarks.quality import TEXTS
from benchmarks.timing import in_turns, markdown, ratio

RESNET = "microsoft/resnet-18"
ROUNDS = 15


def reviews():
    """One input for each."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(SENTIMENT)
    with (TEXTS / "reviews.csv").open(newline="") as file:
        texts = [row["text"] for row in csv.DictReader(file)]
    names = ("input_ids", "attention_mask")
    return [{n: tokenizer(text, return_tensors="np")[n] for n in names} for text in texts]


def crops(count):
    """Of the two photos that come with scikit-learn, at random places and scales."""
    photos = [
        torch.tensor(own).permute(2, 0, 1) / 255
        for own in sklearn.datasets.load_sample_images().images
    ]
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    draw, found = np.random.default_rng(0), []
    for number in range(count):
        photo, side = photos[number // 2 % 2], draw.integers(150, 420)
        top, left = (draw.integers(length - side) for length in photo.shape[1:])
        crop = photo[None, :, top : top + side, left : left + side]
        crop = functional.interpolate(crop, (224, 224), mode="bilinear", antialias=True)
        found.append({"pixel_values": ((crop - mean) / deviation).contiguous().numpy()})
    return found


def their_int8(path, calibration):
    """With its defaults, but for unsigned activations, which are its fast ones on x86."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnx
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        rows = iter(calibration or ())

        def get_next(self):
            return next(self.rows, None)

    model, result = onnx.load(path), path.with_name("theirs.onnx")
    del model.graph.value_info[:]
    if calibration:
        quantization.quantize_static(
            model, result, Reader(), activation_type=quantization.QuantType.QUInt8
        )
    else:
        quantization.quantize_dynamic(model, result)
    return result


def session(path):
    """From inputs to scores. The peer's ONNX file has no checks, so ours runs without them too."""
    if path.suffix != ".onnx":
        return lambda rows: np.concatenate([pt2kit.run(path, kwargs=row)["logits"] for row in rows])
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # The two take turns.
    runtime = onnxruntime.InferenceSession(path, options)
    return lambda rows: np.concatenate([runtime.run(None, row)[0] for row in rows])


def divergence(expected, actual):
    expected, actual = (torch.tensor(own).double().log_softmax(1) for own in (expected, actual))
    return float((expected.exp() * (expected - actual)).sum(1).mean())


def megabytes(path):
    weights = path.with_suffix(".bin")
    return (path.stat().st_size + (weights.stat().st_size if path.suffix == ".xml" else 0)) / 1e6


def rows_of(title, source, calibration, unseen, folder):
    small = pt2kit.quantize(source, calibration, dynamic=calibration is None)
    expected = np.concatenate([pt2kit.run(source, kwargs=row)["logits"] for row in unseen])
    for backend, suffix in SUFFIXES.items():
        paths = {name: folder / f"{title}-{name}{suffix}" for name in ("float", "ours")}
        assert pt2kit.lower(source, backend, out=paths["float"])
        report = pt2kit.lower(small, backend, out=paths["ours"])
        assert report, report
        peer = "float"
        if backend == "onnxruntime":
            peer, paths["its int8"] = "its int8", their_int8(paths["float"], calibration)
        runs = {name: session(paths[name]) for name in (peer, "ours")}
        jobs = {name: lambda run=run: run(unseen[:8]) for name, run in runs.items()}
        times = in_turns(jobs, ROUNDS)
        divergences = {name: divergence(expected, run(unseen)) for name, run in runs.items()}
        yield [
            f"{title} on {backend}",
            f"{report.integer_layers} of {report.integer_layers + len(report.float_layers)}",
            peer,
            f"{megabytes(paths['ours']) / megabytes(paths[peer]):.2f}",
            ratio(times["ours"], times[peer]),
            f"{divergences['ours']:.4f}",
            "" if peer == "float" else f"{divergences[peer]:.4f}",
        ]


@torch.no_grad()
def table():
    photos = crops(128)
    with tempfile.TemporaryDirectory() as folder:
        rows = [
            *rows_of("DistilBERT", archive(SENTIMENT), None, reviews(), Path(folder)),
            *rows_of("ResNet-18", archive(RESNET), photos[:64], photos[64:], Path(folder)),
        ]
    return markdown(("Int8", "Layers in integers", "Peer", "Size", "Time", "KL", "Its KL"), rows)
