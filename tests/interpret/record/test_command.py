import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch.testing import assert_close

import pt2kit
from tests import models
from tests.interpret.record.cases import eager, images

SCRIPT = """
import torch
from tests.interpret.record.cases import images

def data():
    return torch.utils.data.TensorDataset(images(5), torch.arange(5))

def loss(output, batch):
    return output.gather(1, batch[1][:, None])

def strongest(activation, gradient, batch):
    return gradient.argmax(1)
"""


def test_a_file_is_recorded_with_an_objective_for_each_row(pt2, convnet_file):
    np.save("x.npy", images(5).numpy())
    options = "--select head --grad output[:,argmax] --json".split()
    report = pt2("capture", convnet_file, "--dataset", "x.npy", "-o", "acts", *options)
    assert (report["rows"], report["complete"]) == (5, True)
    best = models.convnet()[0](images(5)).max(1)
    store = pt2kit.open_store("acts")
    assert_close(store.losses[:], best.values)
    assert_close(store.gradients["head"][:], torch.eye(5)[best.indices])


def test_the_users_functions_give_the_data_the_loss_and_the_pooling(pt2, convnet_file):
    Path("job.py").write_text(SCRIPT)
    options = "--select head --grad job.py:loss --pool job.py:strongest".split()
    text = pt2("capture", convnet_file, "--dataset", "job.py:data", "-o", "acts", *options)
    assert "acts holds 5 rows in 1 shard" in text
    assert pt2kit.open_store("acts")["head"][:].tolist() == [0, 1, 2, 3, 4]


def test_statistics_are_reported(pt2, convnet_file):
    np.save("x.npy", images(5).numpy())
    report = pt2("capture", convnet_file, *"--dataset x.npy -o acts --stats --json".split())
    expected = eager(models.convnet()[0], images(5))
    found = {row["name"]: row["max"] for row in report["tensors"]}
    assert found == pytest.approx({name: float(t.max()) for name, t in expected.items()}, abs=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--dataset x.npy", "Add -o DIR"),
        ("--pool mean", "--pool needs --dataset"),
        ("--dataset x.npy -o acts --input x.npy", "--input can't go with --dataset"),
        ("--dataset x.npy -o acts --workers 2", "--workers needs --ray"),
        ("--dataset x.npy -o x.npy", "is also the input"),
        ("--dataset x.npy -o .", "is not a store"),
    ],
)
def test_wrong_usage_is_explained(pt2, convnet_file, options, message):
    np.save("x.npy", images(2).numpy())
    assert message in pt2("capture", convnet_file, *options.split(), status=2)


def test_the_linear_probe_finds_what_the_model_encodes(pt2, language_file, monkeypatch, capsys):
    ids = torch.randint(0, 20, (200, 1)).expand(200, 3) % 4
    noise = torch.randint(0, 2, (200,))
    save_file({"input_ids": ids, "label": ids[:, 0] % 2, "noise": noise}, "data.safetensors")
    script = str(Path(__file__).parents[3] / "examples" / "linear_probe.py")

    def accuracies(label):
        arguments = [str(language_file), "data.safetensors", label, "--select", "layers.*"]
        monkeypatch.setattr(sys, "argv", [script, *arguments, "--label", label])
        runpy.run_path(script, run_name="__main__")
        lines = [line.split() for line in capsys.readouterr().out.splitlines()]
        return {line[1]: float(line[0].rstrip("%")) for line in lines if "layers" in line[1]}

    assert accuracies("label") == {"layers.0": 100, "layers.1": 100, "layers.2": 100}
    assert max(accuracies("noise").values()) < 75
