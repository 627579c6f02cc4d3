"""Activation patching from an archive alone: where a language model carries a fact.

Each block's output at each token is restored, in turn, from a clean run into a corrupted one. The
heat map (a row per block, a column per token) shows how much of the answer's logit comes back.

    python examples/activation_patching.py gpt2.pt2 'transformer.h.*' map.png CLEAN CORRUPT

CLEAN and CORRUPT are token ids of equal length, with commas between. For GPT-2, "The capital of
France is" is 464,3139,286,4881,318, and with Italy it is 464,3139,286,8031,318.
"""

import sys

import torch
from PIL import Image

import pt2kit

CELL = 24


def inputs_for(program, ids):
    """Ids and, if the program takes one, a mask. A causal model ignores padding on the right."""
    batch, length = program.inputs[0].spec.example
    padded = torch.tensor([ids + [0] * (length - len(ids))] * batch)
    return (padded, torch.ones_like(padded))[: len(program.inputs)]


def main(archive, blocks, out, clean_text, corrupt_text):
    program = pt2kit.load(archive)
    clean, corrupt = (
        [int(word) for word in text.split(",")] for text in (clean_text, corrupt_text)
    )
    last, corrupted = len(clean) - 1, inputs_for(program, corrupt)
    trace = pt2kit.capture(program, inputs_for(program, clean), select=blocks)
    high, low = trace.output["logits"][0, last], pt2kit.run(program, corrupted)["logits"][0, last]
    answer = (high - low).argmax()

    def recovered(address, position):
        def restore(hidden):
            hidden[:, position] = trace.activations[address][:, position]

        patched = pt2kit.capture(program, corrupted, select=[], replace={address: restore})
        return (patched.output["logits"][0, last] - low)[answer] / (high - low)[answer]

    effect = torch.tensor([[recovered(a, p) for p in range(len(clean))] for a in trace.activations])
    colours = 255 - effect.clamp(0, 1)[..., None] * torch.tensor([230, 160, 60])
    picture = Image.fromarray(colours.byte().numpy())
    picture.resize((picture.width * CELL, picture.height * CELL), Image.Resampling.NEAREST).save(
        out
    )
    return effect


if __name__ == "__main__":
    main(*sys.argv[1:])
