"""Recording beside plain inference, and its memory as the dataset grows.

python -m benchmarks.dataset [MODEL ... | memory | csv]
"""

import csv
import itertools
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import pt2kit
from benchmarks.timing import python
from tests import zoo

# Every block and then the head, so that no part of the model is skipped; the pooling; the samples.
CASES = {
    "resnet50": (["resnet.encoder.stages.*.layers.*", "resnet.pooler"], "mean:2,3", 200),
    "distilbert": (["distilbert.transformer.layer.*", "classifier"], "mean", 200),
    "gpt2": (["transformer.h.*", "lm_head"], "mean", 70),
}
SIZES = (2_000, 20_000)
CSV_ROWS = 1_000_000


def samples_of(name, count):
    """Seeded samples. Half of the texts end in padding."""
    example = {key: value[0] for key, value in zoo.inputs(name).items()}
    samples = [{key: value.roll(i, -1) for key, value in example.items()} for i in range(count)]
    for sample in samples[::2] if "attention_mask" in example else ():
        sample["attention_mask"][-40:] = 0
    return samples


def throughput(name):
    """Samples a second: by stock's module, and recorded, with its start and its writing.

    The two take turns sample by sample, so that a busy machine slows both alike.
    """
    import transformers.modeling_outputs  # noqa: F401  Stock loading needs these classes.

    select, pool, count = CASES[name]
    program, stock = pt2kit.load(zoo.archive(name)), torch.export.load(zoo.archive(name)).module()
    samples, plain = samples_of(name, count), []

    def infer(done, *_):
        start = time.perf_counter()
        with torch.no_grad():
            stock(**{key: value[None] for key, value in samples[done - 1].items()})
        plain.append(time.perf_counter() - start)

    infer(1)
    plain.clear()
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        pt2kit.record(program, samples, folder, select=select, pool=pool, progress=infer)
        both = time.perf_counter() - start
    return len(plain) / sum(plain), count / (both - sum(plain))


def private_megabytes():
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("RssAnon")) / 1024


def peak_while_recording(archive, count):
    """Of this process, read after every batch."""
    peak = 0

    def look(*_):
        nonlocal peak
        peak = max(peak, private_megabytes())

    samples = (torch.randn(256) for _ in range(count))
    with tempfile.TemporaryDirectory() as folder:
        pt2kit.record(pt2kit.load(archive), samples, folder, progress=look)
    return max(peak, private_megabytes())


def memory():
    """Peak private memory of a fresh process for each size. A row is 31 kB, kept whole."""
    widths = [256, 1024] * 3 + [256]
    pairs = ((torch.nn.Linear(*pair), torch.nn.GELU()) for pair in itertools.pairwise(widths))
    model = torch.nn.Sequential(*itertools.chain(*pairs))
    with tempfile.TemporaryDirectory() as folder:
        archive = f"{folder}/mlp.pt2"
        torch.export.save(torch.export.export(model, (torch.randn(16, 256),)), archive)
        code = "from benchmarks.dataset import peak_while_recording as f; print(f({!r}, {}))"
        commands = ([sys.executable, "-c", code.format(archive, size)] for size in SIZES)
        return [float(subprocess.check_output(c, cwd=zoo.FOLDER.parent)) for c in commands]


class Halved(torch.nn.Module):
    def forward(self, label):
        return label / 2


def peak_while_reading(folder, reader):
    """Recording is beside a loop that only reads the rows."""
    path, peak = f"{folder}/reviews.csv", 0

    def look(*_):
        nonlocal peak
        peak = max(peak, private_megabytes())

    if reader == "csv":
        with open(path, newline="") as file:
            rows = sum(1 for _ in csv.DictReader(file))
    else:
        options = {"select": "output:*", "shard_size": 4096, "progress": look}
        rows = pt2kit.record(f"{folder}/halved.pt2", path, f"{folder}/store", **options).rows
    assert rows == CSV_ROWS
    return max(peak, private_megabytes())


def csv_memory():
    """The file's size, and the peak of a fresh process with torch imported that reads each row."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "reviews.csv")
        with path.open("w") as file:
            file.write("id,text,label\n")
            for n in range(CSV_ROWS):
                file.write(f'{n},"Review {n}, in which {"the film was good " * 4}",{n % 2}\n')
        example = (torch.ones(256, dtype=torch.int64),)
        torch.export.save(torch.export.export(Halved(), example), f"{folder}/halved.pt2")
        code = "import sys, benchmarks.dataset as own; print(own.peak_while_reading(*sys.argv[1:]))"
        return path.stat().st_size / 1e6, python(code, folder, "csv"), python(code, folder, "ours")


def table(parts=(*CASES, "memory", "csv")) -> str:
    lines = []
    if names := [name for name in parts if name in CASES]:
        lines += ["| Model | Samples | Stock inference, samples/s | Recording, samples/s | Ratio |"]
        lines += ["| --- | --- | --- | --- | --- |"]
        for name in names:
            plain, recorded = throughput(name)
            figures = f"{plain:.2f} | {recorded:.2f} | {recorded / plain:.2f}"
            lines.append(f"| {name} | {CASES[name][2]} | {figures} |")
    if "memory" in parts and sys.platform == "linux":
        small, large = memory()
        lines += [
            "",
            "| Private memory at 2,000 samples | At 20,000 | Ratio |",
            "| --- | --- | --- |",
        ]
        lines.append(f"| {small:.0f} MB | {large:.0f} MB | {large / small:.2f} |")
    if "csv" in parts and sys.platform == "linux":
        size, peer, ours = csv_memory()
        lines += [
            "",
            "| A million rows of CSV | Memory with csv.DictReader | While recording | Ratio |",
        ]
        lines += ["| --- | --- | --- | --- |"]
        lines.append(f"| {size:.0f} MB | {peer:.0f} MB | {ours:.0f} MB | {ours / peer:.2f} |")
    return "\n".join(lines).strip()


if __name__ == "__main__":
    print(table(sys.argv[1:]) if sys.argv[1:] else table())
