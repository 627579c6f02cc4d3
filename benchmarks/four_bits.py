"""Language models in 4 and 8 bits, beside llama.cpp: quality at its size, and speed."""

import os
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import transformers

import pt2kit
from benchmarks import llama_cpp
from benchmarks.hub import CHAT, archive
from benchmarks.reshaping import sentences
from benchmarks.timing import in_turns, markdown, median_ratio

LARGER = "HuggingFaceTB/SmolLM2-360M-Instruct"
KINDS = ("Q4_0", "Q4_K_M", "Q8_0")
SUFFIXES = {"onnxruntime": ".onnx", "openvino": ".xml", "xnnpack": ".pte"}
DEPTHS, WRITTEN, ROUNDS = (16, 512), 32, 3


def scores_of(path, tokens, start):
    """The delivered file's, after each token from `start` on, through its own cache."""
    from pt2kit._data.decoder import Decoder
    from pt2kit._judge.backends.delivered import open_artefacts
    from pt2kit._runtime.calls import caller_of

    decoder = Decoder(caller_of(open_artefacts(path)["model"], None), {})
    decoder.read(tokens[:start])
    return torch.from_numpy(np.stack([decoder.read([token])[0] for token in tokens[start:]]))


def divergence(model, tokens, path):
    """As llama.cpp measures it: over the second half of each chunk, less its last token."""
    total, half = [], llama_cpp.CHUNK // 2
    for chunk in torch.tensor(tokens).split(llama_cpp.CHUNK)[: llama_cpp.CHUNKS]:
        expected = model(chunk[None]).logits[0, half:-1].log_softmax(1)
        actual = scores_of(path, chunk[:-1].tolist(), half).log_softmax(1)
        total.append((expected.exp() * (expected - actual)).sum(1).mean())
    return float(torch.stack(total).mean())


def speeds(path, tokenizer, tokens):
    """Of `generate`, in the order of `llama_cpp.speeds`."""
    found = []
    for depth in DEPTHS:
        prompt, times = tokenizer.decode(tokens[:depth]), [time.perf_counter()]
        pt2kit.generate(
            path,
            prompt,
            max_new_tokens=WRITTEN + 1,
            min_new_tokens=WRITTEN + 1,
            on_text=lambda _, times=times: times.append(time.perf_counter()),
        )
        found.append(WRITTEN / (times[-1] - times[1]))
    return [*found, DEPTHS[-1] / (times[1] - times[0])]


def measured(name, folder, backends):
    """A row for the quality, and rows for the speed on these back ends."""
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer, text = transformers.AutoTokenizer.from_pretrained(name), " ".join(sentences(400))
    (folder / "text.txt").write_text(text)
    tokens = tokenizer(text, verbose=False)["input_ids"]
    llama_cpp.write_gguf(model, tokenizer, base := folder / "base.gguf")
    theirs = {kind: llama_cpp.quantized(base, kind) for kind in KINDS}
    size = theirs["Q4_K_M"].stat().st_size // 10**6 * 10**6

    source, start = archive(name, cache=True), time.perf_counter()
    pt2kit.save(pt2kit.quantize(source, max_size=size), small := folder / "small.pt2")
    minutes = (time.perf_counter() - start) / 60
    ours = {}
    for backend in {"onnxruntime", *backends}:
        ours[backend] = folder / f"small{SUFFIXES[backend]}"
        assert pt2kit.lower(small, backend, out=ours[backend])
    quality = [
        name.rpartition("/")[2],
        *(
            f"{os.path.getsize(own) / 1e6:.0f}"
            for own in (theirs["Q4_K_M"], small, ours["onnxruntime"])
        ),
        f"{llama_cpp.divergence(base, theirs['Q4_K_M'], folder / 'text.txt'):.3f}",
        f"{divergence(model, tokens, ours['onnxruntime']):.3f}",
        f"{minutes:.1f} min",
    ]
    return quality, speed_rows(theirs, {own: ours[own] for own in backends}, tokenizer, tokens)


def speed_rows(theirs, ours, tokenizer, tokens):
    def measure(path):
        if path.suffix == ".gguf":
            return llama_cpp.speeds(path, torch.get_num_threads(), DEPTHS, WRITTEN)
        pt2kit.generate(path, "Once", max_new_tokens=1)  # This loads it.
        return speeds(path, tokenizer, tokens)

    if not ours:
        return []
    rounds = {n: np.array(own) for n, own in in_turns(theirs | ours, ROUNDS, measure, 0).items()}
    fastest = np.max([rounds[kind] for kind in KINDS], axis=0)
    return [
        [
            f"llama.cpp, {name}" if name in KINDS else name,
            *(
                f"{np.median(own):,.0f} ({median_ratio(own, peer):.2f})"
                for own, peer in zip(rounds[name].T, fastest.T, strict=True)
            ),
        ]
        for name in rounds
    ]


@torch.no_grad()
def table():
    if not llama_cpp.is_installed():
        return None
    qualities, rates = [], []
    for name, backends in ((CHAT, SUFFIXES), (LARGER, ())):
        with tempfile.TemporaryDirectory() as folder:
            quality, rows = measured(name, Path(folder), backends)
        qualities.append(quality)
        rates += rows
    sizes = ("Q4_K_M, MB", "Our .pt2", "Our .onnx")
    return "\n\n".join(
        [
            markdown(("Model", *sizes, "Q4_K_M's KL", "Our KL", "To quantise"), qualities),
            markdown(("Tokens a second", "After 16", "After 512", "Reading 512"), rates),
        ]
    )
