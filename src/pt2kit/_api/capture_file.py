"""The safetensors file that `pt2 capture -o` writes. docs/formats.md describes it."""

import json
import os
from typing import Any

import torch
import xxhash

from pt2kit._api.tensor_files import write_tensors
from pt2kit._runtime.trace import Trace

FORMAT = "pt2kit.capture"
VERSION = 1
GRADIENT_PREFIX = "grad/"


def write_capture(path: str | os.PathLike[str], trace: Trace, inputs: list[Any]) -> int:
    """Returns how many tensors were saved."""
    tensors = dict(trace.activations)
    tensors |= {GRADIENT_PREFIX + a: g for a, g in trace.gradients.items() if g is not None}
    metadata = {
        "format": FORMAT,
        "version": str(VERSION),
        "order": json.dumps(list(trace.activations)),
        "ambiguous": json.dumps(trace.ambiguous),
        "inputs": fingerprint(inputs),
    }
    write_tensors(path, tensors, metadata)
    return len(tensors)


def fingerprint(inputs: list[Any]) -> str:
    """Tells whether two runs had the same inputs, without keeping them."""
    digest = xxhash.xxh3_64()
    for leaf in inputs:
        if isinstance(leaf, torch.Tensor):
            values = leaf.detach().to_dense().cpu().resolve_conj().resolve_neg().flatten()
            digest.update(repr(tuple(leaf.shape)).encode())
            digest.update(
                values.clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy().data
            )
        else:
            digest.update(repr(leaf).encode())
    return digest.hexdigest()
