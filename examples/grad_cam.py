"""Grad-CAM from an archive alone: which parts of a picture made the top class.

python examples/grad_cam.py resnet50.pt2 resnet.encoder photo.jpg cam.png
"""

import sys

import numpy as np
import torch
from PIL import Image

import pt2kit

MEAN, STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])  # ImageNet's


def main(archive, layer, picture, out):
    program = pt2kit.load(archive)
    height, width = program.inputs[0].spec.shape[2:]
    image = Image.open(picture).convert("RGB").resize((width, height))
    pixels = ((np.asarray(image) / 255 - MEAN) / STD).transpose(2, 0, 1)[None].astype(np.float32)

    def top_score(output):
        return (output if isinstance(output, torch.Tensor) else output["logits"]).max()

    trace = pt2kit.capture(program, (pixels,), select=layer, grad_of=top_score, any_batch=True)
    weights = trace.gradients[layer].mean((2, 3), keepdim=True)
    cam = (weights * trace.activations[layer]).sum(1)[0].relu()
    heat = Image.fromarray((cam / cam.max().clamp(min=1e-12) * 200).byte().numpy())
    red = Image.new("RGB", image.size, (255, 40, 0))
    Image.composite(red, image, heat.resize(image.size, Image.Resampling.BICUBIC)).save(out)
    return cam


if __name__ == "__main__":
    main(*sys.argv[1:])
