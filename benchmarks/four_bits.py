"""Language models at the size of llama.cpp's Q4_K_M: how far each is from float32."""

import time

import numpy as np
import torch
import transformers

import pt2kit
from benchmarks import llama_cpp
from benchmarks.hub import CHAT, FILES, archive
from benchmarks.reshaping import sentences
from benchmarks.timing import markdown

LARGER = "HuggingFaceTB/SmolLM2-360M-Instruct"
SUFFIXES = {"onnxruntime": ".onnx", "openvino": ".xml", "xnnpack": ".pte"}
TEXT = " ".join(sentences(400))


class Versions:
    """One model's files, each of which is made when it is first asked for."""

    def __init__(self, name):
        self.name = name
        self.model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        self.tokens = self.tokenizer(TEXT, verbose=False)["input_ids"]
        self.folder = FILES / name.rpartition("/")[2]
        self.folder.mkdir(exist_ok=True)
        self.base = self.folder / "base.gguf"
        if not self.base.exists():
            llama_cpp.write_gguf(self.model, self.tokenizer, self.base)

    def theirs(self, kind):
        return llama_cpp.quantized(self.base, kind)

    def quantized(self):
        """With no dataset, to Q4_K_M's whole megabytes. Gives the processor's minutes too."""
        path, cost = self.folder / "small.pt2", self.folder / "minutes.txt"
        if not cost.exists():
            size = self.theirs("Q4_K_M").stat().st_size // 10**6 * 10**6
            source, start = archive(self.name, cache=True), time.process_time()
            pt2kit.save(pt2kit.quantize(source, max_size=size), path)
            cost.write_text(f"{(time.process_time() - start) / 60:.1f}")
        return path, cost.read_text()

    def ours(self, backend):
        path = self.folder / f"small{SUFFIXES[backend]}"
        if not path.exists():
            report = pt2kit.lower(self.quantized()[0], backend, out=path)
            assert report, report
        return path


def scores_of(path, config, tokens, start):
    """The delivered file's, after each token from `start` on, through its own cache."""
    empty = np.zeros((1, config.num_key_value_heads, 0, config.head_dim), np.float32)
    layers = range(config.num_hidden_layers)
    past = {f"past_{kind}_{n}": empty for n in layers for kind in ("keys", "values")}
    scores = []
    for piece in (tokens[: start + 1], *([token] for token in tokens[start + 1 :])):
        outputs = pt2kit.run(path, kwargs={"input_ids": np.array([piece]), **past})
        past = {name: outputs[name.replace("past", "present")] for name in past}
        scores.append(outputs["logits"][0, -1])
    return torch.from_numpy(np.stack(scores))


def divergence(model, tokens, path):
    """As llama.cpp measures it: over the second half of each chunk, less its last token."""
    total, half = [], llama_cpp.CHUNK // 2
    for chunk in torch.tensor(tokens).split(llama_cpp.CHUNK)[: llama_cpp.CHUNKS]:
        expected = model(chunk[None]).logits[0, half:-1].log_softmax(1)
        actual = scores_of(path, model.config, chunk[:-1].tolist(), half).log_softmax(1)
        total.append((expected.exp() * (expected - actual)).sum(1).mean())
    return float(torch.stack(total).mean())


def row(name):
    versions = Versions(name)
    (text := versions.folder / "text.txt").write_text(TEXT)
    (small, minutes), delivered = versions.quantized(), versions.ours("onnxruntime")
    theirs = versions.theirs("Q4_K_M")
    return [
        versions.folder.name,
        *(f"{path.stat().st_size / 1e6:.1f}" for path in (theirs, small, delivered)),
        f"{llama_cpp.divergence(versions.base, theirs, text):.4f}",
        f"{divergence(versions.model, versions.tokens, delivered):.4f}",
        minutes,
    ]


@torch.no_grad()
def table():
    if not llama_cpp.is_installed():
        return None
    sizes = ("Q4_K_M, MB", "Our .pt2", "Our .onnx")
    header = ("Model", *sizes, "Q4_K_M's KL", "Our KL", "Processor minutes")
    return markdown(header, [row(CHAT), row(LARGER)])
