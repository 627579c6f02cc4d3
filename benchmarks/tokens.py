"""How fast a delivered language model writes and reads, beside llama.cpp."""

import time

import numpy as np
import torch

import pt2kit
from benchmarks import llama_cpp
from benchmarks.four_bits import SUFFIXES, Versions
from benchmarks.hub import CHAT
from benchmarks.timing import in_turns, markdown, median_ratio

KINDS = ("Q4_0", "Q4_K_M", "Q8_0")
DEPTHS, WRITTEN, ROUNDS = (16, 512), 32, 3


def speeds(path, tokens):
    """Of `generate`, in the order of `llama_cpp.speeds`."""
    pt2kit.generate(path, tokens[:4], max_new_tokens=4)  # This loads it.
    found = []
    for depth in DEPTHS:
        times, count = [time.perf_counter()], 1 + WRITTEN
        pt2kit.generate(
            path,
            tokens[:depth],
            max_new_tokens=count,
            min_new_tokens=count,
            on_text=lambda _, times=times: times.append(time.perf_counter()),
        )
        found.append(WRITTEN / (time.perf_counter() - times[1]))
    return [*found, DEPTHS[-1] / (times[1] - times[0])]


def table():
    if not llama_cpp.is_installed():
        return None
    versions = Versions(CHAT)
    files = {f"llama.cpp, {kind}": versions.theirs(kind) for kind in KINDS}
    files |= {backend: versions.ours(backend) for backend in SUFFIXES}

    def measure(path):
        if path.suffix == ".gguf":
            return llama_cpp.speeds(path, torch.get_num_threads(), DEPTHS, WRITTEN)
        return speeds(path, versions.tokens)

    rounds = {name: np.array(own) for name, own in in_turns(files, ROUNDS, measure, 0).items()}
    fastest = np.max(list(rounds.values())[: len(KINDS)], axis=0)
    rows = []
    for name, own in rounds.items():
        columns = zip(own.T, fastest.T, strict=True)
        rows.append(
            [name, *(f"{np.median(a):,.0f} ({median_ratio(a, b):.2f})" for a, b in columns)]
        )
    return markdown(("Tokens a second", "After 16", "After 512", "Reading 512"), rows)
