from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests import models
from tests.models import hooked


@pytest.mark.parametrize(
    ("objective", "pick"),
    [
        ("logits[:,-1,3]", lambda out: out["logits"][:, -1, 3]),
        ("logits[0, 1:4:2, argmax]", lambda out: out["logits"][0, 1:4:2].amax(-1)),
        ("logits[...,argmax]", lambda out: out["logits"].amax(-1)),
        ("output:hidden", lambda out: out["hidden"]),
        ("loss.py:loss", lambda out: out["hidden"].square()),
    ],
)
def test_saved_tensors_and_the_table_match_eager(pt2, language_file, objective, pick):
    Path("loss.py").write_text(
        "def loss(out):\n    print('noise')\n    return out['hidden'].square().sum()"
    )
    model, args = models.language_model()
    with hooked(model, gradients=True) as seen:
        pick(model(*args)).sum().backward()
    report = pt2(
        "capture",
        language_file,
        "--select",
        "layers.*",
        "--skip",
        "layers.0",
        "--grad",
        objective,
        "-o",
        "acts.safetensors",
        "--json",
    )
    expected = {a: seen[a] for a in ("layers.1", "layers.2")}
    expected |= {f"grad/{address}": value.grad for address, value in expected.items()}
    torch.testing.assert_close(load_file("acts.safetensors"), expected)
    row, value = report["rows"][0], seen["layers.1"].detach()
    assert (row["address"], row["class_name"], row["shape"]) == ("layers.1", "Block", [2, 6, 8])
    figures = [value.min(), value.mean(), value.max(), seen["layers.1"].grad.norm()]
    assert [row[k] for k in ("min", "mean", "max", "grad_norm")] == pytest.approx(
        list(map(float, figures)), rel=1e-4
    )


def test_nans_are_counted_and_left_out_of_the_range(pt2, convnet_file):
    x = torch.ones(2, 3, 8, 8)
    x[0, 0, 0, :3] = torch.nan
    torch.save(x, "x.pt")
    (row,) = pt2("capture", convnet_file, "--input", "x.pt", "--select", "input:x", "--json")[
        "rows"
    ]
    assert (row["nan_count"], row["mean"]) == (3, 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--select", "layer.1"], "Did you mean 'layers.1'"),
        (["--grad", "logit[0]"], "Did you mean 'logits'"),
        (["--grad", "logits[:,:,99]"], "doesn't fit the output, float32[2, 6, 20]"),
        (["--grad", "logits[print(1)]"], "can't read the index"),
        (["--grad", "absent.py:loss"], "doesn't exist"),
        (["--import", "absent_module"], "No module named"),
        (["-o", "nowhere/acts.safetensors"], "folder doesn't exist"),
    ],
)
def test_bad_usage_gets_a_short_message(pt2, language_file, options, message):
    error = pt2("capture", language_file, *options, status=2)
    assert message in error and "Traceback" not in error


def test_debug_shows_the_traceback(pt2):
    assert "Traceback" in pt2("capture", "absent.pt2", "--debug", status=2)


def test_the_archive_is_never_overwritten_by_its_activations(pt2, convnet_file):
    assert "also the input" in pt2("capture", convnet_file, "-o", convnet_file, status=2)


def test_the_table_fits_a_narrow_screen_without_cutting_an_address(pt2, language_file, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    text = pt2("capture", language_file, "--grad", "logits")
    assert max(map(len, text.splitlines())) <= 80 and "layers.2.attn.proj" in text
