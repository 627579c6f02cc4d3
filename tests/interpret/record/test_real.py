import torch
from torch.testing import assert_close

import pt2kit
from tests import zoo
from tests.interpret.record.cases import eager

POOLS = {"resnet50": ("mean:2,3", (2, 3)), "whisper": ("mean:1", 1)}


def test_pooled_blocks_are_those_of_eager_hooks(real, tmp_path):
    example = {name: value[0] for name, value in zoo.inputs(real).items()}
    samples = [{name: value.roll(i, -1) for name, value in example.items()} for i in range(2)]
    lengths = [None, None]
    if "attention_mask" in example:
        samples[1]["attention_mask"][20:], lengths[1] = 0, 20
    pool, axes = POOLS.get(real, ("mean", 1))
    program, model = pt2kit.load(zoo.archive(real)), zoo.eager(real)
    store = pt2kit.record(program, samples, tmp_path, select=zoo.MODELS[real].blocks, pool=pool)
    assert len(store) >= 4
    for row, (sample, length) in enumerate(zip(samples, lengths, strict=True)):
        seen = eager(model, **{name: value[None, :length] for name, value in sample.items()})
        for address in store:
            expected = torch.mean(seen[address], axes)[0]
            assert_close(store[address][row], expected, rtol=1e-3, atol=1e-3)
