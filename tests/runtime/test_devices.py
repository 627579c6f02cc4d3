import pytest
import torch

import pt2kit
from tests.files import ARCHIVES, members, recorded, zipped
from tests.models import tree_leaves

NAMES = ["cnn", "tied", "dynamic", "unbacked", "stateful"]


def as_if_exported_on_cuda(name):
    def retag(member, data):
        if member.endswith(".pt"):
            inner = members(data)
            tags = (b"X\x03\x00\x00\x00cpu", b"X\x06\x00\x00\x00cuda:0")
            return zipped(
                {n: d.replace(*tags) if n.endswith(".pkl") else d for n, d in inner.items()}
            )
        if member.endswith(".json"):
            data = data.replace(b'"type": "cpu", "index": null', b'"type": "cuda", "index": 0')
            return data.replace(b'{"as_string": "cpu"}', b'{"as_string": "cuda"}')
        return data

    return zipped(
        {member: retag(member, data) for member, data in members(ARCHIVES / name).items()}
    )


@pytest.mark.parametrize("release", ["2.8", "2.13"])
@pytest.mark.parametrize("name", [*NAMES, "cond"])
def test_a_cuda_archive_runs_on_the_cpu(name, release):
    name = f"torch-{release}/{name}.pt2"
    program = pt2kit.load(as_if_exported_on_cuda(name))
    assert {weight.spec.device for weight in program.weights.values()} == {"cuda:0"}
    outputs = tuple(tree_leaves(pt2kit.run(program, device="cpu")))
    torch.testing.assert_close(outputs, recorded(name)[1])


def test_weights_inputs_and_nodes_all_move():
    program = pt2kit.load(ARCHIVES / "torch-2.13/tied.pt2")
    trace = pt2kit.capture(program, select="%*", device="meta")
    assert {tensor.device.type for tensor in trace.activations.values()} == {"meta"}


@pytest.mark.parametrize("device", ["cuda:99", "abacus"])
def test_a_device_that_is_not_there_is_named(device):
    with pytest.raises(pt2kit.Error, match=f"can't use the device '{device}'"):
        pt2kit.run(pt2kit.load(ARCHIVES / "torch-2.13/cnn.pt2"), device=device)
