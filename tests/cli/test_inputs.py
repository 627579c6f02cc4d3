import json
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.archive.test_safety import Payload
from tests.files import ARCHIVES, recorded

DYNAMIC = ARCHIVES / "torch-2.13/dynamic.pt2"
(X, POS, MASK), EXPECTED = recorded("torch-2.13/dynamic.pt2")
NAMED = {"x": X, "pos": POS, "mask": MASK}
LISTS = json.dumps({name: tensor.tolist() for name, tensor in NAMED.items()}, indent=1)


def separate_arrays():
    np.save("x.npy", np.asfortranarray(X.double()))
    np.save("pos.npy", POS.numpy().astype(">f4"))
    np.save("a=b.npy", MASK.long())
    return ["mask=a=b.npy", "x.npy", "pos.npy"]


def script(result):
    source = f"from tests.cli.test_inputs import *\ndef inputs():\n    return {result}"
    return lambda: Path("make.py").write_text(source) and ["make.py:inputs"]


FORMS = {
    "safetensors": lambda: save_file(NAMED, "in.SAFETENSORS") or ["in.SAFETENSORS"],
    "numbered": lambda: [DYNAMIC.with_suffix(".io.safetensors")],
    "npz": lambda: np.savez_compressed("in.npz", **NAMED) or ["in.npz"],
    "unnamed npz": lambda: np.savez("in.npz", X, POS, MASK) or ["in.npz"],
    "npy": separate_arrays,
    "pt dict": lambda: torch.save(NAMED, "in.pt") or ["in.pt"],
    "pt call": lambda: torch.save(((X, POS), {"mask": MASK}), "in.pt") or ["in.pt"],
    "json": lambda: Path("in.JSON").write_text(LISTS, "utf-8-sig", newline="\r\n") and ["in.JSON"],
    "utf-16": lambda: Path("in.json").write_text(LISTS, "utf-16") and ["in.json"],
    "script args": script("X, POS, MASK"),
    "script call": script("(X, POS), {'mask': MASK}"),
    "script kwargs": script("NAMED"),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_input_gives_the_recorded_output(pt2, form):
    options = [word for source in FORMS[form]() for word in ("--input", source)]
    assert "inputs from" in pt2("run", DYNAMIC, *options, "-o", "out.safetensors")
    torch.testing.assert_close(
        load_file("out.safetensors"), dict(zip(("hidden", "pooled"), EXPECTED, strict=True))
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("[[1, 2.5]]", "must be int64, but holds 2.5"),
        ("[[1, NaN]]", "holds nan"),
        ("[1, 2]", "batch dimension is missing"),
        ("[[1, 2], [3]]", "different lengths"),
        ('[["1", "2"]]', "must hold numbers"),
        ('{"input_id": [[1, 2]]}', "Did you mean 'input_ids'"),
        ("{}", "'input_ids' is missing"),
        ("[[1, 2]", "can't read 'in.json'"),
    ],
)
def test_input_that_would_be_misread_is_refused(pt2, language_file, content, message):
    Path("in.json").write_text(content)
    assert message in pt2("run", language_file, "--input", "in.json", status=2)


def test_a_cast_gets_a_note_unless_it_overflows(convnet_file):
    import pt2kit
    from pt2kit._data.loose_inputs import fitted

    spec, notes = pt2kit.load(convnet_file).inputs[0].spec, []
    assert fitted("x", np.ones(2), spec, notes.append).dtype == torch.float32
    assert notes == ["cast input 'x' from float64 to float32"]
    with pytest.raises(pt2kit.Error, match="1e\\+300"):
        fitted("x", np.array([1e300]), spec, notes.append)


def test_an_input_file_is_never_unpickled(pt2, convnet_file):
    torch.save(Payload(), "in.pt")
    np.save("in.npy", np.array([Payload()], dtype=object))
    for name in ("in.pt", "in.npy"):
        assert "can't read" in pt2("run", convnet_file, "--input", name, status=2)
    assert not Path("marker").exists()


def test_the_output_says_where_the_inputs_came_from(pt2):
    assert "sample inputs" in pt2("run", DYNAMIC)
    assert "seed 4" in pt2("run", ARCHIVES / "torch-2.3/dynamic.pt2", "--seed", 4)
    assert pt2("run", DYNAMIC, "--dim", "x:0=7", "--json")["outputs"][1]["shape"] == [7, 8]
