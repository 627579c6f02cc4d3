"""Recording uneven sentences from a CSV file, beside an eager loop over sorted, padded batches."""

import csv
import itertools
import random
import tempfile
from pathlib import Path

import torch
import transformers

import pt2kit
from benchmarks.hub import archive
from benchmarks.timing import in_turns, markdown, milliseconds, ratio

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
LAYER = "encoder.layer.5"
SENTENCES = 2000
BATCH_SIZE = 16
ROUNDS = 3
WORDS = "the a film plot actor was is never quite lovely dull and but unforgettably , story".split()


def _write(path):
    """Lengths are skewed, as in reviews: most are short, and a few are several times longer."""
    draw = random.Random(0)
    lengths = (min(60, 1 + int(draw.lognormvariate(2.3, 0.6))) for _ in range(SENTENCES))
    texts = [" ".join(draw.choices(WORDS, k=length)) for length in lengths]
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([["sentence"], *([text] for text in texts)])
    return texts


def _eager(model, tokenizer, path):
    with path.open(newline="") as file:
        texts = [row["sentence"] for row in csv.DictReader(file)]
    lengths = [len(ids) for ids in tokenizer(texts)["input_ids"]]
    order = sorted(range(len(texts)), key=lengths.__getitem__)
    rows = [None] * len(texts)
    for start in range(0, len(order), BATCH_SIZE):
        batch = order[start : start + BATCH_SIZE]
        inputs = tokenizer([texts[n] for n in batch], padding=True, return_tensors="pt")
        for n, hidden in zip(batch, model(**inputs).last_hidden_state, strict=True):
            rows[n] = hidden[: lengths[n]]
    return rows


@torch.no_grad()
def table():
    file = archive(MODEL)
    model = transformers.AutoModel.from_pretrained(MODEL).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    with tempfile.TemporaryDirectory() as folder:
        path, stores = Path(folder) / "sentences.csv", []
        texts = _write(path)
        outs = (Path(folder) / str(number) for number in itertools.count())

        def record():
            options = {"select": LAYER, "columns": {"text": "sentence"}}
            stores.append(pt2kit.record(file, path, next(outs), **options))

        loops = {"ours": record, "eager": lambda: _eager(model, tokenizer, path)}
        times = in_turns(loops, ROUNDS, warm_up=0)
        alone = (model(**tokenizer(text, return_tensors="pt")).last_hidden_state for text in texts)
        pairs = zip(stores[-1][LAYER][:], alone, strict=True)
        error = max(float((row - own[0]).abs().max()) for row, own in pairs)
    header = ["Recording", "The eager loop", "Ratio", "Largest difference from a sentence alone"]
    row = [*map(milliseconds, times.values()), ratio(times["ours"], times["eager"]), f"{error:.1e}"]
    return markdown(header, [row])
